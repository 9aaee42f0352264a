//! `explain` and `doctor` on broken nodes and on healthy ones. Real traffic is the judge of which is which.

mod broken;
mod healthy;
mod questions;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use sluice_tests::{
    Cluster, Dial, Family, Host, Node, Options, Pod, Protocol, Service, Target, Value, eventually,
};

use crate::common::client_near_far;
use crate::doctor::findings;
use crate::inspection::ask;
use crate::runner::Scenario;

pub fn all() -> Vec<Scenario> {
    let all = [broken::all(), healthy::all(), questions::all()].concat();
    all.into_iter().map(|s| s.differs("it has no such commands")).collect()
}

/// What every row starts from. It is the first node that is changed, and asked.
struct World<'a> {
    c: &'a Cluster,
    node: &'a Node,
    other: &'a Node,
    client: Pod,
    near: Pod,
    far: Pod,
    /// Its backend is `far`.
    web: Service,
}

/// A client and what it dials.
#[derive(Clone)]
struct Flow {
    client: Host,
    dial: Dial,
    /// The backend is to see the client's own address.
    keeps_source: bool,
}

impl<'a> World<'a> {
    fn new(c: &'a Cluster) -> Self {
        let ([node, other], [client, near, far]) = (c.nodes(), client_near_far(c));
        let web = c.apply(Service::new("web").with_node_ports().backends(&[&far]));
        c.settle();
        Self { c, node, other, client, near, far, web }
    }

    fn flow(client: &Host, target: Target, keeps_source: bool) -> Flow {
        Flow { client: client.clone(), dial: target.dial(Family::V4, Protocol::Tcp), keeps_source }
    }

    fn to_service(&self) -> Flow {
        Self::flow(&self.client, self.web.cluster_ip(), true)
    }

    fn to_service_by_ipv6(&self) -> Flow {
        Flow { dial: self.web.cluster_ip().dial(Family::V6, Protocol::Tcp), ..self.to_service() }
    }

    fn to_neighbour(&self) -> Flow {
        Self::flow(&self.client, self.near.echo(), true)
    }

    fn out_of_cluster(&self) -> Flow {
        Self::flow(&self.client, self.c.outside.echo(), false)
    }

    fn inbound(&self) -> Flow {
        Self::flow(&self.far, self.near.echo(), true)
    }

    fn of_host(&self) -> Flow {
        Self::flow(self.node, self.web.cluster_ip(), false)
    }

    fn to_node_port(&self) -> Flow {
        Self::flow(&self.c.outside, self.web.node_port(self.node), false)
    }

    fn explain(&self, flow: &Flow) -> Value {
        let from = match flow.client.name == self.node.name {
            true => "host".into(),
            false => flow.source().to_string(),
        };
        ask(self.node, &format!("explain --from {from} --to {}", flow.dial.address)).remove(0)
    }

    fn doctor(&self) -> Vec<Value> {
        findings(self.node)
    }

    /// Waits until the flow works, and returns the address that its backend sees.
    #[track_caller]
    fn carries(&self, flow: &Flow) -> IpAddr {
        eventually(format_args!("{} reaches {}", flow.client.name, flow.dial), || flow.attempt())
    }
}

impl Flow {
    fn source(&self) -> IpAddr {
        self.client.addresses[self.dial.family()]
    }

    fn attempt(&self) -> Result<IpAddr> {
        let options = Options { timeout: Duration::from_millis(400), ..Options::default() };
        let seen = self.client.connect_with(self.dial, options)?.ask()?.source.ip();
        Some(seen).filter(|&seen| !self.keeps_source || seen == self.source()).context(seen)
    }
}

fn verdicts(answer: &Value) -> Vec<&str> {
    let outcomes = answer["outcomes"].as_array().into_iter().flatten();
    outcomes.filter_map(|outcome| outcome["verdict"].as_str()).collect()
}
