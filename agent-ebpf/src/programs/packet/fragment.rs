//! Fragments. Only the first has ports, so the later ones copy its translation.

use sluice_ebpf::{
    Addr, Detour, Direction, Event, FlowFlags, Fragment, FragmentKey, PortId, Proto, Ticks,
};

use super::Packet;
use crate::{
    counters,
    kernel::{self, Map, Shared},
    maps,
};

/// How long a receiver waits for the rest of a datagram.
const LIFETIME: Ticks = Ticks::seconds(30);

#[inline(always)]
fn key(packet: &Packet) -> FragmentKey {
    let tuple = packet.tuple();
    let proto = if packet.headers.is_v4 { tuple.proto } else { Proto(0) };
    FragmentKey {
        src: tuple.src,
        dst: tuple.dst,
        id: packet.headers.fragment_id,
        proto,
        direction: packet.record.hook.direction(),
        padding: 0,
    }
}

/// If this fails, the later fragments are counted as early.
#[inline(always)]
fn remember(key: &FragmentKey, src: Addr, dst: Addr, detour: Detour) {
    let _ = maps::fragments
        .put(key, &Fragment { src, dst, seen: kernel::now(), detour, padding: [0; 3] });
}

/// Untranslated ones are remembered too, which tells them from fragments that overtook their first.
#[inline(never)]
pub fn remember_first(packet: &Packet, is_rerouted: bool) {
    let after = &packet.record.after;
    remember(
        &key(packet),
        after.src,
        after.dst,
        if is_rerouted { Detour::ROUTE } else { Detour::NONE },
    );
}

/// Notes that a first fragment goes to, or comes from, `packet.tunnel.peer`.
#[inline(always)]
pub fn remember_tunnelled(packet: &Packet) {
    if kernel::unlikely(packet.headers.is_fragment)
        && packet.headers.shape != super::Shape::LaterFragment
    {
        remember_peer(packet);
    }
}

#[inline(never)]
fn remember_peer(packet: &Packet) {
    remember(&key(packet), packet.record.after.src, packet.tunnel.peer, Detour::TUNNEL);
}

/// Notes that a first fragment has come out of the tunnel, for a backend here.
#[inline(never)]
pub fn remember_arrived(packet: &Packet) {
    if packet.headers.is_fragment
        && let Some(first) = maps::fragments.at(&key(packet))
    {
        first.field(|first| &first.detour).set(Detour::FROM_TUNNEL);
    }
}

/// A detour is recorded under the translated source at ingress, where no such datagram can be.
#[inline(always)]
fn detour_key(packet: &Packet) -> FragmentKey {
    FragmentKey { src: packet.record.after.src, direction: Direction::INGRESS, ..key(packet) }
}

/// Notes that a reply's first fragment is sent round to another link.
#[inline(never)]
pub fn remember_detour(packet: &Packet) {
    let key = detour_key(packet);
    remember(&key, key.src, key.dst, Detour::NONE);
}

#[inline(never)]
pub fn first_took_a_detour(packet: &Packet) -> bool {
    let seen = maps::fragments.at(&detour_key(packet)).map(|note| note.read(|note| note.seen));
    seen.is_some_and(|seen| kernel::now().since(seen) < LIFETIME)
}

/// Sets `record.after` as the first fragment had it, if that has passed here.
#[inline(never)]
pub fn follow_first(packet: &mut Packet) -> bool {
    (packet.record.after, packet.record.port) = (packet.record.before, PortId(0));
    let Some(first) = maps::fragments
        .at(&key(packet))
        .map(Shared::get)
        .filter(|first| kernel::now().since(first.seen) < LIFETIME)
    else {
        counters::count(Event::EarlyFragment);
        return false;
    };
    (packet.record.after.src, packet.record.after.dst) = (first.src, first.dst);
    packet.flow.flags = FlowFlags::FROM_HOST.when(first.detour == Detour::ROUTE)
        | FlowFlags::TUNNEL_END.when(first.detour == Detour::FROM_TUNNEL);
    if first.detour == Detour::TUNNEL {
        (packet.tunnel.peer, packet.record.after.dst) = (first.dst, packet.record.before.dst);
        packet.flow.flags = FlowFlags::FORWARDED;
    }
    true
}
