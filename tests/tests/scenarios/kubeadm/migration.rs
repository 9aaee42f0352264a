//! From kube-proxy to sluice, node by node, and back.

use std::net::Ipv4Addr;

use anyhow::ensure;
use sluice_tests::{Cluster, Kubeadm, Node, eventually_within};

use super::load::Load;
use super::{manual, with_cluster};

pub fn moves_to_sluice_and_back_under_load(c: &Cluster) {
    with_cluster(c, true, |k| {
        let [node1, node2] = c.nodes();
        fixtures_are_what_kubeadm_writes(k);
        let mut load = Load::start(c, k);
        let kube_proxies = || k.kubectl("-n kube-system get pods -l k8s-app=kube-proxy -o name");
        let before = kube_proxies();

        k.sh(manual::migration("Install sluice, standing by"));
        let foreseen = k.sh(manual::migration("Ask a node what would change"));
        assert!(foreseen.contains("EgressAddressChanges"), "nothing masquerades yet: {foreseen}");
        k.sh(manual::migration("Keep kube-proxy off the nodes that have moved"));
        load.is_unharmed_by("installing");
        assert_eq!(kube_proxies(), before);
        c.nodes.iter().for_each(is_served_by_kube_proxy);

        move_to_sluice(k, node1, &load);
        is_served_by_kube_proxy(node2);
        load.survives_rollouts("rollouts with one node moved");
        move_to_sluice(k, node2, &load);
        load.survives_rollouts("rollouts with both nodes moved");
        assert_eq!(kube_proxies(), "");
        load.hold_more("later");

        k.sh(manual::migration("Give one node back"));
        is_served_by_kube_proxy(node1);
        load.is_unharmed_by("giving a node back");
        k.sh(manual::migration("Remove sluice from the nodes that were given back"));
        assert_eq!([node1, node2].map(|node| has_pins(k, node)), [false, true]);
        load.is_unharmed_by("cleaning that node");

        // The other node goes back as a whole cluster does: kube-proxy starts beside the agent.
        k.sh(manual::migration("Let kube-proxy run on every node again"));
        wait_until(node2, "has kube-proxy's rules", || has_kube_proxys_rules(node2));
        k.sh(manual::install("Removing"));
        assert!(!has_pins(k, node2));
        c.nodes.iter().for_each(is_served_by_kube_proxy);
        load.is_unharmed_by("removing");
        load.survives_rollouts("rollouts under kube-proxy");
        let left =
            k.kubectl("get daemonsets,serviceaccounts,clusterroles,clusterrolebindings -A -o name");
        assert!(!left.contains("sluice"), "{left}");
    });
}

/// The other tests' files differ only in what this cluster's kubeadm was told.
fn fixtures_are_what_kubeadm_writes(k: &Kubeadm) {
    let written = |map, key| {
        let data = k.get(&format!("-n kube-system configmap {map}"))["data"].take();
        data[key].as_str().unwrap().trim().replace("fd00:244::/56", "fd00:10:244::/56")
    };
    let proxy = written("kube-proxy", "config.conf").replace("maxPerCore: 0", "maxPerCore: null");
    assert_eq!(proxy, include_str!("../../../../agent/src/config/testdata/kubeadm.yaml").trim());
    assert_eq!(
        written("kubeadm-config", "ClusterConfiguration"),
        include_str!("../../../../agent/src/config/testdata/kubeadm-cluster.yaml").trim()
    );
}

fn move_to_sluice(k: &Kubeadm, node: &Node, load: &Load) {
    let name = Kubeadm::name(node);
    k.sh(manual::migration("Move one node").replace("node-1", &name));
    wait_until(node, "is served by sluice", || {
        metrics(node).contains("\nsluice_") && answers(node, "/healthz") && answers(node, "/readyz")
    });
    load.is_unharmed_by(&format!("moving {name}"));
    node.check(k.script(manual::migration("Remove kube-proxy's rules")), "");
    assert!(!has_kube_proxys_rules(node));
    load.is_unharmed_by(&format!("removing the rules of {name}"));
}

#[track_caller]
fn is_served_by_kube_proxy(node: &Node) {
    wait_until(node, "is served by kube-proxy", || {
        let metrics = metrics(node);
        !metrics.is_empty()
            && !metrics.contains("\nsluice_")
            && answers(node, "/healthz")
            && has_kube_proxys_rules(node)
    });
}

#[track_caller]
fn wait_until(node: &Node, what: &str, holds: impl Fn() -> bool) {
    eventually_within(Kubeadm::PATIENCE, format_args!("{} {what}", node.name), || {
        ensure!(holds(), "it does not");
        Ok(())
    });
}

/// Those of whichever proxy has kube-proxy's port.
fn metrics(node: &Node) -> String {
    node.get((Ipv4Addr::LOCALHOST, 10249), "/metrics").map(|it| it.body).unwrap_or_default()
}

fn answers(node: &Node, path: &str) -> bool {
    node.get((Ipv4Addr::LOCALHOST, 10256), path).is_ok_and(|it| it.status == 200)
}

fn has_kube_proxys_rules(node: &Node) -> bool {
    ["iptables-save", "ip6tables-save"].iter().all(|save| node.sh(save).contains("KUBE-SVC-"))
}

fn has_pins(k: &Kubeadm, node: &Node) -> bool {
    k.kubelet(node).file("/sys/fs/bpf/sluice").exists()
}
