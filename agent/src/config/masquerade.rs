//! `--masquerade-config`: ip-masq-agent's file.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use serde::Deserialize;

use super::{
    parse,
    yaml::{self, CONFIG_MIB, List, Mapping, Scalar},
};

const LIST: &str = "nonMasqueradeCIDRs";
const MAX_CIDRS: u32 = 50_000;

const PRIVATE: &str = "10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16";
const RESERVED: &str = "100.64.0.0/10, 192.0.0.0/24, 192.0.2.0/24, 192.88.99.0/24, 198.18.0.0/15, \
    198.51.100.0/24, 203.0.113.0/24, 240.0.0.0/4";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MasqueradeFile {
    /// Sorted, with the link-local ranges that the file exempts. `fe80::/10` is there only when the
    /// flags ask for IPv6 masquerading.
    pub non_masquerade: Vec<IpNet>,
}

/// The file as it is written.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    /// Only present by mistake, when the file is the whole ConfigMap.
    kind: Scalar,
    #[serde(rename = "nonMasqueradeCIDRs")]
    non_masquerade_cidrs: List,
    masq_link_local: Scalar,
    #[serde(rename = "masqLinkLocalIPv6")]
    masq_link_local_ipv6: Scalar,
    cidr_limit: Scalar,
    resync_interval: Scalar,
}

/// The flags that change what the file means.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub(super) ipv6: bool,
    pub(super) all_reserved: bool,
}

/// Reads the file and logs its warnings. A missing file means ip-masq-agent's defaults.
pub fn load(path: &Path, flags: Flags) -> Result<MasqueradeFile> {
    let text = yaml::read(path, CONFIG_MIB)?.unwrap_or_else(|| {
        tracing::info!("{} does not exist; using ip-masq-agent's defaults", path.display());
        String::new()
    });
    let (file, warnings) = parse_file(&text, flags)?;
    for warning in warnings {
        tracing::warn!("{}: {warning}", path.display());
    }
    Ok(file)
}

pub fn warnings(path: &Path) -> Result<Vec<String>> {
    let text = yaml::read(path, CONFIG_MIB)?.unwrap_or_default();
    Ok(parse_file(&text, Flags::default())?.1)
}

/// Returns the warnings too.
pub fn parse_file(text: &str, flags: Flags) -> Result<(MasqueradeFile, Vec<String>)> {
    let mut documents = yaml::parse::<Mapping<Document>>(text)?;
    ensure!(documents.len() <= 1, "the file holds several documents; keep one");
    let root = documents.pop().unwrap_or_default();
    if let Some(kind) = root.kind.parse("kind", parse::text)? {
        bail!("the file is a whole {kind}; it must hold only the text under the key \"config\"");
    }
    let mut warnings = Vec::from_iter(root.others.iter().map(|entry| entry.unknown_key_warning()));
    // sluice notices changes at once and has no use for the interval, but checks it as ip-masq-agent does.
    root.resync_interval.parse("resyncInterval", parse::duration)?;

    let mut cidrs = match root.non_masquerade_cidrs.line {
        Some(line) => {
            let limit =
                root.cidr_limit.parse("cidrLimit", parse::count)?.filter(|limit| *limit != 0);
            listed(&root.non_masquerade_cidrs, line, limit, &mut warnings)?
        }
        None if flags.all_reserved => parse::list(parse::cidr)(&[PRIVATE, RESERVED].join(","))?.0,
        None => parse::list(parse::cidr)(PRIVATE)?.0,
    };
    if root.masq_link_local.parse("masqLinkLocal", parse::boolean)? != Some(true) {
        cidrs.push(parse::cidr("169.254.0.0/16")?);
    }
    if root.masq_link_local_ipv6.parse("masqLinkLocalIPv6", parse::boolean)? != Some(true)
        && flags.ipv6
    {
        cidrs.push(parse::cidr("fe80::/10")?);
    }
    cidrs.sort();
    cidrs.dedup();
    Ok((MasqueradeFile { non_masquerade: cidrs }, warnings))
}

fn listed(
    list: &List,
    line: u64,
    limit: Option<u32>,
    warnings: &mut Vec<String>,
) -> Result<Vec<IpNet>> {
    let mut cidrs = Vec::new();
    for item in list.scalars() {
        let Some(parse::List(on_line)) =
            item.parse(LIST, parse::list(parse::cidr_with_host_bits))?
        else {
            continue;
        };
        let doubts =
            on_line.iter().filter_map(|it| zero_address_warning(it).or(host_bits_warning(it)));
        warnings.extend(doubts.map(|warning| format!("line {}: {warning}", item.line)));
        cidrs.extend(on_line.iter().map(IpNet::trunc));
    }
    let count = cidrs.len();
    let within = |limit: u32| count <= limit as usize;
    ensure!(within(MAX_CIDRS), "line {line}: {count} CIDRs are over the limit of {MAX_CIDRS}");
    if let Some(limit) = limit {
        ensure!(
            within(limit),
            "line {line}: {count} CIDRs are over the file's cidrLimit of {limit}"
        );
    }
    Ok(cidrs)
}

