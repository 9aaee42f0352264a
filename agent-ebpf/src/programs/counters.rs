//! Counting events.

use sluice_ebpf::Event;

use crate::{kernel::element, maps};

#[inline(always)]
pub fn count(event: Event) {
    if let Some(counter) = element(&maps::counters, event as u32) {
        if maps::is_preemptible() { counter.add(1) } else { counter.set(counter.get() + 1) }
    }
}
