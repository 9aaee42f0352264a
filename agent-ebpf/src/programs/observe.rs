//! Counters and traces.

use sluice_ebpf::{Config, Event, Options, PortId, TraceFilter, TraceRecord};

pub use crate::counters::count;
use crate::{
    kernel::{self, Map, Skb, single, unlikely},
    maps,
    packet::{Packet, checked_once},
};

/// Counts `event`, and traces `record` if somebody is listening.
#[inline(always)]
pub fn note(record: &mut TraceRecord, event: Event) {
    if count_and_mark(record, event) {
        trace(record);
    }
}

/// The same for the packet in hand.
#[inline(always)]
pub fn note_packet(skb: Skb, packet: &mut Packet, event: Event) {
    if count_and_mark(&mut packet.record, event) {
        let _ = trace_record(skb, packet);
    }
}

checked_once! {
    fn trace_record as trace_packet(skb, packet) {
        // An argument that is never used would not be passed, and the verifier insists on it.
        packet.record.ifindex = skb.ifindex();
        trace(&mut packet.record);
        Ok(())
    }
}

/// Traces a packet that a hook has left as it was, if the filter asks for those.
#[inline(always)]
pub fn trace_passed(skb: Skb, packet: &mut Packet) {
    if single(&maps::trace_filter).is_some_and(|filter| filter.read(|it| it.with_passed != 0)) {
        let _ = trace_record(skb, packet);
    }
}

/// Returns whether tracing is on.
#[inline(always)]
fn count_and_mark(record: &mut TraceRecord, event: Event) -> bool {
    count(event);
    record.event = event as u8;
    unlikely(
        single(&maps::trace_filter).is_some_and(|filter| filter.read(|filter| filter.until != 0)),
    )
}

#[inline(always)]
fn trace(record: &mut TraceRecord) {
    let Some(filter) = single(&maps::trace_filter) else { return };
    record.time = kernel::nanoseconds();
    if record.time > filter.read(|filter| filter.until) {
        // The reader has stopped extending its lease.
        filter.field(|filter| &filter.until).set(0);
    } else if filter.read(|filter| is_wanted(filter, record))
        && maps::trace.output_untyped::<TraceRecord>(record, 0).is_err()
    {
        count(Event::TraceLost);
    }
}

#[inline(always)]
fn is_wanted(filter: &TraceFilter, record: &TraceRecord) -> bool {
    let (before, after) = (&record.before, &record.after);
    let (addr, port) = (filter.addr, filter.port);
    (filter.drops_only == 0 || Event::DROPS >> (record.event & 63) & 1 != 0)
        && (filter.proto.0 == 0 || filter.proto == before.proto)
        && (port.0 == 0
            || port == before.sport
            || port == before.dport
            || port == after.sport
            || port == after.dport)
        && (addr == Default::default()
            || addr == before.src
            || addr == before.dst
            || addr == after.src
            || addr == after.dst)
        && (filter.service[0].0 == 0
            || (record.port.0 != 0 && filter.service.iter().any(|id| id.0 == record.port.0)))
}

#[inline(always)]
pub fn count_connection(config: &Config, port: &PortId) {
    if !config.options.contains(Options::COUNT_PER_SERVICE) {
        return;
    }
    // The agent adds and removes the keys.
    if let Some(connections) = maps::connections.at(port) {
        connections.add(1);
    }
}
