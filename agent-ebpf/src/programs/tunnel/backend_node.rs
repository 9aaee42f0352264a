//! The node that has the backend. It treats a request from the tunnel as if the client had sent it here, and remembers
//! which node the last one came through.

use sluice_ebpf::{
    Balancing, Direction, Endpoint, Event, Flow, FlowFlags, FlowKind, Life, PortId, Proto,
    TunnelFlags, TunnelKind, policy::tunnel as policy,
};

use super::{
    mss,
    send::send,
    state::{self, conclude, find},
};
use crate::{
    flows::{previous, table},
    kernel::{Map, Shared, Skb, Verdict, unlikely},
    lookup::Maps,
    maps,
    packet::{
        Framing, Packet, Sample, Shape, checked_once,
        control::{FIN, RST, SYN},
        fragment, parse,
    },
};

#[inline(always)]
fn is_external_service(flow: &Flow) -> bool {
    flow.kind == FlowKind::SERVICE && flow.flags.contains(FlowFlags::EXTERNAL)
}

/// A flow that is older than its Service's annotation has no flag. If its backend were remote, it would have an SNAT.
#[inline(always)]
fn ends_here(flow: &Flow) -> bool {
    flow.flags.contains(FlowFlags::TUNNEL_END)
        || !(flow.flags.contains(FlowFlags::FORWARDED) || flow.status.snat().is_set())
}

/// Whether a request that can open a flow replaces this one.
#[inline(always)]
fn is_stale(flow: &Flow, packet: &Packet) -> bool {
    if !is_external_service(flow) {
        // The takeover admitted a connection that conntrack was translating.
        return flow.kind == FlowKind::INBOUND
            && flow.proto == Proto::TCP
            && flow.isn != packet.headers.seq;
    }
    if !ends_here(flow) {
        // This node was the first node of an earlier flow from the same port, which may have closed through another.
        return flow.proto == Proto::UDP || flow.is_closed() || flow.isn != packet.headers.seq;
    }
    let named = &packet.tunnel.backend;
    // The first node has given up an unanswered handshake from this port, and chosen again.
    flow.proto == Proto::TCP
        && flow.status.life() == Life::HALF_OPEN
        && (flow.backend != named.addr || flow.backend_port != named.port)
}

checked_once! {
    /// Lets a packet go on if it belongs to an external client's flow to a backend here, or may open one.
    pub fn accept as accept_tunnel_request(skb, packet) {
        packet.tunnel.has_arrived = true;
        let shape = packet.headers.shape;
        packet.key = match shape {
            Shape::Opening | Shape::Continuing => packet.record.before,
            Shape::IcmpError if parse::quote(skb, packet) && packet.quote.src == packet.tuple().dst => packet.quote.reversed(),
            Shape::LaterFragment => {
                let is_known = fragment::follow_first(packet) && packet.flow.flags == FlowFlags::TUNNEL_END;
                return is_known.then_some(()).ok_or(Event::OrphanFragment);
            }
            _ => return Err(Event::TunnelRefused),
        };
        if packet.key.proto != Proto::TCP && packet.key.proto != Proto::UDP {
            return Err(Event::TunnelRefused);
        }
        let Some((key, entry)) = find(&packet.key) else {
            if previous::has(&packet.key, Direction::INGRESS) {
                // It is about to be moved to this table.
                return Err(Event::FlowBusy);
            }
            // Only a client that could have opened the connection is told that it is lost.
            return if packet.opens() { Ok(()) } else { check_header(skb, packet).and(Err(Event::NoFlow)) };
        };
        if !entry.read(|flow| flow.original() == packet.key) {
            return Err(Event::TunnelRefused);
        }
        let may_go_on = if packet.opens() && entry.read(|flow| is_stale(flow, packet)) {
            // A request that will be refused must not end a flow.
            check_header(skb, packet)?;
            table::remove(key, table::status(entry).load())
        } else {
            entry.read(|flow| is_external_service(flow) && ends_here(flow))
        };
        may_go_on.then_some(()).ok_or(Event::TunnelRefused)
    }
}

