//! Holds the maps to the records of their layouts, in `agent/layouts/`.

use std::fmt::{Debug, Write};

use bytemuck::Pod;
use sluice_ebpf::*;

/// Changes with a type's size, with the name, place and width of each field, and with the meaning of each flag.
fn fingerprint<T: Pod + Debug>() -> String {
    let filled = |byte: &dyn Fn(usize) -> u8| {
        let value: T =
            bytemuck::pod_read_unaligned(&(0..size_of::<T>()).map(byte).collect::<Vec<_>>());
        format!("{value:?}")
    };
    let mut text = filled(&|at| (at % 127) as u8 + 1);
    text.extend((0..8).chain([8, 16, 32, 64]).map(|byte| filled(&|_| byte)));
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    format!(
        "{}:{:08x}",
        size_of::<T>(),
        u32::from_be_bytes(*digest.as_ref().first_chunk().unwrap())
    )
}

fn recorded(version: u32) -> String {
    std::fs::read_to_string(format!("{}/layouts/{version}.txt", env!("CARGO_MANIFEST_DIR")))
        .unwrap_or_default()
}

/// A line for each map: its name, its key, its value.
fn described() -> String {
    let mut record = String::new();
    macro_rules! describe {
        ($($name:ident: $kind:ident<$key:ty, $value:ty>;)*) => {
            $(writeln!(record, "{} {} {}", specs::$name.name, fingerprint::<$key>(), fingerprint::<$value>()).unwrap();)*
        };
    }
    for_all_maps!(describe);
    record
}

fn counters(record: &str) -> Vec<&str> {
    record.lines().filter_map(|line| line.strip_prefix("counter ")).collect()
}

#[test]
fn the_maps_are_as_this_layout_records() {
    let (recorded, described) = (recorded(LAYOUT_VERSION), described());
    assert!(
        recorded.lines().filter(|line| !line.starts_with("counter ")).eq(described.lines()),
        "the maps differ from agent/layouts/{LAYOUT_VERSION}.txt. If that layout is released, raise LAYOUT_VERSION and the \
         version of each map that changed. Then record these lines:\n{described}"
    );
}

#[test]
fn a_map_that_an_upgrade_keeps_has_the_sizes_that_it_had() {
    let sizes = |record: &str, map: &MapSpec| {
        let line =
            record.lines().find_map(|line| line.strip_prefix(map.name)?.strip_prefix(' '))?;
        Some(Vec::from_iter(line.split(' ').map(|part| part.split(':').next().unwrap().to_owned())))
    };
    let described = described();
    for map in MAPS {
        for version in map.version..LAYOUT_VERSION {
            assert_eq!(
                sizes(&recorded(version), map),
                sizes(&described, map),
                "{} in layout {version}",
                map.name
            );
        }
    }
}

#[test]
fn counters_are_only_appended() {
    let now = Vec::from_iter(Event::ALL.iter().map(|event| event.name()));
    for version in 1..=LAYOUT_VERSION {
        let record = recorded(version);
        assert!(
            !counters(&record).is_empty() && now.starts_with(&counters(&record)),
            "layout {version}"
        );
    }
}

/// An upgrade would start such a map empty, and lose what only the programs know.
#[test]
fn no_map_of_the_programs_has_changed_without_a_conversion() {
    for map in MAPS.iter().filter(|map| map.owner == Owner::Programs) {
        let earlier = recorded(map.version - 1);
        assert!(
            !earlier.lines().any(|line| line.split(' ').next() == Some(map.name)),
            "{}",
            map.name
        );
    }
    assert_eq!(MAPS.iter().map(|map| map.version).max(), Some(LAYOUT_VERSION));
}
