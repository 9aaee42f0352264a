//! Flags and `--config` together, as distributions write them.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::Result;
use clap::{Args, Command};

use super::*;

const KUBEADM: &str = include_str!("testdata/kubeadm.yaml");
const EKS: &str = include_str!("testdata/eks.yaml");

fn command() -> Command {
    RunArgs::augment_args(Command::new("run").no_binary_name(true))
}

fn flags(line: &str) -> Result<Settings> {
    Settings::from_flags(&line.split_whitespace().collect::<Vec<_>>())
}

fn with_file(text: &str, line: &str) -> Result<Settings> {
    let file = tempfile::Builder::new().suffix("config.conf").tempfile()?;
    fs::write(&file, text)?;
    let settings = flags(&format!("--config={} {line}", file.path().display()))?;
    Ok(Settings { config: None, config_warnings: Vec::new(), ..settings })
}

fn error(result: Result<Settings>) -> String {
    format!("{:#}", result.unwrap_err())
}

#[test]
fn kubeadms_zero_values_mean_defaults() {
    let same = "--kubeconfig /var/lib/kube-proxy/kubeconfig.conf \
        --cluster-cidr 10.244.0.0/16 --cluster-cidr fd00:10:244::/56";
    let settings = with_file(KUBEADM, "").unwrap();
    assert_eq!(settings, flags(same).unwrap());
    assert_eq!(settings.cluster_cidrs.len(), 2);
    assert_eq!(settings.healthz_bind_address.unwrap().to_string(), "0.0.0.0:10256");
    assert_eq!(settings.metrics_bind_address.unwrap().to_string(), "127.0.0.1:10249");
    assert_eq!(settings.sync_period, Duration::from_secs(30));
    assert_eq!(settings.timeouts.udp_stream, Duration::from_secs(120));
    assert!(settings.localhost_node_ports && settings.node_ips.is_empty());
}

#[test]
fn kind_leaves_the_machines_conntrack_alone() {
    let kind = KUBEADM
        .replace("maxPerCore: null", "maxPerCore: 0")
        .replace("tcpEstablishedTimeout: null", "tcpEstablishedTimeout: 0s")
        .replace("mode: \"\"", "mode: iptables");
    let settings = with_file(&kind, "").unwrap();
    assert_eq!(
        (settings.conntrack.max_per_core, settings.conntrack.tcp_established_seconds),
        (0, 0)
    );
    assert_eq!(settings.timeouts.tcp_established, Duration::from_secs(86_400));
}

#[test]
fn eks_has_no_cluster_cidr_and_public_metrics() {
    let same = "--kubeconfig=/var/lib/kube-proxy/kubeconfig --metrics-bind-address=0.0.0.0";
    assert_eq!(with_file(EKS, "--v=2").unwrap(), flags(same).unwrap());
}

#[test]
fn gke_passes_only_flags() {
    let line = "--master=https://10.0.0.2 --kubeconfig=/k --cluster-cidr=10.4.0.0/14 \
        --oom-score-adj -998 --v=2 --feature-gates=A=true,B=false --iptables-sync-period=1m \
        --iptables-min-sync-period=10s --ipvs-sync-period=5m --detect-local-mode=NodeCIDR \
        --logtostderr --random-fully=false -v=2";
    let settings = flags(line).unwrap();
    let servers = vec!["https://10.0.0.2".to_owned()];
    assert_eq!(
        settings.source,
        ObjectSource::Api(ApiAccess { kubeconfig: Some("/k".into()), servers })
    );
    assert_eq!(settings.sync_period, Duration::from_secs(60));
    assert_eq!(RunArgs::parse_from(line.split_whitespace()).unwrap().ignored.0.len(), 5);
    assert!(!settings.random_fully);
}

#[test]
fn a_flag_wins_over_the_file_unless_it_is_an_empty_list() {
    let file = "clusterCIDR: 10.1.0.0/16\niptables: {masqueradeAll: true}\nhostnameOverride: other";
    let settings = with_file(file, "--cluster-cidr=10.2.0.0/16 --masquerade-all=false").unwrap();
    assert_eq!(settings, flags("--cluster-cidr=10.2.0.0/16").unwrap());
    let settings = with_file(file, "--cluster-cidr=").unwrap();
    assert_eq!(settings, flags("--cluster-cidr=10.1.0.0/16 --masquerade-all").unwrap());
}

#[test]
fn the_mode_chooses_the_section() {
    let sections = "iptables: {syncPeriod: 1s}\nipvs: {syncPeriod: 2s}\n\
        nftables: {syncPeriod: 3s, masqueradeAll: true}";
    for (mode, seconds, all) in [("iptables", 1, false), ("ipvs", 2, false), ("nftables", 3, true)]
    {
        let settings = with_file(&format!("mode: {mode}\n{sections}"), "").unwrap();
        assert_eq!((settings.sync_period.as_secs(), settings.masquerade_all), (seconds, all));
    }
}

#[test]
fn json_and_kubeadms_own_file_read_alike() {
    let expected = flags("--nodeport-addresses=primary --node-ip=10.0.0.1").unwrap();
    assert_eq!(expected.nodeport_addresses, NodePortAddresses::Primary);
    for text in [
        "\u{feff}{\"nodePortAddresses\": [\" primary \"],\r\n \"bindAddress\": \"10.0.0.1\"}",
        "kind: InitConfiguration\n---\nkind: KubeProxyConfiguration\nbindAddress: 10.0.0.1\n\
         nodePortAddresses: [primary]\nfutureKey: 1",
    ] {
        assert_eq!(with_file(text, "").unwrap(), expected);
    }
}