checked_once! {
    fn check_header as check_tunnel_header(skb, packet) {
        packet.record.ifindex = skb.ifindex();
        let (config, tuple) = (maps::settings().ok_or(Event::NoMemory)?, &packet.record.before);
        (packet.endpoint, packet.tunnel.backend.proto) = (tuple.destination(), tuple.proto);
        packet.frontend.port = PortId(0);
        let admitted = policy::admit(Maps, config, (&tuple.src, &packet.endpoint), &packet.tunnel.backend, &mut packet.frontend);
        packet.record.port = packet.frontend.port;
        admitted
    }
}

checked_once! {
    /// Prepares a new flow to the backend that the header names.
    pub fn admit as admit_tunnel_request(skb, packet) {
        if !packet.opens() {
            return Err(Event::NoFlow);
        }
        check_header(skb, packet)?;
        packet.flow.flags |= FlowFlags::TUNNEL_END;
        // The node that chose the backend counts it.
        packet.frontend.balancing -= Balancing::WATCHED;
        (packet.record.after.dst, packet.record.after.dport) = (packet.tunnel.backend.addr, packet.tunnel.backend.port);
        Ok(())
    }
}

/// A request of `packet.flow` has come in by an uplink, in the tunnel or not.
#[inline(always)]
pub fn note_request(skb: Skb, packet: &mut Packet) {
    if unlikely(packet.tunnel.has_arrived || packet.flow.flags.contains(FlowFlags::TUNNEL_END)) {
        let _ = note_first_node(skb, packet);
    }
}

checked_once! {
    fn note_first_node as note_tunnel_request(skb, packet) {
        let entry = maps::flows.at(&packet.flow.key).filter(|entry| entry.read(|flow| flow.original() == *packet.tuple()));
        let entry = entry.ok_or(Event::NoFlow)?;
        let (flags, tunnel) = (entry.field(|flow| &flow.flags), entry.field(|flow| &flow.tunnel));
        let (arrival, is_tcp) = (&packet.tunnel, packet.tuple().proto == Proto::TCP);
        let wanted = TunnelFlags::ARRIVED | arrival.flags;
        if !arrival.has_arrived || entry.read(|flow| flow.status.snat().is_set()) {
            tunnel.set(TunnelFlags::empty());
        } else if tunnel.get() - TunnelFlags::UNCONFIRMED != wanted || entry.read(|flow| flow.snat != arrival.peer) {
            entry.field(|flow| &flow.snat).set(arrival.peer);
            let awaits_reply = is_tcp && !wanted.contains(TunnelFlags::DIRECT_HANDSHAKE);
            tunnel.set(wanted | TunnelFlags::UNCONFIRMED.when(awaits_reply));
            flags.set(flags.get() | FlowFlags::TUNNEL_END);
        }
        if packet.tunnel.has_arrived {
            fragment::remember_arrived(packet);
            if let Some(mtu) = mss::fit_link_and_route(skb, packet) {
                entry.field(|flow| &flow.checked).set(mtu);
            }
        } else {
            mss::fit_link(skb, packet, skb.ifindex(), u16::MAX);
        }
        Ok(())
    }
}

/// A reply, an ICMP error or a later fragment has been translated, as `event` says, and is about to leave.
#[inline(always)]
pub fn reply(skb: Skb, packet: &mut Packet, event: Event) -> Verdict {
    let may_return = match event {
        Event::IcmpError => state::port().is_some(),
        _ => packet.flow.flags.intersects(FlowFlags::TUNNEL_END | FlowFlags::FORWARDED),
    };
    if !unlikely(may_return) {
        return Verdict::NEXT;
    }
    let result = return_reply(skb, packet);
    conclude(skb, packet, result)
}

