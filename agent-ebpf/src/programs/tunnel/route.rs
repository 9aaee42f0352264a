//! The route to the node at the other end. A lookup is dearer than encapsulating, so a CPU remembers it for a jiffy.

use sluice_ebpf::Event;

use crate::{
    kernel::{LOOPBACK, Route, Skb, opaque},
    maps,
    packet::{KnownRoute, Packet, checked_once},
};

#[inline(always)]
fn index(packet: &Packet) -> usize {
    opaque(u32::from_be(packet.tunnel.peer.v4()).into()) as usize % packet.routes.len()
}

#[inline(always)]
fn known(packet: &mut Packet) -> Option<&KnownRoute> {
    packet.read_clock();
    let route = &packet.routes[index(packet)];
    (route.jiffy == packet.jiffy && route.peer == packet.tunnel.peer).then_some(route)
}

/// Directs a packet that will have `len` bytes to `packet.tunnel.peer`. With `TooBig`, `packet.mtu` is the route's MTU.
#[inline(always)]
pub fn take(skb: Skb, packet: &mut Packet, len: u16) -> Result<(), Event> {
    let Some(route) = known(packet).filter(|route| route.ifindex != 0 && len <= route.mtu) else {
        return look_up(skb, packet, len.into());
    };
    skb.store(0, &route.macs, false)?;
    packet.tunnel.verdict = skb.redirect(route.ifindex, false);
    Ok(())
}

/// The MTU of the route to `packet.tunnel.peer`.
#[inline(always)]
pub fn mtu(skb: Skb, packet: &mut Packet) -> Option<u16> {
    if let Some(route) = known(packet) {
        return Some(route.mtu);
    }
    // Unless the neighbour is resolved, the kernel tells the MTU only of a packet that is too big.
    (look_up(skb, packet, u16::MAX.into()) == Err(Event::TooBig)).then_some(packet.mtu)
}

checked_once! {
    /// This packet goes through the neighbour table, which keeps the next hop's address fresh.
    fn look_up as find_tunnel_route(skb, packet, len) {
        let src = maps::settings().and_then(|config| config.node.like(&packet.tunnel.peer));
        let mut route = Route::from_to(&src.ok_or(Event::NoSourceAddress)?, &packet.tunnel.peer, LOOPBACK);
        let found = route.find_for(skb, len as u16);
        packet.mtu = route.mtu();
        if found == Ok(true) || found == Err(Event::TooBig) {
            let ifindex = if found.is_ok() { route.link() } else { 0 };
            packet.routes[index(packet)] = KnownRoute { peer: packet.tunnel.peer, jiffy: packet.jiffy, ifindex, macs: route.macs(), mtu: route.mtu() };
        }
        found?;
        packet.tunnel.verdict = route.follow();
        Ok(())
    }
}
