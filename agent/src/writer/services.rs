//! Writes Services so that no packet meets a half-written one.
//!
//! A backend keeps its slot, and a slot changes in one update, from a backend of the old version to one of the new.
//! What a slot refers to is written before it. Each frontend then takes the new length in one update, and the slots
//! beyond that go once no program can still be reading them.

use std::time::Instant;

use foldhash::HashMap;
use sluice_ebpf::specs;

use super::{Error, ServiceTables, adopted, service_tables::Holdings};
use crate::{
    model::Name,
    plan::{ServiceRows, keep_slots},
};

pub struct ServiceWriter {
    pub tables: ServiceTables,
    /// The rows that each Service wants. After a failed write they include what the kernel may still point at.
    holdings: HashMap<Name, Box<Holdings>>,
    udp_changed: bool,
}

impl ServiceWriter {
    pub fn new(tables: ServiceTables) -> Self {
        // UDP Services may have changed while no agent ran.
        Self { tables, holdings: HashMap::default(), udp_changed: true }
    }

    pub fn has_written(&self, name: &Name) -> bool {
        self.holdings.contains_key(name)
    }

    /// Whether a UDP Service has changed since the last call.
    pub fn take_udp_changed(&mut self) -> bool {
        std::mem::take(&mut self.udp_changed)
    }

    /// Makes `rows` the Service's rows. On an error each of its frontends still leads only to backends of one version
    /// or the other.
    pub fn apply(&mut self, name: &Name, rows: &mut ServiceRows) -> Result<(), Error> {
        keep_slots(rows, |key| self.tables.backends.get(key));
        let (mut old, mut new) =
            (self.holdings.remove(name).unwrap_or_default(), Box::<Holdings>::default());
        let result = self.tables.write(rows, &old, &mut new);
        self.udp_changed |= self.tables.has_udp(&old) || self.tables.has_udp(&new);
        let held = match &result {
            Ok(()) => {
                self.tables.release(&mut old);
                new
            }
            // Some slots or frontends may have switched, so both versions must stay.
            Err(error)
                if [specs::backends, specs::maglev, specs::backend_nodes, specs::frontends]
                    .map(|map| map.name)
                    .contains(&error.map())
                    || !new.frontends.is_empty() =>
            {
                self.tables.merge(&mut old, *new);
                old
            }
            Err(_) => {
                self.tables.release(&mut new);
                old
            }
        };
        if !held.is_empty() {
            self.holdings.insert(name.clone(), held);
        }
        result
    }

    /// Keeps what an earlier run wrote for these Services, until `apply` succeeds for them.
    pub fn keep_adopted(&mut self, services: &[&Name]) -> Result<(), Error> {
        for (name, rows) in adopted::rows_of(&self.tables, services) {
            let kept = self.tables.keep(&rows)?;
            self.tables.merge(self.holdings.entry(name.clone()).or_default(), kept);
        }
        Ok(())
    }

    /// Removes unwanted rows, each before what it points at. Returns when to sweep again, if that is needed.
    pub fn sweep(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        self.tables.sweep(now)
    }
}
