//! What a client must see at a Service. Each expectation polls, since the controllers take their time.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use sluice_tests::{Kubeadm, Target, eventually_within};

use super::workload::Client;

pub const PATIENCE: Duration = Duration::from_secs(45);
/// The chance that this many flows miss one of three backends is one in ten million.
const FLOWS: usize = 42;

pub struct Expect<'a> {
    pub k: &'a Kubeadm,
    pub client: Client<'a>,
    pub target: Target,
}

impl Expect<'_> {
    /// Gives `check` the client's lines for each dial. The client stops at its first failure.
    #[track_caller]
    fn each(&self, check: impl Fn(SocketAddr, &[&str]) -> Result<()>) -> &Self {
        for dial in self.target.clone() {
            let protocol = dial.protocol.name().to_lowercase();
            let ask = format!("{protocol} {} {FLOWS} 0 1000", dial.address);
            eventually_within(PATIENCE, format_args!("{} to {dial}", self.client.name()), || {
                check(dial.address, &Vec::from_iter(self.client.run(self.k, &ask)?.lines()))
            });
        }
        self
    }

    /// Every flow is answered, by all of these and no other.
    #[track_caller]
    pub fn reaches(&self, backends: &[&str]) -> &Self {
        self.each(|_, lines| {
            let seen = column(lines, 0)?;
            ensure!(seen == BTreeSet::from_iter(backends.iter().copied()), "it reached {seen:?}");
            Ok(())
        })
    }

    #[track_caller]
    pub fn sticks(&self) -> &Self {
        self.each(|_, lines| {
            let seen = column(lines, 0)?;
            ensure!(seen.len() == 1, "it reached {seen:?}");
            Ok(())
        })
    }

    #[track_caller]
    pub fn on_ports(&self, ports: &[&str]) -> &Self {
        self.each(|_, lines| {
            let seen = column(lines, 2)?;
            ensure!(seen == BTreeSet::from_iter(ports.iter().copied()), "it reached {seen:?}");
            Ok(())
        })
    }

    #[track_caller]
    pub fn seen_from(&self, addresses: [IpAddr; 2]) -> &Self {
        self.each(|dialled, lines| {
            for source in column(lines, 1)? {
                let own = addresses[usize::from(dialled.is_ipv6())];
                ensure!(source.parse::<SocketAddr>()?.ip() == own, "it was seen as {source}");
            }
            Ok(())
        })
    }

    #[track_caller]
    pub fn is_refused(&self) {
        self.fails_with("failed ConnectionRefused");
    }

    #[track_caller]
    pub fn is_dropped(&self) {
        self.fails_with("failed TimedOut");
    }

    /// Refused, dropped or unroutable.
    #[track_caller]
    pub fn fails(&self) {
        self.fails_with("failed");
    }

    #[track_caller]
    fn fails_with(&self, start: &str) {
        self.each(|_, lines| {
            ensure!(matches!(lines, [only] if only.starts_with(start)), "{:?}", lines.first());
            Ok(())
        });
    }
}

/// The backends, sources or ports of flows that were all answered.
fn column<'a>(lines: &[&'a str], index: usize) -> Result<BTreeSet<&'a str>> {
    let last = lines.last().copied().unwrap_or_default();
    ensure!(lines.len() == FLOWS && !last.starts_with("failed"), "flow {}: {last}", lines.len());
    Ok(lines.iter().filter_map(|line| line.split(' ').nth(index)).collect())
}
