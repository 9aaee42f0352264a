//! Keeps alive the connections that are older than the programs.
//!
//! Towards an address that is masqueraded, the programs reset a TCP segment that has no flow, unless it has one of the
//! node's addresses by then. So a connection that an external client has with a pod, or with a balancer IP that netfilter
//! translates, needs a flow before the programs start to act. Without one, a connection to a balancer IP could also be
//! taken for one that another node was forwarding.

use std::collections::HashSet;

use anyhow::{Context, Result};
use sluice_ebpf::{
    Addr, AddressRoles, DestinationClass, Direction, Endpoint, Flow, FlowFlags, FlowKind,
    FlowOpKind, FlowOpResult, FrontendFlags, Proto, RangeKey, Tuple,
};

use super::{Maps, Programs, flows};
use crate::host::conntrack;

/// More connections open while one pass runs. Each pass is shorter than the one before.
const PASSES: usize = 3;

/// Needs the ranges, addresses and configuration to be written.
pub fn tracked_connections(maps: &Maps, programs: &Programs) -> Result<()> {
    let (mut seen, mut refused) = (HashSet::new(), 0);
    for _ in 0..PASSES {
        let mut new = Vec::new();
        conntrack::tcp_connections(|direction| {
            new.extend((is_at_risk(maps, direction) && seen.insert(direction)).then_some(direction))
        })
        .context("cannot read the conntrack table")?;
        if new.is_empty() {
            break;
        }
        for (remote, near) in new {
            let [from, to] = [remote, near].map(|end| Endpoint::from_socket_addr(end, Proto::TCP));
            let flow = inbound(&Tuple::new(from, to, Direction::INGRESS))?;
            refused +=
                usize::from(programs.operate(FlowOpKind::ADD, flow)? == FlowOpResult::FAILED);
        }
    }
    anyhow::ensure!(refused == 0, "{refused} did not fit the flow table; raise --max-flows");
    if !seen.is_empty() {
        tracing::info!("admitted {} connections with off-cluster addresses", seen.len());
    }
    Ok(())
}

fn inbound(tuple: &Tuple) -> Result<Flow> {
    let (now, flags) = (flows::now()?, FlowFlags::ALIASED | FlowFlags::EXTERNAL);
    let mut flow = Flow { kind: FlowKind::INBOUND, flags, born: now, seen: now, ..Flow::default() };
    flow.set_tuples(tuple, tuple);
    Ok(flow)
}

fn is_at_risk(maps: &Maps, (remote, near): crate::host::ctnetlink::Direction) -> bool {
    let dialled = maps.frontends.get(&Endpoint::from_socket_addr(near, Proto::TCP));
    let is_to_balancer =
        matches!(dialled, Ok(Some(it)) if !it.flags.contains(FrontendFlags::CLUSTER_IP));
    let [remote, near] = [remote, near].map(|end| Addr::from(end.ip()));
    let is_nodes = |addr: &Addr| {
        let roles = maps.addresses.get(addr);
        addr.ip().is_loopback()
            || matches!(roles, Ok(Some(roles)) if roles.intersects(AddressRoles::HOST))
    };
    let is_masqueraded =
        matches!(maps.ranges.get(&RangeKey::host(remote)), Ok(Some(DestinationClass::MASQUERADED)));
    !is_nodes(&remote) && (is_to_balancer || (is_masqueraded && !is_nodes(&near)))
}
