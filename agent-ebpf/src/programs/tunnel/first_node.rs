//! The node where the client's packets arrive.
//!
//! It keeps a record of each flow, so that the backend stays the same whatever the Service does meanwhile. The segments
//! that close a connection come back through it even under `direct`, so the record ends with the connection.

use sluice_ebpf::{
    Balancing, Config, Direction, Endpoint, Event, Flow, FlowFlags, Life, Proto, Sender,
    TunnelFlags, TunnelKind, Tuple,
    policy::{
        Lookup,
        ingress::HostSocket,
        tunnel::{self as policy, Way},
    },
};

use super::{
    mss,
    send::send,
    state::{self, conclude, find},
};
use crate::{
    backend, fast_path,
    flows::{self, table},
    kernel::{Map, Route, Skb, Verdict, single, unlikely},
    lookup::Maps,
    maps, meter, observe,
    packet::{Packet, Shape, checked_once, control::SYN, fragment, parse},
};

/// Sets the flags of a new flow, whose backend is in `packet.endpoint`.
#[inline(always)]
pub fn choose_way(skb: Skb, packet: &mut Packet) {
    packet.key = packet.record.before;
    if find_way(skb, packet) == Err(Event::TunnelFallback) {
        observe::note_packet(skb, packet, Event::TunnelFallback);
    }
}

checked_once! {
    /// Fails unless the flow `packet.key` takes the tunnel.
    fn find_way as find_way_to_backend(skb, packet) {
        packet.record.ifindex = skb.ifindex();
        let config = maps::settings().ok_or(Event::NoMemory)?;
        match policy::way(Maps, config, &packet.frontend, (&packet.key.src, &packet.endpoint), &mut packet.tunnel.peer) {
            Way::Tunnel => {
                let returns = packet.frontend.balancing.contains(Balancing::RETURN);
                packet.tunnel.flags = if returns {
                    TunnelFlags::RETURN
                } else {
                    TunnelFlags::DIRECT_HANDSHAKE.when(packet.has(SYN) && !needs_syn_ack(config, packet))
                };
                packet.flow.flags |= FlowFlags::FORWARDED | FlowFlags::LIBERAL.when(!returns);
                Ok(())
            }
            // Its packets may come through another node later, so they must fit the tunnel from the start.
            Way::Local => {
                packet.flow.flags |= FlowFlags::TUNNEL_END;
                Err(Event::NoRoute)
            }
            Way::ClientInCluster => Err(Event::NoRoute),
            Way::NoNode | Way::Unanswered => Err(Event::TunnelFallback),
        }
    }
}

/// Outlier detection, least-connections and the meters watch handshakes. And without the SYN-ACK, forged segments can
/// pass for a connection, which is never evicted. So they get no more than a quarter of the table.
#[inline(always)]
fn needs_syn_ack(config: &Config, packet: &Packet) -> bool {
    packet.frontend.balancing.intersects(Balancing::WATCHED)
        || meter::is_on()
        || single(&maps::flow_counts).is_none_or(|counts| {
            counts.field(|counts| &counts.flows).load() >= i64::from(config.flow_limit / 4)
        })
}

/// Whether a segment that has no flow belongs to a connection that another node was forwarding. It then gets one.
#[inline(always)]
pub fn takes_over(skb: Skb, packet: &mut Packet, config: &Config) -> bool {
    let tuple = packet.tuple();
    let is_candidate = state::port().is_some()
        && tuple.proto == Proto::TCP
        && packet.headers.shape == Shape::Continuing
        && !packet.has(SYN)
        && !config.is_in_pod_range(&tuple.dst)
        && config.takes_new_flows();
    if !unlikely(is_candidate) {
        return false;
    }
    packet.key = packet.record.before;
    let flags = packet.flow.flags;
    if find_by_hash(skb, packet).is_err() {
        packet.flow.flags = flags;
        return false;
    }
    packet.record.port = packet.frontend.port;
    (packet.record.after.dst, packet.record.after.dport) =
        (packet.endpoint.addr, packet.endpoint.port);
    true
}

checked_once! {
    /// Finds the backend and the node that any other node would have chosen for the flow `packet.key`.
    fn find_by_hash as find_way_by_hash(skb, packet) {
        packet.endpoint = packet.key.destination();
        // The host may have the frontend's address, and a connection that is older than the Service.
        if !policy::may_take_over(Maps, &packet.key.src, &packet.endpoint, &mut packet.frontend)
            || skb.host_socket(&packet.key) == HostSocket::Connected
        {
            return Err(Event::NoFlow);
        }
        let frontend = &packet.frontend;
        backend::choose(frontend, &frontend.external, &packet.key.src, packet.key.sport, &mut packet.endpoint)?;
        find_way(skb, packet)
    }
}

#[inline(always)]
fn is_forwarded(flow: &Flow, original: &Tuple) -> bool {
    flow.flags.contains(FlowFlags::FORWARDED) && flow.original() == *original
}

/// Sends a request of `packet.flow`, or a later fragment, to its backend's node.
#[inline(always)]
pub fn forward(skb: Skb, packet: &mut Packet) -> Verdict {
    let is_later_fragment = packet.headers.shape == Shape::LaterFragment;
    let result =
        if is_later_fragment { send_unnamed(skb, packet) } else { forward_packet(skb, packet) };
    conclude(skb, packet, result)
}

