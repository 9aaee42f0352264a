//! Measuring at the tc hooks, whether the programs, conntrack or the fast path rewrite the packet.

use sluice_ebpf::{Endpoint, Event, Flow, Handshake, MemberKey, Proto, Sender, TraceRecord};

use super::{Segment, check_lease, count_opened, count_segment};
use crate::{
    kernel::{self, Map},
    maps, observe,
    packet::{Packet, Shape, checked_once},
};

/// The packet has opened a Service flow.
#[inline(never)]
pub fn opened(packet: &Packet) {
    let meter = MemberKey { port: packet.record.port, backend: packet.record.after.destination() };
    count_opened(&meter, false);
    // A connection that is taken over from another node has no handshake.
    if packet.tuple().proto == Proto::TCP && packet.opens() {
        let handshake = Handshake { meter, began: kernel::nanoseconds() };
        let _ = maps::handshakes.put(&packet.flow.key.0, &handshake);
    }
}

checked_once! {
    /// A hook is done with the packet.
    pub fn handled as meter_packet(skb, packet) {
        check_lease();
        if packet.record.event == TraceRecord::PASSED {
            observe::trace_passed(skb, packet);
        }
        if packet.record.port.0 == 0 || !matches!(packet.headers.shape, Shape::Opening | Shape::Continuing) {
            return Ok(());
        }
        let is_dropped = Event::DROPS >> (packet.record.event & 63) & 1 != 0;
        let mut key = MemberKey { port: packet.record.port, backend: Endpoint::default() };
        match maps::flows.at(&packet.flow.key) {
            Some(flow) if !is_dropped => {
                key.backend = flow.read(Flow::backend);
                if let Some(segment) = flow.read(|flow| segment(packet, flow)) {
                    count_segment(&key, &segment);
                }
            }
            None if is_dropped && packet.opens() => count_opened(&key, true),
            _ => {}
        }
        Ok(())
    }
}

/// A packet passes two hooks, and counts at the one where it has the addresses that the client knows.
#[inline(always)]
fn segment(packet: &Packet, flow: &Flow) -> Option<Segment> {
    let (before, after, headers) = (&packet.record.before, &packet.record.after, &packet.headers);
    let sender = if *before == flow.original() {
        Sender::Client
    } else if *after == flow.original().reversed().at(after.direction) {
        Sender::Server
    } else {
        return None;
    };
    let (control, header_len) = match flow.proto {
        Proto::TCP => (headers.control, headers.data_offset.into()),
        Proto::UDP => (0, 8),
        _ => (0, 12),
    };
    let payload = headers.end.saturating_sub(headers.transport + header_len);
    Some(Segment { connection: packet.flow.key.0, sender, control, payload })
}
