//! Each backend's open connections and failed handshakes, for the Services that ask for least-connections or outlier
//! detection. No other Service has a row here.

pub mod choice;
pub mod sockets;

use sluice_ebpf::{Event, Flow, Load, LoadKey};

use crate::{
    kernel::{self, Map, Shared},
    maps, observe,
};

#[inline(always)]
pub fn row(key: LoadKey) -> Option<Shared<Load>> {
    let found = maps::loads.at(&key).or_else(|| {
        // If another CPU has just added it, the lookup finds that one.
        let _ = maps::loads.add(&key, &Load::default());
        maps::loads.at(&key)
    });
    if found.is_none() {
        observe::count(Event::LoadLost);
    }
    found
}

#[inline(always)]
pub fn add_open(load: Shared<Load>, amount: i64) {
    load.field(|load| &load.open).add(amount);
}

#[inline(always)]
pub fn note_attempt(load: Shared<Load>) {
    // The time comes first, or another CPU could judge this attempt by an earlier one's.
    if load.read(|load| load.attempts < Load::FAILURES_IN_A_ROW) {
        load.field(|load| &load.last_chance).set(kernel::now());
    }
    load.field(|load| &load.attempts).add(1);
}

#[inline(always)]
pub fn note_failure(load: Shared<Load>) {
    // The handshakes that were under way at an ejection must not cause the next one.
    if load.read(|load| load.failures < load.attempts) {
        load.field(|load| &load.failures).add(1);
    }
}

#[inline(always)]
pub fn forgive(load: Shared<Load>) {
    load.field(|load| &load.attempts).set(0);
    load.field(|load| &load.failures).set(0);
}

#[inline(always)]
pub fn key_of(flow: &Flow) -> Option<LoadKey> {
    Some(maps::secret()?.load_key(flow.service, &flow.backend, flow.backend_port))
}

/// A flow that is still counted is being removed.
#[inline(never)]
pub fn removed(flow: &Flow) {
    if let Some(load) = key_of(flow).and_then(|key| maps::loads.at(&key)) {
        add_open(load, -1);
    }
}
