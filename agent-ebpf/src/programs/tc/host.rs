//! The host's packets to a frontend that no socket hook saw, such as a kernel tunnel's.
//!
//! The kernel has routed such a packet by the frontend's address. The uplink's egress hook therefore stands in for an
//! ingress hook: it does the DNAT, and routes the packet again. The egress hook of the backend's link adds an SNAT. At
//! ingress a reply has both undone, and is handed to the host through `lo`, where no reverse-path check can fail.

use sluice_ebpf::{
    Addr, Direction, Event, FlowFlags, FlowKind, Hook, Snat, Tuple,
    policy::{Lookup, ingress as policy},
};

use super::{action::Action, host_route::is_hosts};
use crate::{
    backend,
    flows::{self, table},
    kernel::{LOOPBACK, Map, Route, Skb},
    lookup::Maps,
    maps,
    packet::{Packet, Shape, checked_once},
};

/// Whether an ingress hook would find one of the host's flows for `tuple`.
#[inline(never)]
pub fn has_flow(tuple: &Tuple) -> bool {
    let found = maps::settings().and_then(|config| table::find(config, tuple, Direction::INGRESS));
    found.is_some_and(|(_, entry)| entry.read(|flow| flow.flags.contains(FlowFlags::FROM_HOST)))
}

/// Whether a socket hook gave the packet its destination.
#[inline(never)]
pub fn was_sent_to_backend(skb: Skb, tuple: &Tuple) -> bool {
    let destination = tuple.destination();
    if skb
        .socket_storage(&maps::socket_peers)
        .is_some_and(|peer| peer.read(|peer| peer.backend == destination))
    {
        return true;
    }
    skb.socket_storage(&maps::datagram_peers).is_some() && !Maps.exposure(&destination).is_empty()
}

#[inline(always)]
pub fn decide(skb: Skb, packet: &mut Packet) -> Action {
    packet.record.before.direction = Direction::INGRESS;
    let action = if follow(skb, packet).is_ok() {
        let is_reply = packet.record.after.src != packet.record.before.src;
        Ok(Action::Rewrite(if is_reply { Event::Reply } else { Event::Request }))
    } else {
        choose_backend(skb, packet).map(|()| Action::Open(FlowKind::SERVICE))
    };
    action.and_then(|action| check_mtu(skb, packet).map(|()| action)).unwrap_or_else(|reason| {
        packet.record.before.direction = Direction::EGRESS;
        let is_refusal = matches!(reason, Event::NoEndpoints | Event::NoFlow | Event::TooBig);
        if is_refusal { Action::Refuse(reason) } else { Action::Drop(reason) }
    })
}

checked_once! {
    fn follow as follow_host_flow(skb, packet) {
        let config = maps::settings().ok_or(Event::NoMemory)?;
        let is_known = matches!(packet.headers.shape, Shape::Opening | Shape::Continuing)
            && flows::track(skb, packet, config, Direction::INGRESS).is_some()
            && packet.flow.flags.contains(FlowFlags::FROM_HOST);
        is_known.then_some(()).ok_or(Event::NoFlow)
    }
}

checked_once! {
    fn choose_backend as choose_host_backend(skb, packet) {
        packet.record.ifindex = skb.ifindex();
        (packet.record.after, packet.endpoint) = (packet.record.before, packet.tuple().destination());
        if !packet.opens() || !Maps.frontend(&packet.endpoint, &mut packet.frontend) {
            return Err(Event::NoFlow);
        }
        let frontend = &packet.frontend;
        packet.record.port = frontend.port;
        packet.flow.flags = FlowFlags::ALIASED | policy::for_host(Maps, frontend, &packet.record.before.src)?;
        // To session affinity the host is one client, whichever hook it meets.
        backend::choose(frontend, &frontend.internal, &Addr::UNSPECIFIED, packet.record.before.sport, &mut packet.endpoint)?;
        (packet.record.after.dst, packet.record.after.dport) = (packet.endpoint.addr, packet.endpoint.port);
        Ok(())
    }
}

checked_once! {
    /// A program cannot fragment a packet. Once the host knows the smaller MTU, it does that itself.
    fn check_mtu as check_host_mtu(skb, packet) {
        if skb.gso_size() != 0 {
            return Ok(());
        }
        let len = (skb.len() - packet.headers.network) as u16;
        let mut route = Route::between(&packet.record.after, LOOPBACK);
        if route.find_for(skb, len) != Err(Event::TooBig) {
            return Ok(());
        }
        packet.mtu = route.mtu();
        Err(Event::TooBig)
    }
}

/// A backend on the host would answer the host's address through `lo`, which has no hook. So it is shown the
/// frontend's address, and its replies leave by the uplink as the request did.
#[inline(always)]
pub fn hairpin(packet: &mut Packet) -> Option<Action> {
    if !packet.flow.flags.contains(FlowFlags::FROM_HOST) || !is_hosts(&packet.tuple().dst) {
        return None;
    }
    packet.record.after.src = maps::flows.at(&packet.flow.key)?.read(|flow| flow.frontend);
    Some(Action::Snat(Snat::HAIRPIN))
}

/// If the ICMP error's `packet.key` is of one of the host's flows, has it treated as at ingress.
#[inline(never)]
pub fn match_quote(skb: Skb, packet: &mut Packet) {
    let hook = packet.record.hook;
    let is_entering = hook.direction() == Direction::INGRESS
        || (hook == Hook::TO_UPLINK && skb.ingress_ifindex() == 0);
    packet.flow.flags = FlowFlags::empty();
    if is_entering && has_flow(&packet.key) {
        packet.flow.flags = FlowFlags::FROM_HOST;
        (packet.key.direction, packet.record.before.direction) =
            (Direction::INGRESS, Direction::INGRESS);
    }
}
