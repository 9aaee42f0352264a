//! Taking a packet out of the tunnel, and answering probes.

use core::mem::offset_of;

use sluice_ebpf::{
    Direction, Endpoint, Event, PortId, Proto, TunnelFlags, TunnelHeader, TunnelKind,
};

use super::{
    backend_node, first_node,
    state::{self, conclude},
};
use crate::{
    fast_path,
    kernel::{Map, Room, Skb, Verdict, unlikely},
    maps, observe,
    packet::{
        ETHERNET_LEN, Framing, Packet, Shape, checked_once,
        checksum::Sum,
        parse, reject, rewrite,
        wire::{Udp, checksum_offset},
    },
};

/// `None` leaves the packet to the rest of the hook: it is none of the tunnel's, or a request that has come out of it.
#[inline(always)]
pub fn receive(skb: Skb, packet: &mut Packet) -> Option<Verdict> {
    packet.tunnel.has_arrived = false;
    if !unlikely(packet.tuple().proto == Proto::UDP && state::port() == Some(packet.tuple().dport))
    {
        return None;
    }
    let mut result = unwrap(skb, packet);
    if result == Err(Event::NoFlow) {
        // Deeper in the calls, the stack would have no room for this.
        observe::note_packet(skb, packet, Event::NoFlow);
        if reject::send(skb, packet).0 != Verdict::REDIRECT.0 {
            return Some(Verdict::DROP);
        }
        result = backend_node::return_reset(skb, packet);
    }
    Some(conclude(skb, packet, result)).filter(|verdict| verdict.0 != Verdict::GO_ON.0)
}

checked_once! {
    fn unwrap as receive_from_tunnel(skb, packet) {
        (packet.tunnel.verdict, packet.record.after, packet.record.port) = (Verdict::GO_ON, packet.record.before, PortId(0));
        let (outer, headers) = (&packet.record.before, &packet.headers);
        let (header_at, overhead) = (headers.transport + size_of::<Udp>() as u32, TunnelHeader::overhead(headers.is_v4));
        // The port may also be some socket's, or an SNAT's. What is not plainly the tunnel's is left to them.
        let is_for_tunnel = headers.shape == Shape::Opening
            && !headers.is_fragment
            && header_at + size_of::<TunnelHeader>() as u32 == ETHERNET_LEN + overhead
            && maps::settings().is_some_and(|config| config.node.like(&outer.dst) == Some(outer.dst));
        let (true, Some(peer), Some(header)) = (is_for_tunnel, maps::tunnel_peers.at(&outer.src), skb.load::<TunnelHeader>(header_at)) else {
            return Ok(());
        };
        let ([a, b, c], [x, y, z]) = (header.magic, TunnelHeader::MAGIC);
        if (a ^ x) | (b ^ y) | (c ^ z) != 0 {
            return Ok(());
        }
        match header.kind {
            _ if header.version != TunnelHeader::VERSION => Err(Event::TunnelRefused),
            TunnelKind::PROBE => answer(skb, packet),
            TunnelKind::ANSWER => {
                peer.field(|peer| &peer.answers).add(1);
                packet.tunnel.verdict = Verdict::DROP;
                Ok(())
            }
            TunnelKind::REQUEST | TunnelKind::REPLY => {
                (packet.tunnel.peer, packet.tunnel.flags) = (outer.src, header.flags & TunnelFlags::ON_WIRE);
                packet.tunnel.backend = Endpoint::new(header.backend, header.backend_port, Proto(0));
                strip(skb, packet)?;
                if header.kind == TunnelKind::REQUEST { backend_node::accept(skb, packet) } else { first_node::relay_reply(skb, packet) }
            }
            _ => Err(Event::TunnelRefused),
        }
    }
}

checked_once! {
    fn strip as strip_tunnel_headers(skb, packet) {
        let overhead = TunnelHeader::overhead(packet.headers.is_v4);
        packet.key = packet.record.before;
        if skb.adjust_room(-(overhead as i32), Room::Plain).is_err() || !parse::packet(skb, packet, Direction::INGRESS, Framing::Ethernet) {
            return Err(Event::TunnelRefused);
        }
        // The trace shows the outer tuple becoming the inner one.
        packet.record.after = packet.record.before;
        packet.record.before = packet.key;
        observe::note_packet(skb, packet, Event::TunnelIn);
        packet.record.before = packet.record.after;
        Ok(())
    }
}

checked_once! {
    /// The ports stay as they are. So the answer is a new flow to the tunnel's port, and a firewall that would stop
    /// replies in the tunnel stops it too.
    fn answer as answer_probe(skb, packet) {
        let record = &mut packet.record;
        (record.after.src, record.after.dst) = (record.before.dst, record.before.src);
        packet.flow.flags = Default::default();
        rewrite::packet(skb, packet)?;
        let transport = packet.headers.transport;
        skb.store(transport + (size_of::<Udp>() + offset_of!(TunnelHeader, kind)) as u32, &TunnelKind::ANSWER, packet.headers.lacks_udp_checksum)?;
        let change = Sum::of(TunnelKind::ANSWER.0) - Sum::of(TunnelKind::PROBE.0);
        skb.adjust_checksum(transport + checksum_offset(Proto::UDP), change.to_u32(), false, Proto::UDP)?;
        reject::swap_link_addresses(skb, packet)?;
        fast_path::mark_redirected(skb);
        packet.tunnel.verdict = skb.redirect(skb.ifindex(), false);
        Ok(())
    }
}