#[test]
fn a_wrong_value_names_file_line_and_key() {
    let message = error(with_file("\nconntrack:\n  min: lots", "--conntrack-min=1"));
    assert!(message.contains("config.conf: line 3: conntrack.min: \"lots\""), "{message}");
    assert!(error(with_file("kind: ConfigMap", "")).contains("holds a ConfigMap"));
    assert!(error(with_file("", "")).contains("empty"));
}

#[test]
fn a_missing_file_is_an_error_unless_optional() {
    assert!(error(flags("--config=/no/such/file")).contains("--config-optional"));
    assert!(flags("--config=/no/such/file --config-optional").is_ok());
}

#[test]
fn contradictory_flags_are_refused() {
    for (line, expected) in [
        ("--node-ip=10.0.0.1,10.0.0.2", "one per family"),
        ("--snat-address=0.0.0.0", "--snat-address"),
        ("--nodeport-addresses=primary,10.0.0.0/8", "not both"),
        ("--to-ports=10-20,20-30", "port 20"),
        ("--objects=/a --kubeconfig=/b", "cannot be used with"),
        ("--hostname-override=$(NODE_NAME)", "Node's name"),
        ("--cleanup", "sluice cleanup"),
    ] {
        assert!(error(flags(line)).contains(expected), "{line}");
    }
}

#[test]
fn empty_flags_have_their_own_meanings() {
    let settings =
        flags("--healthz-bind-address= --allowed-external-ips= --hostname-override=").unwrap();
    assert_eq!(settings.healthz_bind_address, None);
    assert_eq!(settings.allowed_external_ips, Some(Vec::new()));
    assert_eq!(settings.node_name, "node-1");
    assert_eq!(Settings::from_flags(&["--hostname-override", " Big "]).unwrap().node_name, "big");
}

/// Each flag of `--help` is a row with the same words, and each hidden one is named.
#[test]
fn the_manual_matches_help() {
    let manual = include_str!("../../../docs/configuration.md");
    let mut rows = BTreeSet::new();
    for arg in command().get_arguments() {
        let long = arg.get_long().unwrap();
        let aliases = arg.get_all_aliases().unwrap_or_default();
        for name in aliases.into_iter().chain([long]) {
            assert!(manual.contains(&format!("`--{name}`")), "--{name} is not in the manual");
        }
        if !arg.is_hide_set() {
            let choices: Vec<_> =
                arg.get_possible_values().iter().map(|v| v.get_name().to_owned()).collect();
            let mut help = arg.get_help().unwrap().to_string();
            if !choices.is_empty() {
                help += &format!(": {}", choices.join(", "));
            }
            if let [default] = arg.get_default_values() {
                help += &format!(" [default: {}]", default.display());
            }
            let value =
                if arg.is_require_equals_set() { "" } else { &arg.get_value_names().unwrap()[0] };
            rows.insert(format!("| `--{long}` | {value} | {help} |"));
        }
    }
    let documented: BTreeSet<_> =
        manual.lines().filter(|line| line.starts_with("| `--")).map(str::to_owned).collect();
    let differences: Vec<_> = rows.symmetric_difference(&documented).collect();
    assert!(differences.is_empty(), "rows in only one of --help and the manual: {differences:#?}");
}

fn warnings(text: &str, line: &str) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    flags(&format!("--config={} {line}", file.path().display())).unwrap().config_warnings
}

#[test]
fn what_kubeadm_writes_gets_no_warning() {
    assert_eq!(warnings(KUBEADM, ""), [""; 0]);
}

#[test]
fn typos_and_idle_settings_are_named_with_their_lines() {
    let text = "iptables:\n  masqueradAll: true\nconntrack: {mn: 0}\nipvs:\n  scheduler: lc\n  strictARP: false\n\
        nftables: {masqueradeAll: true}\nlogging: {verbosity: 2}\nclustrCIDR: 10.0.0.0/8";
    let expected = [
        "line 2: ignoring the unknown key \"iptables.masqueradAll\"",
        "line 3: ignoring the unknown key \"conntrack.mn\"",
        "line 5: ipvs.scheduler has no effect on sluice",
        "line 7: nftables.masqueradeAll has no effect; in this mode it is iptables.masqueradeAll",
        "line 8: logging has no effect on sluice",
        "line 9: ignoring the unknown key \"clustrCIDR\"",
    ];
    assert_eq!(warnings(text, ""), expected);
}

#[test]
fn mode_nftables_warns_until_the_node_port_addresses_are_given() {
    assert!(warnings("mode: nftables", "")[0].contains("set nodePortAddresses to [primary]"));
    assert_eq!(warnings("mode: nftables\nnodePortAddresses: [primary]", ""), [""; 0]);
    assert_eq!(warnings("mode: nftables", "--nodeport-addresses=0.0.0.0/0"), [""; 0]);
}

#[test]
fn only_names_credentials_and_ports_take_a_restart() {
    let needs_restart = |text| flags("").unwrap().needs_restart_for(&with_file(text, "").unwrap());
    assert!(!needs_restart(
        "clusterCIDR: 10.0.0.0/8\niptables: {masqueradeAll: true}\nconntrack: {udpTimeout: 5s}"
    ));
    assert!(needs_restart("metricsBindAddress: 0.0.0.0"));
    assert!(needs_restart("clientConnection: {kubeconfig: /other}"));
}
