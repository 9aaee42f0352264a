//! What scenarios of several topics use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use sluice_tests::{
    Cidrs, Cluster, Connection, Host, Node, Options, Pod, Target, Value, eventually, json,
};

/// A client and a backend on the first node, and a backend on the second.
pub fn client_near_far(c: &Cluster) -> [Pod; 3] {
    let [node1, node2] = c.nodes();
    [c.pod("client", node1), c.pod("near", node1), c.pod("far", node2)]
}

/// A patch that sets a label, or with null removes it.
pub fn label(key: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"labels": {key: value.into()}}})
}

/// Waits for a Warning event about an object, and for the first agent's counter and log line.
#[track_caller]
pub fn expect_problem(c: &Cluster, object: &str, reason: &str) {
    let agent = &c.nodes[0].agent;
    eventually(format_args!("{object} is reported as {reason}"), || {
        let warnings = c.warnings(object);
        anyhow::ensure!(warnings.iter().any(|w| w["reason"] == reason), "events: {warnings:?}");
        let count = agent.metric(&format!("sluice_problems_total{{reason=\"{reason}\""))?;
        anyhow::ensure!(count > 0.0, "it is not counted");
        let logged = agent.log().lines().any(|line| line.contains(object) && line.contains(reason));
        anyhow::ensure!(logged, "it is not logged");
        Ok(())
    });
}

/// Counts the packets that pass a netfilter hook of a host and match any of some rules.
pub struct Counter {
    host: Host,
    table: String,
}

impl Counter {
    pub fn new(host: &Host, hook: &str, matches: &[String]) -> Self {
        let table = format!("inet count{}", fastrand::u32(..));
        let rules: String = matches.iter().map(|m| format!("{m} counter name seen\n")).collect();
        host.nft(format!(
            "table {table} {{
                counter seen {{}}
                chain count {{
                    type filter hook {hook} priority raw
                    {rules}
                }}
            }}"
        ));
        Self { host: host.clone(), table }
    }

    /// Counts by address: `field` is `saddr` or `daddr`.
    pub fn of_range(host: &Host, hook: &str, field: &str, Cidrs { v4, v6 }: Cidrs) -> Self {
        Self::new(host, hook, &[format!("ip {field} {v4}"), format!("ip6 {field} {v6}")])
    }

    pub fn packets(&self) -> u64 {
        let listing = self.host.nft(format!("list counter {} seen", self.table));
        let count = listing.split_whitespace().skip_while(|&word| word != "packets").nth(1);
        count.and_then(|count| count.parse().ok()).expect("a counter has a packet count")
    }
}

/// Opens one short flow after another in the background, none of which may fail.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Result<usize, String>>>,
}

impl Traffic {
    const MOST_FLOWS: usize = 10_000;

    pub fn start(flows: impl IntoIterator<Item = (Host, Target)>) -> Self {
        let (stop, mut threads) = (Arc::new(AtomicBool::new(false)), Vec::new());
        for (client, target) in flows {
            for dial in target {
                let (stop, name) = (stop.clone(), client.name.clone());
                threads.push(client.thread(move || {
                    let mut made = 0;
                    while made < Self::MOST_FLOWS && !stop.load(Ordering::Relaxed) {
                        Connection::open(dial, Options::default())
                            .and_then(|mut connection| connection.ask())
                            .map_err(|error| {
                                format!("flow {made} from {name} to {dial}: {error}")
                            })?;
                        made += 1;
                        sleep(Duration::from_millis(1));
                    }
                    Ok(made)
                }));
            }
        }
        Self { stop, threads }
    }

    /// Stops, and checks that flows were made and that each was answered.
    #[track_caller]
    pub fn finish(mut self) {
        self.stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            match thread.join().expect("a traffic thread") {
                Ok(made) => assert!(made > 0, "no flow was made"),
                Err(failure) => panic!("{failure}"),
            }
        }
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// Leaves the programs attached but idle, as when an agent is killed during its first start.
pub fn switch_off(node: &Node) {
    change_options(node, |options| options - sluice_ebpf::Options::ACTIVE);
}

pub fn change_options(
    node: &Node,
    change: impl FnOnce(sluice_ebpf::Options) -> sluice_ebpf::Options,
) {
    let pins = sluice::dataplane::PinDir::new(node.agent.pin_dir());
    let map = sluice::dataplane::Maps::open(&pins).unwrap().config;
    let mut config = map.single().unwrap();
    config.options = change(config.options);
    map.put(&0, &config).unwrap();
}
