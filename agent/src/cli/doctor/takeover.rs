//! Checks of the change from kube-proxy: what it would do to this node, and whether it has been undone.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;

use super::{
    egress,
    finding::{
        Finding,
        Severity::{Fault, Note, Warning},
    },
    firewall, ipsec, node,
};
use crate::{cli::view::View, config::Takeover, host::netfilter::Rule, plan::engine::HandOff};

/// For an agent that stands by. It leaves `view` with the rules that the node will keep.
pub(super) fn check(view: &mut View) -> Result<Vec<Finding>> {
    let before = egress::sample(view);
    view.rules.ip.retain(|rule| !is_replaced(rule));
    if !view.rules.ip.iter().any(|rule| rule.base.is_some_and(|it| it.is_nat)) {
        let hand_offs = view.notes.hand_offs.values_mut();
        hand_offs.filter(|it| **it == HandOff::On).for_each(|it| *it = HandOff::Idle);
    }
    let mut findings = [
        egress::compare(view, &before),
        node::check_fit(view)?,
        firewall::check(view)?,
        ipsec::check(view),
    ]
    .concat();
    let ignored = view.notes.config_warnings.iter();
    findings.extend(ignored.map(|warning| {
        Finding::from_message(Warning, "SettingIgnored", &format!("--config: {warning}"))
    }));
    let state = match view.notes.takeover {
        Takeover::Auto => {
            "standing by: kube-proxy serves this node, and sluice takes over when it stops"
        }
        Takeover::Label => {
            "standing by: sluice takes over when the Node has sluice.io/active=true and no kube-proxy runs"
        }
        Takeover::Never => {
            "this kernel can run sluice's programs, and they would take over once kube-proxy stops"
        }
    };
    let state = format!("{state}. The other findings are about what would happen then");
    findings.push(Finding::from_message(Note, "StandingBy", &state));
    Ok(findings)
}

/// Whether the rule is kube-proxy's or ip-masq-agent's.
fn is_replaced(rule: &Rule) -> bool {
    rule.is_kube_proxys() || rule.chain.starts_with("IP-MASQ") || rule.table.name == "ip-masq-agent"
}

/// sluice holds its ports, so it is known by its process.
pub(super) fn kube_proxy_is_back() -> Option<Finding> {
    let network = |process: &Path| fs::metadata(process.join("ns/net")).ok().map(|it| it.ino());
    let own = network("/proc/self".as_ref())?;
    let process = fs::read_dir("/proc").ok()?.flatten().find(|entry| {
        fs::read(entry.path().join("comm")).is_ok_and(|name| name == b"kube-proxy\n")
            && network(&entry.path()) == Some(own)
    })?;
    Some(Finding::new(
        Fault,
        "KubeProxyRunning",
        format!(
            "kube-proxy runs beside sluice, as process {}, and keeps writing its rules",
            process.file_name().display()
        ),
        "stop it, and keep `kubeadm upgrade` or an add-on manager from starting it again; or stop sluice and run `sluice cleanup`",
    ))
}
