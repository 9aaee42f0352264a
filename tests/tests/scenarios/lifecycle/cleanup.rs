//! `sluice cleanup`.

use std::fs;

use sluice_ebpf::Options;
use sluice_tests::{Cluster, Service};

use super::kernel::{self, Census, Objects};
use super::{expect_refusal, one_agent};
use crate::common::change_options;
use crate::doctor::finds;
use crate::migration::{all_answer, hold};
use crate::runner::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(removes_what_ten_starts_made_and_nothing_else)
            .setup(|setup| one_agent(setup).agents_stopped()),
        scenario(removes_its_own_clsact_filters_and_qdiscs)
            .setup(|setup| super::one_agent_with_clsact(setup).agents_stopped())
            .on_every_kernel(),
        scenario(one_that_was_killed_is_undone_by_a_start_or_finished_by_another)
            .setup(|setup| one_agent(setup).with_netfilter_nat()),
    ]
}

fn removes_what_ten_starts_made_and_nothing_else(c: &Cluster) {
    start_and_clean_up(c, 10);
}

fn removes_its_own_clsact_filters_and_qdiscs(c: &Cluster) {
    assert_eq!(start_and_clean_up(c, 2), 6);
}

fn one_that_was_killed_is_undone_by_a_start_or_finished_by_another(c: &Cluster) {
    let [node] = c.nodes();
    let backend = c.pod("backend", node);
    let web = c.apply(Service::new("web").with_node_ports().backends(&[&backend]));
    c.settle();
    let mut held = hold(&[(&c.outside, web.node_port(node)), (&backend, c.outside.echo())]);
    let draining: fn(Options) -> Options = |options| options | Options::DRAINING;
    let paused = |options| (options - Options::ACTIVE) | Options::PAUSED;
    for phase in [draining, paused] {
        node.agent.stop();
        change_options(node, phase);
        finds(node, &["fault AgentNotRunning", "fault NotActive"]);
        node.agent.start();
        c.probe(&c.outside, web.node_port(node)).reaches(&[&backend]);
        all_answer(&mut held);
    }
    node.agent.stop();
    change_options(node, paused);
    node.agent.cli(&["cleanup"]);
    all_answer(&mut held);
}

/// Returns how many filters the agent had.
fn start_and_clean_up(c: &Cluster, restarts: u32) -> usize {
    let [node] = c.nodes();
    let [client, backend] = ["client", "backend"].map(|name| c.pod(name, node));
    let web = c.apply(Service::new("web").backends(&[&backend]));
    // Other software has one qdisc with a filter that passes everything on, and one empty qdisc.
    let foreign_filter = |device: &str| {
        format!("tc filter add dev {device} ingress pref 100 bpf bytecode '1,6 0 0 0'")
    };
    let [client_link, backend_link] = [&client, &backend].map(|pod| pod.link.as_deref().unwrap());
    node.sh(format!(
        "tc qdisc add dev eth0 clsact; {}; tc qdisc add dev {client_link} clsact",
        foreign_filter("eth0")
    ));
    let devices = format!("eth0 {client_link} {backend_link}");
    let tc = || {
        node.sh(format!("tc qdisc show; for d in {devices}; do tc filter show dev $d ingress; tc filter show dev $d egress; done"))
    };
    let theirs = tc();

    node.agent.start();
    let foreign_pin = node.agent.pin_dir().join("theirs");
    fs::create_dir(&foreign_pin).unwrap();
    for _ in 0..restarts {
        node.agent.restart();
    }
    c.probe(&client, web.cluster_ip()).reaches(&[&backend]);
    let census = Census::of(node);
    let attached = census.take(node).attached;
    let count = |name: &str| attached.iter().filter(|(program, _)| program == name).count();
    let uplinks = if c.network == sluice_tests::Network::Vxlan { 2 } else { 1 };
    assert_eq!(
        ["from_pod", "to_pod", "from_uplink", "to_uplink", "connect4"].map(count),
        [2, 2, uplinks, uplinks, 1]
    );
    assert_eq!(attached.len(), 10 + 4 + 2 * uplinks);
    let filters = kernel::filters(node).len().saturating_sub(2 * (uplinks - 1));

    expect_refusal(node, node.agent.cli_command(&["cleanup"]), &["stop it first"]);
    node.agent.kill();
    // `cleanup` must work without an API server, and a second time.
    for _ in 0..2 {
        node.agent.cli(&["cleanup"]);
        assert_eq!(tc(), theirs);
        assert_eq!(kernel::names_in(node.agent.pin_dir()), ["theirs".to_owned()].into());
    }
    census.expect(node, &Objects::default());
    c.probe(&client, web.cluster_ip()).fails();

    fs::remove_dir(foreign_pin).unwrap();
    for _ in 0..2 {
        node.agent.cli(&["cleanup"]);
        assert!(!node.agent.pin_dir().exists());
    }
    filters
}
