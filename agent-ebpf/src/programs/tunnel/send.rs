//! Putting a packet into the tunnel.

use sluice_ebpf::{Event, Port, Proto, TunnelHeader, TunnelKind, Tuple, policy::balance::hash};

use super::{header::write_headers, mss, route, split, state};
use crate::{
    fast_path,
    kernel::{Room, Skb},
    maps, observe,
    packet::{ETHERNET_LEN, Packet, Sample, Shape, checked_once, reject},
};

/// Sends the packet, which has the tuple `record.before`, to `packet.tunnel.peer`.
#[inline(always)]
pub fn send(skb: Skb, packet: &mut Packet, kind: TunnelKind) -> Result<(), Event> {
    if packet.sample.tag == Sample::tag_of(skb) {
        packet.sample.end(skb);
    }
    mss::fit_route(skb, packet);
    match send_whole(skb, packet, kind.0.into()) {
        Err(Event::TooBig) if split::is_allowed(skb, packet) => {
            split::send(skb, packet, kind.0.into())
        }
        Err(Event::TooBig) if packet.headers.shape != Shape::LaterFragment => refuse(skb, packet),
        result => result,
    }
}

checked_once! {
    /// Leaves the outer tuple in `record.after`. With `TooBig`, `packet.mtu` is what the inner packet may have.
    fn send_whole as send_in_tunnel(skb, packet, kind) {
        let (Some(config), Some(port)) = (maps::settings(), state::port()) else { return Err(Event::NoRoute) };
        let (peer, is_v4) = (packet.tunnel.peer, packet.headers.is_v4);
        let src = config.node.like(&peer).ok_or(Event::NoSourceAddress)?;
        let sport = source_port(packet);
        packet.record.after = Tuple { src, dst: peer, sport, dport: port, proto: Proto::UDP, ..packet.record.before };
        let overhead = TunnelHeader::overhead(is_v4);
        let len = fast_path::wire_len(skb, packet) - ETHERNET_LEN + overhead;
        if let Err(reason) = route::take(skb, packet, len.min(0xffff) as u16) {
            packet.mtu = packet.mtu.saturating_sub(overhead as u16);
            return Err(reason);
        }
        skb.adjust_room(overhead as i32, if is_v4 { Room::Ipv4Udp } else { Room::Ipv6Udp })?;
        write_headers(skb, packet, TunnelKind(kind as u8))?;
        observe::note_packet(skb, packet, Event::TunnelOut);
        fast_path::mark_redirected(skb);
        Ok(())
    }
}

/// Routers and network cards spread flows by this. A datagram's fragments must all get the same one.
#[inline(always)]
fn source_port(packet: &Packet) -> Port {
    let tuple = packet.tuple();
    let ports = if packet.headers.is_fragment { 0 } else { tuple.sport.0 ^ tuple.dport.0 };
    let mixed = hash(&tuple.src, Port(ports)) ^ u64::from(tuple.dst.v4());
    Port::new(0xc000 | (mixed ^ mixed >> 16) as u16)
}

/// Tells the sender how much fits.
#[inline(always)]
fn refuse(skb: Skb, packet: &mut Packet) -> Result<(), Event> {
    /// More than the error takes. Shortening the packet also ends its segmentation.
    const ROOM: u32 = 256;
    observe::note_packet(skb, packet, Event::TooBig);
    skb.resize(ROOM)?;
    packet.tunnel.verdict = reject::too_big(skb, packet);
    Ok(())
}