checked_once! {
    fn forward_packet as forward_request(skb, packet) {
        let entry = maps::flows.at(&packet.flow.key).filter(|entry| entry.read(|flow| is_forwarded(flow, packet.tuple())));
        let entry = entry.ok_or(Event::FlowBusy)?;
        if packet.has(SYN) && entry.read(|flow| flow.status.life() == Life::LIVE) {
            // The client may have lost its state and connected again. Only a SYN-ACK starts the record afresh.
            let flags = entry.field(|flow| &flow.tunnel);
            flags.set(flags.get() - TunnelFlags::DIRECT_HANDSHAKE);
        }
        let tunnel = &mut packet.tunnel;
        entry.read(|flow| (tunnel.peer, tunnel.backend, tunnel.flags) = (flow.snat, flow.backend(), flow.tunnel));
        // A datagram flow or a handshake would go on trying a dead tunnel. Its next packet starts afresh.
        let can_restart = packet.opens() && entry.read(|flow| flow.proto == Proto::UDP || flow.status.life() == Life::HALF_OPEN || flow.isn != packet.headers.seq);
        if can_restart && Maps.peer_answers(&packet.tunnel.peer) != Some(true) {
            table::remove(packet.flow.key, table::status(entry).load());
        }
        fragment::remember_tunnelled(packet);
        send(skb, packet, TunnelKind::REQUEST)
    }
}

/// Passes on an ICMP error about a reply that another node's backend has sent.
#[inline(always)]
pub fn forward_error(skb: Skb, packet: &mut Packet) -> Option<Verdict> {
    if state::port().is_none()
        || packet.tunnel.has_arrived
        || packet.headers.shape != Shape::IcmpError
    {
        return None;
    }
    // These are three steps, because the stack has no room for one inside another.
    match find_quoted(skb, packet) {
        Ok(()) => {}
        // A router spreads errors over the nodes by another hash than their flows.
        Err(Event::NoFlow) if find_by_hash(skb, packet).is_ok() => {
            packet.record.port = packet.frontend.port
        }
        Err(_) => return None,
    }
    let result = send_unnamed(skb, packet);
    Some(conclude(skb, packet, result))
}

checked_once! {
    /// Finds the peer of the forwarded flow that an error is about. With `NoFlow`, `packet.key` is a flow that has no record.
    fn find_quoted as find_forwarded_quote(skb, packet) {
        if !parse::quote(skb, packet) || packet.quote.src != packet.tuple().dst {
            return Err(Event::Unparsable);
        }
        packet.key = packet.quote.reversed();
        let (_, entry) = find(&packet.key).ok_or(Event::NoFlow)?;
        (packet.tunnel.peer, packet.record.port) = entry.read(|flow| (flow.snat, flow.service));
        entry.read(|flow| is_forwarded(flow, &packet.key)).then_some(()).ok_or(Event::Unparsable)
    }
}

checked_once! {
    /// For a packet that can open no flow, and so names no backend.
    fn send_unnamed as send_unnamed_request(skb, packet) {
        (packet.tunnel.backend, packet.tunnel.flags) = (Endpoint::default(), TunnelFlags::empty());
        send(skb, packet, TunnelKind::REQUEST)
    }
}

/// Sends the client what has come out of the tunnel, if it answers a flow that was forwarded to that peer.
#[inline(always)]
pub fn relay_reply(skb: Skb, packet: &mut Packet) -> Result<(), Event> {
    track_reply(skb, packet)?;
    mss::fit_route(skb, packet);
    send_to_client(skb, packet)
}

checked_once! {
    fn send_to_client as send_reply_to_client(skb, packet) {
        let mut route = Route::between(packet.tuple(), skb.ifindex());
        if !route.find(skb) {
            return Err(Event::NoRoute);
        }
        fast_path::mark_redirected(skb);
        packet.tunnel.verdict = route.follow();
        Ok(())
    }
}

checked_once! {
    fn track_reply as track_tunnel_reply(skb, packet) {
        let (shape, peer) = (packet.headers.shape, packet.tunnel.peer);
        packet.key = match shape {
            Shape::LaterFragment => {
                let is_known = fragment::follow_first(packet) && packet.flow.flags == FlowFlags::FORWARDED && packet.tunnel.peer == peer;
                return is_known.then_some(()).ok_or(Event::OrphanFragment);
            }
            Shape::Opening | Shape::Continuing => packet.tuple().reversed().at(Direction::INGRESS),
            Shape::IcmpError if parse::quote(skb, packet) && packet.quote.src == packet.tuple().dst => packet.quote.at(Direction::INGRESS),
            _ => return Err(Event::TunnelRefused),
        };
        let (key, entry) = find(&packet.key).ok_or(Event::TunnelRefused)?;
        if !entry.read(|flow| is_forwarded(flow, &packet.key) && flow.snat == packet.tunnel.peer) {
            return Err(Event::TunnelRefused);
        }
        (packet.flow.key, packet.record.port) = (key, entry.read(|flow| flow.service));
        if shape != Shape::IcmpError {
            flows::keep_up(skb, packet, entry, table::status(entry).load(), Sender::Server);
            fragment::remember_tunnelled(packet);
            if meter::is_on() {
                let _ = meter::packets::handled(skb, packet);
            }
        }
        Ok(())
    }
}