checked_once! {
    fn return_reply as return_tunnel_reply(skb, packet) {
        packet.tunnel.verdict = Verdict::NEXT;
        if packet.headers.shape != Shape::LaterFragment {
            // An error's translated quote is in `packet.key`.
            let is_error = packet.headers.shape == Shape::IcmpError;
            let entry = if is_error { find(&packet.key).map(|(_, entry)| entry) } else { maps::flows.at(&packet.flow.key) };
            let Some(entry) = entry else { return Ok(()) };
            if packet.has(SYN) {
                fit_syn_ack(skb, packet, entry);
            }
            if entry.read(|flow| flow.tunnel.contains(TunnelFlags::RETURN)) && packet.sample.tag == Sample::tag_of(skb) {
                // The fast path must not learn the way of a retransmission.
                packet.sample.end(skb);
            }
            if !takes_tunnel(entry, packet) {
                return Ok(());
            }
            packet.tunnel.peer = entry.read(|flow| flow.snat);
            fragment::remember_tunnelled(packet);
        }
        (packet.tunnel.backend, packet.tunnel.flags) = (Endpoint::default(), TunnelFlags::empty());
        packet.record.before = packet.record.after;
        send(skb, packet, TunnelKind::REPLY)
    }
}

/// The first node has fitted the SYN to its own route. If it is not to see the answer, that is fitted to the SYN here.
#[inline(never)]
fn fit_syn_ack(skb: Skb, packet: &mut Packet, entry: Shared<Flow>) {
    let is_direct = entry.read(|flow| flow.tunnel.contains(TunnelFlags::DIRECT_HANDSHAKE));
    let most = if is_direct { entry.read(|flow| flow.checked) } else { u16::MAX };
    mss::fit_link(skb, packet, entry.read(|flow| flow.ifindex), most);
}

#[inline(never)]
fn takes_tunnel(entry: Shared<Flow>, packet: &Packet) -> bool {
    let flags = entry.field(|flow| &flow.tunnel);
    let (tunnel, headers) = (flags.get(), &packet.headers);
    let is_wanted = tunnel.intersects(TunnelFlags::RETURN | TunnelFlags::UNCONFIRMED)
        || packet.has(FIN | RST)
        || (packet.has(SYN) && !tunnel.contains(TunnelFlags::DIRECT_HANDSHAKE));
    if !tunnel.contains(TunnelFlags::ARRIVED)
        || !is_wanted
        || entry.read(|flow| flow.status.snat().is_set())
    {
        return false;
    }
    if packet.tuple().proto != Proto::TCP {
        return true;
    }
    if tunnel.contains(TunnelFlags::UNCONFIRMED) {
        flags.set(tunnel - TunnelFlags::UNCONFIRMED);
    }
    // Until the handshake ends, `checked` holds an MTU.
    if headers.sequence_end() == headers.seq
        || packet.has(SYN)
        || entry.read(|flow| flow.status.life() == Life::HALF_OPEN)
    {
        return true;
    }
    // The first node may be gone, and only a request can name another. So every second retransmission goes straight to
    // the client, whose acknowledgement is such a request. A client repeats its SYN without being asked.
    let (last, end) = (entry.field(|flow| &flow.checked), headers.sequence_end() as u16);
    let is_repeated = last.get() == end;
    last.set(if is_repeated { !end } else { end });
    !is_repeated
}

checked_once! {
    /// Sends the reset that `reject` has made through the first node, whose record it ends. The network might not take it
    /// from this one.
    pub fn return_reset as return_tunnel_reset(skb, packet) {
        if !parse::packet(skb, packet, Direction::EGRESS, Framing::Ethernet) {
            return Err(Event::Unparsable);
        }
        (packet.tunnel.backend, packet.tunnel.flags) = (Endpoint::default(), TunnelFlags::empty());
        send(skb, packet, TunnelKind::REPLY)
    }
}
