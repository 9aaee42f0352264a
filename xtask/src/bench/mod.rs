//! `cargo xtask bench`: sluice and kube-proxy in turn, on one cluster. `docs/performance.md` has the method.

mod cases;
mod contender;
mod control;
mod effort;
mod flows;
mod objects;
mod paths;
mod plot;
mod results;
mod scale;
mod targets;
mod upkeep;
mod web;
mod workload;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use sluice_tests::{Cluster, Network, Proxy, Setup, Value, json, sandbox};

use self::contender::{IPTABLES, NFTABLES, SLUICE, chosen_binary};
use self::control::Control;
use self::effort::Effort;
use self::paths::Paths;
use self::results::Results;
use self::targets::Verdict;
use crate::shell::{Run, cargo, step};
use crate::{build, setup};

#[derive(clap::Args)]
pub struct Options {
    /// Fewer Services and samples, to finish within five minutes
    #[arg(long)]
    quick: bool,
    /// Run only these parts [default: all but scale and huge]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Time only sluice, on the paths whose names contain this; for profiling
    #[arg(long, value_name = "TEXT", conflicts_with = "only")]
    path: Option<String>,
    /// Where to write results.json and the plots
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Traffic between routed pods, on nodes that track connections
    Paths,
    /// The same for IPv6, for nodes with no rules, and for bridged and VXLAN pod networks
    Networks,
    /// A balancer IP with a remote backend, under each value of --forwarding
    Forwarding,
    /// Start, endpoint changes, memory and idle CPU
    Control,
    /// Nanoseconds per program
    Programs,
    /// A Service of 5,000 endpoints, 100,000 routes, 250 pods that start at once, and repairs
    Upkeep,
    /// As control, and then sluice with ten times as many Services
    Huge,
    /// 5,000 Nodes and 500,000 endpoints
    Scale,
}

pub fn run(options: &Options) -> Result<()> {
    let wants = |part| match (&options.path, &options.only[..]) {
        (Some(_), _) => part == Part::Paths,
        (None, []) => !matches!(part, Part::Scale | Part::Huge),
        (None, only) if part == Part::Control && only.contains(&Part::Huge) => true,
        (None, only) => only.contains(&part),
    };
    let out = std::path::absolute(&options.out)?;
    let programs = out.join("programs.json");
    sandbox::enter(|| {
        setup::run()?;
        if chosen_binary().is_none() {
            build::release()?;
        }
        if wants(Part::Paths) {
            web::install()?;
        }
        fs::create_dir_all(&out)?;
        if wants(Part::Programs) {
            step("Timing the programs");
            let arguments = ["bench", "--workspace", "--profile=test", "--bench=programs"];
            crate::test::with_root_runner(cargo().args(arguments))?
                .arg("--")
                .arg(&programs)
                .run()?;
        }
        Ok(())
    })?;
    let effort = if options.quick {
        Effort {
            services: [100, 1000],
            changes: 3,
            time: Duration::from_millis(400),
            web_rounds: 1,
            live_flows: 100_000,
        }
    } else {
        Effort {
            services: if options.path.is_some() { [100, 100] } else { [1000, 10_000] },
            changes: 7,
            time: Duration::from_millis(if options.path.is_some() { 3000 } else { 1500 }),
            web_rounds: 5,
            live_flows: 1_000_000,
        }
    };

    let mut results = Results::default();
    if wants(Part::Programs) {
        results.import(&programs)?;
    }
    let [small, large] = effort.services;
    if [Part::Paths, Part::Networks, Part::Forwarding, Part::Control].into_iter().any(wants) {
        let cluster = start_cluster(Network::Routed);
        objects::services(&cluster, 0..small);
        if [Part::Paths, Part::Networks, Part::Forwarding].into_iter().any(wants) {
            let paths = Paths::new(&cluster, &effort);
            if wants(Part::Forwarding) {
                paths.measure_forwarding(&mut results);
            }
            if wants(Part::Networks) {
                [cases::IPV6, cases::UNTRACKED]
                    .into_iter()
                    .for_each(|setting| paths.measure(setting, &mut results));
            }
            match &options.path {
                Some(text) => paths.profile(text, &mut results),
                None if wants(Part::Paths) => paths.measure_main(&mut results),
                None => {}
            }
        }
        if wants(Part::Control) {
            let mut control = Control::new(&cluster, effort.changes);
            control.measure(small, &[SLUICE, NFTABLES, IPTABLES], &mut results);
            objects::services(&cluster, small..large);
            control.measure(large, &[SLUICE, NFTABLES], &mut results);
            if wants(Part::Huge) {
                objects::services(&cluster, large..10 * large);
                control.measure(10 * large, &[SLUICE], &mut results);
            }
        }
        cluster.control_plane().retire();
    }
    for setting in [cases::BRIDGE, cases::VXLAN].into_iter().filter(|_| wants(Part::Networks)) {
        let cluster = start_cluster(setting.network);
        objects::services(&cluster, 0..small);
        Paths::new(&cluster, &effort).measure(setting, &mut results);
        cluster.control_plane().retire();
    }
    if wants(Part::Upkeep) {
        let cluster = start_cluster(Network::Routed);
        upkeep::measure(&cluster, &mut results);
        cluster.control_plane().retire();
    }
    if wants(Part::Scale) {
        scale::measure(
            &start_cluster(Network::Routed),
            if options.quick { 10 } else { 1 },
            &mut results,
        );
    }

    let verdicts = targets::judge(&results, effort.services);
    println!("\n{}\n{}", results.table(), targets::table(&verdicts));
    write(&out, &results, &verdicts)?;
    step(format_args!("Wrote results.json and the plots into {}", out.display()));
    Ok(())
}

fn write(dir: &Path, results: &Results, verdicts: &[Verdict]) -> Result<()> {
    let targets = verdicts.iter().map(
        |v| json!({"target": v.name, "value": v.value, "at_most": v.at_most, "met": v.is_met()}),
    );
    let all = json!({"figures": results.json(), "targets": Value::from_iter(targets)});
    fs::write(dir.join("results.json"), format!("{all:#}\n"))?;
    for (name, title) in plot::PLOTS {
        if let Some(section) = results.section(title) {
            fs::write(dir.join(name), plot::bars(section))?;
        }
    }
    Ok(())
}

fn start_cluster(network: Network) -> Cluster {
    step("Starting etcd, kube-apiserver and two nodes");
    Cluster::start(&Setup::new(network, Proxy::Sluice).agents_stopped())
}
