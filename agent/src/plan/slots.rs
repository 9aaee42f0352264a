//! Which slot of its set each backend has.

use foldhash::{HashMap, HashSet};
use sluice_ebpf::{BackendKey, Endpoint};

use super::ServiceRows;

/// Reorders each set so that as few slots as possible differ from what is `held`. Maglev's tables follow their backends.
pub fn keep_slots(rows: &mut ServiceRows, held: impl FnMut(&BackendKey) -> Option<Endpoint>) {
    if rows.maglev.is_empty() {
        return reorder(&mut rows.backends, held);
    }
    let planned = rows.backends.clone();
    reorder(&mut rows.backends, held);
    let slots = HashMap::from_iter(
        rows.backends.iter().map(|(key, backend)| ((key.set, backend), key.slot as u16)),
    );
    let mut moves = HashMap::<_, Vec<_>>::default();
    for (key, backend) in &planned {
        moves.entry(key.set).or_default().push(slots[&(key.set, backend)]);
    }
    for (key, page) in &mut rows.maglev {
        let moves = &moves[&key.set];
        page.0.iter_mut().for_each(|slot| *slot = moves[usize::from(*slot)]);
    }
}

/// A backend keeps its slot, unless the set has become too short for it.
fn reorder(
    rows: &mut [(BackendKey, Endpoint)],
    mut held: impl FnMut(&BackendKey) -> Option<Endpoint>,
) {
    for set in rows.chunk_by_mut(|a, b| a.0.set == b.0.set) {
        let mut slots = Vec::from_iter(set.iter().map(|(key, _)| held(key)));
        if slots.iter().all(Option::is_none) {
            continue;
        }
        let mut unplaced = HashSet::from_iter(set.iter().map(|(_, backend)| backend));
        slots.iter_mut().for_each(|slot| *slot = slot.filter(|backend| unplaced.remove(backend)));
        let others =
            set.iter().map(|&(_, backend)| backend).filter(|backend| unplaced.contains(backend));
        let mut others = Vec::from_iter(others.take(unplaced.len())).into_iter();
        for ((_, backend), slot) in set.iter_mut().zip(slots) {
            *backend = slot.or_else(|| others.next()).unwrap_or(*backend);
        }
    }
}

#[cfg(test)]
mod tests {
    use sluice_ebpf::{Proto, SetId};

    use super::*;

    fn arranged(held: &[u16], wanted: &[u16]) -> Vec<u16> {
        let backend =
            |&port: &u16| Endpoint::from_socket_addr(([10, 0, 0, 1], port).into(), Proto::TCP);
        let keys = (0..).map(|slot| BackendKey { set: SetId(1), slot });
        let mut rows = Vec::from_iter(keys.zip(wanted.iter().map(backend)));
        reorder(&mut rows, |key| held.get(key.slot as usize).map(backend));
        rows.iter().map(|(_, backend)| backend.port.number()).collect()
    }

    #[test]
    fn one_change_costs_one_slot() {
        assert_eq!(arranged(&[4, 2, 3], &[1, 2, 3, 4]), [4, 2, 3, 1]);
        assert_eq!(arranged(&[1, 2, 3, 4], &[2, 3, 4]), [4, 2, 3]);
        assert_eq!(arranged(&[1, 2, 3], &[1, 3, 9]), [1, 9, 3]);
    }

    #[test]
    fn a_backend_that_an_interrupted_write_left_in_two_slots_gets_one() {
        assert_eq!(arranged(&[3, 2, 3], &[1, 2, 3]), [3, 2, 1]);
    }
}
