//! Putting a packet into the tunnel.

use bytemuck::Zeroable;
use sluice_ebpf::{
    Event, Port, Proto, TunnelFlags, TunnelHeader, TunnelKind, Tuple, policy::balance::hash,
};

use super::{mss, split};
use crate::{
    fast_path,
    kernel::{LOOPBACK, Room, Route, Skb},
    maps, observe,
    packet::{
        ETHERNET_LEN, Packet, Sample, Shape, checked_once, reject,
        wire::{Ipv4, Ipv6, Udp},
    },
};

const HOP_LIMIT: u8 = 64;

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
        let (Some(config), Some(port)) = (maps::settings(), super::port()) else { return Err(Event::NoRoute) };
        let (peer, is_v4) = (packet.tunnel.peer, packet.headers.is_v4);
        let src = config.node.like(&peer).ok_or(Event::NoSourceAddress)?;
        let sport = source_port(packet);
        packet.record.after = Tuple { src, dst: peer, sport, dport: port, proto: Proto::UDP, ..packet.record.before };
        let overhead = TunnelHeader::overhead(is_v4);
        let len = fast_path::wire_len(skb, packet) - ETHERNET_LEN + overhead;
        let mut route = Route::between(&packet.record.after, LOOPBACK);
        let found = route.find_for(skb, len.min(0xffff) as u16);
        packet.mtu = route.mtu().saturating_sub(overhead as u16);
        found?;
        skb.adjust_room(overhead as i32, if is_v4 { Room::Ipv4Udp } else { Room::Ipv6Udp })?;
        write_headers(skb, packet, TunnelKind(kind as u8))?;
        observe::note_packet(skb, packet, Event::TunnelOut);
        fast_path::mark_redirected(skb);
        packet.tunnel.verdict = route.follow();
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

/// Fills the room before the inner packet. The inner checksums make an outer UDP checksum needless.
#[inline(never)]
pub fn write_headers(skb: Skb, packet: &Packet, kind: TunnelKind) -> Result<(), Event> {
    let (outer, tunnel) = (&packet.record.after, &packet.tunnel);
    // A packet that is yet to be cut up can be too long for these fields. Its segments get their own.
    let len_from = |start: u32| u16::try_from(skb.len() - start).unwrap_or(0).to_be();
    let transport = if packet.headers.is_v4 {
        let ip = Ipv4 {
            version_and_words: 0x45,
            len: len_from(ETHERNET_LEN),
            fragment: Ipv4::DONT_FRAGMENT,
            ttl: HOP_LIMIT,
            proto: Proto::UDP,
            src: outer.src.v4(),
            dst: outer.dst.v4(),
            ..Zeroable::zeroed()
        };
        skb.store(ETHERNET_LEN, &ip.with_checksum(), true)?;
        ETHERNET_LEN + Ipv4::LEN
    } else {
        let ip = Ipv6 {
            version_and_flow: (6_u32 << 28).to_be(),
            payload_len: len_from(ETHERNET_LEN + Ipv6::LEN),
            next: Proto::UDP,
            hop_limit: HOP_LIMIT,
            src: outer.src,
            dst: outer.dst,
        };
        skb.store(ETHERNET_LEN, &ip, true)?;
        ETHERNET_LEN + Ipv6::LEN
    };
    let udp = Udp { sport: outer.sport, dport: outer.dport, len: len_from(transport), checksum: 0 };
    let header = TunnelHeader {
        flags: tunnel.flags & TunnelFlags::RETURN,
        backend_port: tunnel.backend.port,
        backend: tunnel.backend.addr,
        ..TunnelHeader::new(kind)
    };
    let [a, b, c]: [u64; 3] = bytemuck::must_cast(header);
    skb.store(transport, &[bytemuck::must_cast(udp), a, b, c], true)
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
