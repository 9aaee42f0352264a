//! `sluice doctor`: what is wrong with this node, and how to fix it.

mod addresses;
mod egress;
pub mod finding;
mod firewall;
mod ipsec;
mod links;
mod node;
mod routes;
mod services;
mod takeover;
mod traffic;
mod unrouted;

use std::{
    collections::HashSet,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;

use self::finding::{Finding, Severity, Tally};
use super::{
    common::Common,
    objects::ClusterArgs,
    output::{unless_unread, write_json},
    view::View,
};

/// The agent acts on a change in milliseconds, so what is still wrong after this long is no change in flight.
const SETTLE: Duration = Duration::from_secs(2);
/// In the text, of one check's findings.
const MOST_SHOWN: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Exit with 1 for warnings too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    report(&args.common, &args.cluster, args.strict)
}

pub fn report(common: &Common, cluster: &ClusterArgs, is_strict: bool) -> Result<ExitCode> {
    let mut findings = examine(common, cluster)?;
    if findings.iter().any(|finding| finding.awaited.is_some()) {
        std::thread::sleep(SETTLE);
        let earlier = std::mem::replace(&mut findings, examine(common, cluster)?);
        let lasting = HashSet::<_>::from_iter(earlier.iter().filter_map(|it| it.awaited));
        findings.retain(|finding| finding.awaited.is_none_or(|it| lasting.contains(&it)));
    }
    let out = &mut io::stdout();
    let written = match common.json {
        true => findings.iter().try_for_each(|finding| write_json(out, finding)),
        false => write(out, &findings),
    };
    unless_unread(written.map_err(Into::into))?;
    Ok(Tally::of(findings.iter()).exit_code(is_strict))
}

/// Sorted, so faults come first.
fn examine(common: &Common, cluster: &ClusterArgs) -> Result<Vec<Finding>> {
    let mut view = View::take(common, cluster)?;
    let mut findings = [node::check_settings(&view)?, services::check_objects(&view)?].concat();
    if view.is_standing_by()? {
        findings.extend(takeover::check(&mut view)?);
    } else {
        findings.extend(node::check_dataplane(&view)?);
        findings.extend(takeover::kube_proxy_is_back());
        findings.extend(addresses::check(&view)?);
        findings.extend(services::check_local_policies(&view)?);
        findings.extend(routes::check(&view)?);
        findings.extend(unrouted::check(&view)?);
        findings.extend(traffic::check(&view)?);
        findings.extend(firewall::check(&view)?);
        findings.extend(ipsec::check(&view));
    }
    if let Err(error) = &view.objects
        && !cluster.offline
    {
        findings.push(Finding::new(
            Severity::Warning,
            "ClusterNotRead",
            format!("the node was not compared with the cluster's objects: {error:#}"),
            "if the agent cannot read them either, its Services are going stale; otherwise pass --kubeconfig",
        ));
    }
    findings.sort();
    findings.dedup();
    Ok(findings)
}

fn write(out: &mut impl Write, findings: &[Finding]) -> io::Result<()> {
    for alike in findings.chunk_by(|a, b| a.check == b.check) {
        alike.iter().take(MOST_SHOWN).try_for_each(|finding| finding.write(out, &[]))?;
        if let [first, ..] = alike
            && let more @ 1.. = alike.len().saturating_sub(MOST_SHOWN)
        {
            writeln!(out, "{more} more of {}; --json lists them all\n", first.check)?;
        }
    }
    writeln!(out, "{}", Tally::of(findings.iter()))
}
