//! What a binary makes of the keys of kube-proxy's and ip-masq-agent's files.

use std::collections::BTreeSet;
use std::fs;

use sluice_tests::{Cluster, Must, Value, json};

use super::output::leaves;

/// Every top-level key, and every nested one that has a counterpart in sluice. The values differ
/// from the defaults and from each other, so that `/configz` shows which key was read.
fn kube_proxy_file(mode: &str) -> Value {
    json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": mode,
        "bindAddress": "100.64.0.11",
        "bindAddressHardFail": true,
        "clientConnection": {"qps": 5},
        "clusterCIDR": "10.244.0.0/15,fd00:244::/31",
        "configSyncPeriod": "15m",
        "conntrack": {
            "maxPerCore": 1001,
            "min": 2002,
            "tcpBeLiberal": true,
            "tcpCloseWaitTimeout": "31m",
            "tcpEstablishedTimeout": "7h",
            "udpStreamTimeout": "3m",
            "udpTimeout": "47s",
        },
        "detectLocal": {"bridgeInterface": "cni0"},
        "detectLocalMode": "ClusterCIDR",
        "enableProfiling": false,
        "featureGates": {},
        "healthzBindAddress": "127.0.0.1:10256",
        "hostnameOverride": "node1",
        "iptables": {
            "localhostNodePorts": false,
            "masqueradeAll": mode != "nftables",
            "syncPeriod": "41s",
        },
        "ipvs": {"syncPeriod": "43s"},
        "logging": {"verbosity": 0},
        "metricsBindAddress": "0.0.0.0:10249",
        "nftables": {"masqueradeAll": mode == "nftables", "syncPeriod": "42s"},
        "nodePortAddresses": ["100.64.0.0/26"],
        "oomScoreAdj": null,
        "portRange": "",
        "showHiddenMetricsForVersion": "",
        "udpIdleTimeout": "250ms",
        "windowsRunAsService": false,
        "winkernel": {},
    })
}

/// The second file breaks its own `cidrLimit`, and the third its `resyncInterval`. Both leave the first one's ranges in force.
fn masquerade_files() -> [Value; 4] {
    let cidrs = ["203.0.113.0/24", "fd00:203::/64"];
    [
        json!({"nonMasqueradeCIDRs": cidrs, "masqLinkLocal": true, "resyncInterval": "60s"}),
        json!({"nonMasqueradeCIDRs": cidrs, "cidrLimit": 1}),
        json!({"nonMasqueradeCIDRs": cidrs, "resyncInterval": "soon"}),
        json!({"masqLinkLocalIPv6": true, "cidrLimit": 64}),
    ]
}

pub fn offered(c: &Cluster) -> BTreeSet<String> {
    let (agent, mut lines) = (&c.nodes[0].agent, BTreeSet::new());
    let [config, masquerade] = ["config", "masquerade"].map(|name| c.directory().join(name));
    agent.omit_flag("--hostname-override").omit_flag("--cluster-cidr").omit_flag("--kubeconfig");
    agent.set_flags([
        format!("--config={}", config.display()),
        format!("--masquerade-config={}", masquerade.display()),
        "--enable-ipv6".into(),
    ]);
    let modes = ["iptables", "nftables", "ipvs", ""];
    for (mode, masquerade_file) in modes.into_iter().zip(masquerade_files()) {
        let mut config_file = kube_proxy_file(mode);
        config_file["clientConnection"]["kubeconfig"] = json!(c.control_plane().kubeconfig());
        fs::write(&config, config_file.to_string()).unwrap();
        fs::write(&masquerade, masquerade_file.to_string()).unwrap();
        let earlier_runs = agent.log().len();
        agent.start();

        let settings = agent.metrics("/configz").must("/configz").json();
        for (path, value) in leaves(&settings) {
            lines.insert(format!("--config in {mode} mode gives {path} = {value}"));
        }
        let ranges = agent.cli(&["bpf", "map", "dump", "ranges", "--json"]);
        let ranges = ranges.lines().map(|row| row.parse::<Value>().must(row)["key"].to_string());
        let ranges = Vec::from_iter(BTreeSet::from_iter(ranges)).join(" ");
        lines.insert(format!("--masquerade-config {masquerade_file} gives the ranges {ranges}"));

        let log = agent.log().split_off(earlier_runs);
        for (flag, file) in [("--config", config_file), ("--masquerade-config", masquerade_file)] {
            for key in file.as_object().expect("a map").keys() {
                if !log.lines().any(|line| line.contains("unknown") && line.contains(key)) {
                    lines.insert(format!("{flag} knows {key}"));
                }
            }
        }
        assert!(agent.stop().success());
    }
    agent.cli(&["cleanup"]);
    lines
}