/// Either the address or the prefix length may be the mistake. ip-masq-agent refuses the whole file.
fn host_bits_warning(cidr: &IpNet) -> Option<String> {
    (*cidr != cidr.trunc())
        .then(|| format!("{cidr} has host bits set, and is read as {}", cidr.trunc()))
}

pub(super) fn zero_address_warning(cidr: &IpNet) -> Option<String> {
    let addr = cidr.addr();
    (addr.is_unspecified() && cidr.prefix_len() == cidr.max_prefix_len()).then(|| {
        format!(
            "{cidr} is a single address and exempts nothing; write {addr}/0 to exempt everything"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Flags = Flags { ipv6: false, all_reserved: false };

    fn exempt(text: &str, flags: Flags) -> String {
        let cidrs = parse_file(text, flags).unwrap().0.non_masquerade;
        cidrs.iter().map(IpNet::to_string).collect::<Vec<_>>().join(" ")
    }

    fn error(text: &str) -> String {
        format!("{:#}", parse_file(text, PLAIN).unwrap_err())
    }

    #[test]
    fn an_absent_list_takes_the_defaults_and_an_empty_one_does_not() {
        for text in ["", "# nothing\n", "resyncInterval: 60s"] {
            assert_eq!(
                exempt(text, PLAIN),
                "10.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16"
            );
        }
        for text in ["nonMasqueradeCIDRs:", "nonMasqueradeCIDRs: []"] {
            assert_eq!(exempt(text, PLAIN), "169.254.0.0/16");
        }
    }

    #[test]
    fn flags_extend_only_the_defaults() {
        let flags = Flags { ipv6: true, all_reserved: true };
        assert!(exempt("", flags).contains("100.64.0.0/10"));
        assert_eq!(exempt("nonMasqueradeCIDRs: []", flags), "169.254.0.0/16 fe80::/10");
        let none = "nonMasqueradeCIDRs: []\nmasqLinkLocal: true\nmasqLinkLocalIPv6: true";
        assert_eq!(exempt(none, flags), "");
    }

    #[test]
    fn spellings_read_alike() {
        for text in [
            "nonMasqueradeCIDRs:\n  - 10.1.0.0/16\n  - fd00::/8\nmasqLinkLocal: true\n",
            "NONMASQUERADECIDRS: [' 10.1.0.0/16 ', 'FD00::/8']\nmasqlinklocal: Yes\n",
            r#"{"nonMasqueradeCidrs ": ["fd00::/8", "10.1.0.0/16"], "masqLinkLocal": "true"}"#,
        ] {
            assert_eq!(exempt(text, PLAIN), "10.1.0.0/16 fd00::/8");
        }
    }

    #[test]
    fn a_bad_file_names_its_line() {
        let bad = error("nonMasqueradeCIDRs:\n- 10.0.0.0/8\n- 10.1.2.3/33\n");
        assert!(bad.starts_with("line 3: nonMasqueradeCIDRs:"), "{bad}");
        assert!(error("\nmasqLinkLocal: maybe").starts_with("line 2: masqLinkLocal:"));
        assert!(error("resyncInterval: 60").starts_with("line 1: resyncInterval:"));
        assert!(error("- 10.0.0.0/8").starts_with("line 1:"));
        assert!(error("kind: ConfigMap\ndata: {}").contains("whole ConfigMap"));
    }

    #[test]
    fn only_the_files_own_limit_stops_ten_thousand_cidrs() {
        let mut text = "nonMasqueradeCIDRs:\n".to_owned();
        text.extend((0..10_000).map(|n| format!("- 10.{}.{}.0/24\n", n / 256, n % 256)));
        assert_eq!(parse_file(&text, PLAIN).unwrap().0.non_masquerade.len(), 10_001);
        assert!(error(&(text + "cidrLimit: 64")).contains("cidrLimit of 64"));
    }

    #[test]
    fn an_address_in_a_network_stands_for_the_network() {
        let text = "nonMasqueradeCIDRs: [192.168.1.5/24]\nmasqLinkLocal: true";
        assert_eq!(exempt(text, PLAIN), "192.168.1.0/24");
        let warning = "line 1: 192.168.1.5/24 has host bits set, and is read as 192.168.1.0/24";
        assert_eq!(parse_file(text, PLAIN).unwrap().1, [warning]);
    }

    #[test]
    fn likely_mistakes_get_a_warning() {
        let text = "nonMasqueradeCIDRs:\n- 0.0.0.0\n- 0.0.0.0/32\n- 0.0.0.0/0\nmasqLinkLocl: true";
        let warnings = parse_file(text, PLAIN).unwrap().1;
        assert_eq!(warnings.len(), 3, "{warnings:?}");
        assert!(warnings[0].starts_with("line 5: ignoring the unknown key"));
        assert!(warnings[1].starts_with("line 2:") && warnings[2].contains("write 0.0.0.0/0"));
    }
}
