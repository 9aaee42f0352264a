//! The annotations `sluice.io/forwarding`, `algorithm` and `outlier-detection`.

mod algorithms;
mod commands;
mod failover;
mod forwarding;
mod outliers;
mod payloads;

use anyhow::ensure;
use sluice_tests::{Cluster, Host, Node, Service, Value, eventually};

use crate::runner::Scenario;

pub fn all() -> Vec<Scenario> {
    let topics = [
        algorithms::all(),
        commands::all(),
        failover::all(),
        forwarding::all(),
        outliers::all(),
        payloads::all(),
    ];
    topics.into_iter().flatten().map(|it| it.differs("kube-proxy has no such annotation")).collect()
}

const MODES: [&str; 2] = ["direct", "tunnel"];

/// A Service with every kind of frontend, named after its mode.
fn forwarded(mode: &str, backends: &[&Host]) -> Service {
    Service::new(mode).with_every_frontend().annotate("forwarding", mode).backends(backends)
}

/// Waits until the node has the latest Services, and every Node that it needs has answered a probe.
#[track_caller]
fn wait_for_tunnel(c: &Cluster, node: &Node) {
    c.settle();
    eventually(format_args!("{}'s peers answer", node.name), || {
        let peers = |state| node.agent.metric(&format!("sluice_tunnel_peers{{state=\"{state}\""));
        ensure!(peers("answering")? > 0.0 && peers("silent")? == 0.0);
        Ok(())
    });
}

fn json_of(node: &Node, line: &str) -> Vec<Value> {
    let words = Vec::from_iter(line.split(' ').chain(["--json"]));
    let output = node.output(node.agent.cli_command(&words));
    assert!(output.status.success() || line == "doctor", "{output:?}");
    crate::inspection::json_lines(&String::from_utf8_lossy(&output.stdout))
}
