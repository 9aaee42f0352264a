//! Finding a Service's rows among those that an earlier run wrote.

use foldhash::{HashMap, HashSet};
use sluice_ebpf::{AddressRoles, BackendKey, MaglevKey, Membership, PortName};

use super::ServiceTables;
use crate::{model::Name, plan::ServiceRows};

/// The rows that each of `services` is served from. Leftovers that no frontend leads to are not among them.
pub fn rows_of<'a>(
    tables: &ServiceTables,
    services: &[&'a Name],
) -> HashMap<&'a Name, ServiceRows> {
    let mut found = HashMap::<_, ServiceRows>::default();
    if services.is_empty() {
        return found;
    }
    let by_text = HashMap::from_iter(services.iter().map(|&name| (name.to_string(), name)));
    let owner = |port: &PortName| by_text.get(port.as_str().split(':').next()?).copied();

    let mut ports = HashMap::default();
    for (port, text) in tables.names.held() {
        if let Some(name) = owner(&text) {
            ports.insert(port, name);
            found.entry(name).or_default().names.push((port, text));
        }
    }
    let (mut sets, mut in_a_slot) = (HashSet::default(), HashSet::default());
    let mut source_sets = HashMap::<_, HashSet<_>>::default();
    for (key, frontend) in tables.frontends.held() {
        let Some(&name) = ports.get(&frontend.port) else { continue };
        let rows = found.entry(name).or_default();
        rows.frontends.push((key, frontend));
        let roles = tables.addresses.get(&key.addr).unwrap_or_default();
        if roles.contains(AddressRoles::FRONTEND) {
            rows.addresses
                .push((key.addr, roles & (AddressRoles::FRONTEND | AddressRoles::CLUSTER_IP)));
        }
        source_sets.entry(frontend.sources).or_default().insert(name);
        // An interrupted write can leave one set's frontends with different lengths.
        for set in [frontend.internal, frontend.external]
            .into_iter()
            .filter(|set| sets.insert((set.id, set.len)))
        {
            let pages = (0..).map(|page| MaglevKey { set: set.id, page });
            rows.maglev.extend(pages.map_while(|key| Some((key, tables.maglev.get(&key)?))));
            for slot in (0..set.len.into()).map(|slot| BackendKey { set: set.id, slot }) {
                if let Some(backend) = tables.backends.get(&slot) {
                    rows.backends.push((slot, backend));
                    in_a_slot.insert((frontend.port, backend));
                }
            }
        }
    }
    for (key, membership) in tables.members.held() {
        let only_drains = !membership.intersects(Membership::CLUSTER | Membership::LOCAL);
        if let Some(&name) = ports.get(&key.port)
            && (only_drains || in_a_slot.contains(&(key.port, key.backend)))
        {
            let rows = found.entry(name).or_default();
            rows.members.push((key, membership));
            let addr = key.backend.addr;
            rows.backend_nodes.extend(tables.backend_nodes.get(&addr).map(|node| (addr, node)));
            rows.targets.extend(tables.targets.get(&key.backend).map(|flags| (key.backend, flags)));
        }
    }
    for (key, value) in tables.sources.held() {
        for &name in source_sets.get(&key.set).into_iter().flatten() {
            found.entry(name).or_default().sources.push((key, value));
        }
    }
    for (port, report) in tables.health_checks.held() {
        if let Some(name) = owner(&report.service) {
            found.entry(name).or_default().health_checks.push((port, report));
        }
    }
    found
}
