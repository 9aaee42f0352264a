//! Counting flows in their backends' loads. A flow is counted in and out by the CPU that swaps its status.

use sluice_ebpf::{Event, Flow, FlowKey, Life, Sender};

use super::table;
use crate::{
    kernel::{Map, Shared},
    load::{add_open, forgive, key_of, note_attempt, note_failure, removed, row},
    maps,
    packet::{
        Packet, checked_once,
        control::{RST, SYN},
    },
};

/// Returns whether this CPU made the change. It tries again, because the sweep may be moving the flow in the queue.
#[inline(always)]
fn mark(entry: Shared<Flow>, is_counted: bool) -> bool {
    (0..2).any(|_| {
        let status = table::status(entry).load();
        status.is_counted() != is_counted
            && status.is_alive()
            && !status.is_locked()
            && table::status(entry).swap_if(status, status.with_counted(is_counted))
    })
}

checked_once! {
    /// The packet has opened the flow `packet.flow`.
    pub fn opened as count_flow(skb, packet) {
        packet.record.ifindex = skb.ifindex();
        let entry = maps::flows.at(&packet.flow.key).ok_or(Event::NoFlow)?;
        let load = entry.read(key_of).and_then(row).ok_or(Event::LoadLost)?;
        if mark(entry, true) {
            add_open(load, 1);
            if packet.has(SYN) {
                note_attempt(load);
            }
        }
        Ok(())
    }
}

/// A counted connection has had a SYN, a FIN or a reset.
#[inline(never)]
pub fn follow(entry: Shared<Flow>, sender: Sender, packet: &Packet) {
    let Some(load) = entry.read(key_of).and_then(|key| maps::loads.at(&key)) else { return };
    let is_answer =
        sender == Sender::Server && entry.read(|flow| flow.status.life() == Life::HALF_OPEN);
    if is_answer && packet.has(SYN) {
        forgive(load);
    }
    if entry.read(Flow::is_closed) && mark(entry, false) {
        add_open(load, -1);
        if is_answer && packet.has(RST) {
            note_failure(load);
        }
    }
}

/// Moves the count of the flow `key` from the previous table, whose programs may be closing it just now.
#[inline(never)]
pub fn moved(key: FlowKey) {
    if let Some(old) = maps::previous_flows.at(&key)
        && mark(old, false)
        && !maps::flows.at(&key).is_some_and(|new| mark(new, true))
    {
        old.read(removed);
    }
}
