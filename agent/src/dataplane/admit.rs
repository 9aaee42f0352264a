//! Keeps alive the connections that are older than the programs, by giving some a flow before the programs start to act.
//!
//! Towards an address that is masqueraded, the programs reset a TCP segment that has no flow, unless it has one of the
//! node's addresses by then. So a connection that an external client has with a pod, or with a balancer IP that netfilter
//! translates, needs one. Without it, a connection to a balancer IP could also be taken for one that another node was
//! forwarding.
//!
//! A connection that leaves with a port of netfilter's choice needs one too, or an SNAT could be given that port.

use std::{collections::HashSet, net::SocketAddr};

use anyhow::{Context, Result};
use sluice_ebpf::{
    Addr, AddressRoles, DestinationClass, Direction, Endpoint, Flow, FlowFlags, FlowKind,
    FlowOpKind, FlowOpResult, FrontendFlags, Proto, RangeKey, Snat, Tuple,
};

use super::{Maps, Programs, flows};
use crate::host::{conntrack, ctnetlink};

/// More connections open while one pass runs. Each pass is shorter than the one before.
const PASSES: usize = 3;

/// Why a connection needs a flow, with its packets as they reach the node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Need {
    Inbound(ctnetlink::Direction),
    Port(ctnetlink::Direction),
}

/// Needs the ranges, addresses and configuration to be written.
pub fn tracked_connections(maps: &Maps, programs: &Programs) -> Result<()> {
    let (mut seen, mut admitted, mut refused) = (HashSet::new(), 0, 0);
    for _ in 0..PASSES {
        let mut new = Vec::new();
        conntrack::tcp_connections(|requests, replies| {
            let inbound = [requests, replies].into_iter().filter(|&way| is_inbound(maps, way));
            let port = holds_port(maps, requests, replies).then_some(Need::Port(replies));
            new.extend(inbound.map(Need::Inbound).chain(port).filter(|&need| seen.insert(need)));
        })
        .context("cannot read the conntrack table")?;
        if new.is_empty() {
            break;
        }
        for need in new {
            let added = programs.operate(FlowOpKind::ADD, flow(need)?)?;
            admitted += usize::from(added == FlowOpResult::DONE);
            refused += usize::from(added == FlowOpResult::FAILED);
        }
    }
    anyhow::ensure!(refused == 0, "{refused} did not fit the flow table; raise --max-flows");
    if admitted > 0 {
        tracing::info!("admitted {admitted} older connections to the flow table");
    }
    Ok(())
}

fn flow(need: Need) -> Result<Flow> {
    let (Need::Inbound((remote, near)) | Need::Port((remote, near))) = need;
    let (now, arriving) =
        (flows::now()?, Tuple::new(endpoint(remote), endpoint(near), Direction::INGRESS));
    let mut flow = Flow { born: now, seen: now, ..Flow::default() };
    match need {
        Need::Inbound(_) => {
            flow.set_tuples(&arriving, &arriving);
            (flow.kind, flow.flags) = (FlowKind::INBOUND, FlowFlags::ALIASED | FlowFlags::EXTERNAL);
        }
        Need::Port(_) => {
            flow.set_tuples(&arriving.reversed(), &arriving.reversed());
            (flow.kind, flow.snat) = (Snat::HOST.kind(), flow.client);
            flow.status = flow.status.with_snat(Snat::HOST, flow.client_port);
        }
    }
    Ok(flow)
}

fn endpoint(end: SocketAddr) -> Endpoint {
    Endpoint::from_socket_addr(end, Proto::TCP)
}

fn has_role(maps: &Maps, end: SocketAddr, role: AddressRoles) -> bool {
    matches!(maps.addresses.get(&Addr::from(end.ip())), Ok(Some(roles)) if roles.contains(role))
}

fn is_nodes(maps: &Maps, end: SocketAddr) -> bool {
    end.ip().is_loopback() || has_role(maps, end, AddressRoles::HOST)
}

fn is_inbound(maps: &Maps, (remote, near): ctnetlink::Direction) -> bool {
    let dialled = maps.frontends.get(&endpoint(near));
    let is_to_balancer =
        matches!(dialled, Ok(Some(it)) if !it.flags.contains(FrontendFlags::CLUSTER_IP));
    let class = maps.ranges.get(&RangeKey::host(remote.ip().into()));
    let is_masqueraded = matches!(class, Ok(Some(DestinationClass::MASQUERADED)));
    !is_nodes(maps, remote) && (is_to_balancer || (is_masqueraded && !is_nodes(maps, near)))
}

/// Without NAT, the port is a socket's, and an SNAT finds that.
fn holds_port(
    maps: &Maps,
    requests: ctnetlink::Direction,
    (remote, near): ctnetlink::Direction,
) -> bool {
    requests != (near, remote)
        && has_role(maps, near, AddressRoles::SNAT)
        && !is_nodes(maps, remote)
}
