//! What sluice is to reach, mostly as ratios within one run.

use sluice_tests::Network;

use super::cases::{self, Case, Path};
use super::contender::{DIRECT, NFTABLES, SLUICE};
use super::control::{CHANGE, LISTING, MEMORY, START};
use super::results::{Results, markdown, rounded};
use super::workload::Workload;
use super::{flows, paths, scale, upkeep};

pub struct Verdict {
    pub name: String,
    pub value: f64,
    pub at_most: f64,
}

impl Verdict {
    pub fn is_met(&self) -> bool {
        self.value <= self.at_most
    }
}

/// Leaves out the targets whose figures this run lacks.
pub fn judge(results: &Results, sizes: [u32; 2]) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    let mut target = |name: String, value: Option<f64>, at_most| {
        verdicts.extend(value.map(|value| Verdict { name, value, at_most }))
    };
    let ratio = |title, (row, column): (&str, &str), (base_row, base_column): (&str, &str)| {
        Some(results.get(title, row, column)? / results.get(title, base_row, base_column)?)
    };
    let [small, large] = &sizes.map(|size| format!("{size} Services"));
    let (ours, theirs) = (SLUICE.name, NFTABLES.name);

    target(
        format!("start, {large}, over nftables"),
        ratio(START, (large, ours), (large, theirs)),
        1.0 / 25.0,
    );
    target(
        format!("start, {large}, over listing"),
        ratio(START, (large, ours), (large, LISTING)),
        1.5,
    );
    target(
        format!("change, {small}, over nftables"),
        ratio(CHANGE, (small, ours), (small, theirs)),
        1.0 / 50.0,
    );
    for row in [large.clone(), format!("{large}, back to back")] {
        target(
            format!("change, {row}, over {small}"),
            ratio(CHANGE, (&row, ours), (small, ours)),
            1.5,
        );
    }
    for (row, at_most) in
        [(large.clone(), 1.0 / 10.0), (format!("{large}, with BPF maps"), 1.0 / 3.0)]
    {
        target(
            format!("memory, {row}, over nftables"),
            ratio(MEMORY, (&row, ours), (large, theirs)),
            at_most,
        );
    }

    let huge = &format!("{} Services", 10 * sizes[1]);
    for (title, name, base, at_most) in [
        (CHANGE, "change", small, 1.5),
        (START, "start", large, 11.0),
        (MEMORY, "memory", large, 11.0),
    ] {
        target(
            format!("{name}, {huge}, over {base}"),
            ratio(title, (huge, ours), (base, ours)),
            at_most,
        );
    }
    let figure = |row: &str, column| results.get(upkeep::SECTION, row, column);
    let cpu_rows = upkeep::FLAPS.map(|(what, _)| (upkeep::cpu_row(what), 5.0));
    let repairs = upkeep::REPAIRS.map(|(row, _)| (row.into(), 1000.0));
    let lost = (upkeep::LOST.into(), figure(upkeep::LOST, theirs).unwrap_or(0.0));
    for (row, at_most) in [(upkeep::WRITES.into(), 99.0), (upkeep::WAIT.into(), 10.0), lost]
        .into_iter()
        .chain(cpu_rows)
        .chain(repairs)
    {
        target(row.clone(), figure(&row, ours), at_most);
    }

    for setting in [cases::ROUTED, cases::IPV6, cases::BRIDGE, cases::VXLAN] {
        let place = format!("{}, {}", setting.network.name(), setting.family.name());
        for case in Case::all() {
            let row = case.name();
            let over_nftables = ratio(setting.title, (&row, ours), (&row, theirs));
            let (base, value, at_most) = match case.path {
                _ if case.workload == Workload::Connection => (theirs, over_nftables, 1.0),
                _ if setting.network != Network::Routed => (theirs, over_nftables, 0.85),
                Path::PodToPod | Path::ClusterIp => {
                    ("plain routing", results.get(setting.title, &row, ours), 0.95)
                }
                Path::NodePort | Path::Masqueraded | Path::BalancerIp => {
                    ("plain routing", results.get(setting.title, &row, ours), 1.0)
                }
            };
            target(format!("{place}: {row}, over {base}"), value, at_most);
        }
    }
    for case in Case::through_a_balancer().filter(|case| case.workload != Workload::Bulk) {
        let row = &case.name();
        target(
            format!("direct: {row}, over {theirs}"),
            ratio(cases::FORWARDING.title, (row, DIRECT.name), (row, theirs)),
            if case.workload == Workload::Connection { 1.0 } else { 0.85 },
        );
    }
    let added = Case::all().map(|case| {
        let figure = |column| results.get(cases::ROUTED.title, &case.name(), column);
        Some(figure(paths::BESIDE_FLOWS)? - figure(ours)?)
    });
    let most_added = added.flatten().max_by(f64::total_cmp);
    target("the most that live flows add to a path".into(), most_added, 0.03);
    target(
        format!("{}, MiB", flows::CACHE_ROW),
        results.get(flows::MEMORY, flows::CACHE_ROW, ours),
        32.0,
    );

    let million = flows::live(1_000_000);
    target(
        format!("{}, {million}", flows::MEMORY),
        results.get(flows::MEMORY, &million, ours),
        320.0,
    );

    let [fifth, full] = scale::COLUMNS;
    for row in [scale::START, scale::MEMORY] {
        target(
            format!("scale: {row}, over a fifth's"),
            ratio(scale::SECTION, (row, full), (row, fifth)),
            5.0,
        );
    }
    target(
        format!("scale: {}", scale::WRITES),
        results.get(scale::SECTION, scale::WRITES, full),
        0.0,
    );
    verdicts
}

pub fn table(verdicts: &[Verdict]) -> String {
    let row = |verdict: &Verdict| {
        let outcome = if verdict.is_met() { "met" } else { "missed" };
        vec![verdict.name.clone(), rounded(verdict.value), rounded(verdict.at_most), outcome.into()]
    };
    markdown(
        ["target", "measured", "at most", ""].map(String::from).into(),
        verdicts.iter().map(row).collect(),
    )
}
