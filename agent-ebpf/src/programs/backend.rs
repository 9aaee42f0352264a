//! Picking a backend, and remembering it for session affinity.

use sluice_ebpf::{
    Addr, Affinity, AffinityKey, BackendKey, BackendSet, Balancing, Endpoint, Event, Frontend,
    FrontendFlags, Port, Tick,
    policy::{balance::flow_hash, service::affinity_holds},
};

use crate::{
    kernel::{self, InsertError, Map, Shared},
    load::choice,
    lookup::Maps,
    maps, observe,
};

/// Picks a backend from `set`, one of `frontend`'s two, for a new flow from `client`. A socket has no `port` yet.
#[inline(never)]
pub fn choose(
    frontend: &Frontend,
    set: &BackendSet,
    client: &Addr,
    port: Port,
    backend: &mut Endpoint,
) -> Result<(), Event> {
    if frontend.flags.contains(FrontendFlags::EXEMPT) {
        observe::count(Event::ExemptFallback);
    }
    let is_hashed = frontend.balancing.contains(Balancing::MAGLEV)
        && (port != Port(0) || frontend.affinity.0 != 0);
    let mut random = if kernel::unlikely(is_hashed) {
        flow_hash(frontend, client, port)
    } else {
        kernel::random()
    };
    if frontend.affinity.0 == 0 {
        return pick(frontend, set, random, backend);
    }
    let (key, now) = (AffinityKey { port: frontend.port, client: *client }, kernel::now());
    let mut is_replacement = false;
    if let Some(record) = maps::affinity.at(&key) {
        is_replacement = true;
        if !is_hashed {
            random = record.read(|record| record.seed(client));
        }
        if follow(frontend, set, record, now, backend) {
            return Ok(());
        }
    }
    pick(frontend, set, random, backend)?;
    // Without a record the client still connects, so other errors are ignored.
    let record = Affinity { backend: *backend, used: now, padding: 0 };
    if is_replacement {
        let _ = maps::affinity.put(&key, &record);
    } else if maps::affinity.add(&key, &record) == Err(InsertError::Exists)
        && let Some(winner) = maps::affinity.at(&key)
    {
        // Another CPU has just picked for this client.
        follow(frontend, set, winner, now, backend);
    }
    Ok(())
}

#[inline(never)]
fn pick(
    frontend: &Frontend,
    set: &BackendSet,
    random: u32,
    backend: &mut Endpoint,
) -> Result<(), Event> {
    let slot = if kernel::unlikely(frontend.balancing.intersects(Balancing::CHOICE)) {
        choice::slot(frontend, set, random)
    } else {
        kernel::below(set.len, random)
    };
    let key = BackendKey { set: set.id, slot };
    maps::backends.copy(&key, backend).then_some(()).ok_or(Event::BackendMissing)
}

/// Takes the record's backend and renews the record, if it still holds.
#[inline(never)]
fn follow(
    frontend: &Frontend,
    set: &BackendSet,
    record: Shared<Affinity>,
    now: Tick,
    backend: &mut Endpoint,
) -> bool {
    let copy = record.get();
    let holds = affinity_holds(Maps, frontend, set, &copy, now)
        && !choice::is_ejected(frontend, set, &copy.backend);
    if holds {
        *backend = copy.backend;
        record.field(|record| &record.used).set(now);
    }
    holds
}
