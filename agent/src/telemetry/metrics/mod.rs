//! Prometheus metrics. The `kubeproxy_` and `rest_client_` series keep existing dashboards working.

mod format;
mod process;
mod staleness;

use std::{
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use prometheus_client::{
    collector::Collector,
    metrics::{
        counter::Counter,
        family::Family as Labelled,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets, linear_buckets},
    },
    registry::{Metric, Registry},
};
pub use staleness::Staleness;

pub use self::format::Format;

use crate::{
    model::{Family, Kind},
    sync::lock,
};

type By<const N: usize, M> = Labelled<[(&'static str, String); N], M>;
type Histograms<const N: usize> = By<N, Histogram>;
type Timestamps = By<1, Gauge<f64, AtomicU64>>;

#[derive(Clone)]
pub struct Metrics(Arc<Series>);

struct Series {
    registry: Mutex<Registry>,
    started: SystemTime,
    staleness: Arc<Staleness>,
    sync_duration: Histograms<1>,
    programming_duration: Histograms<1>,
    last_synced: Timestamps,
    last_queued: Timestamps,
    no_local_endpoints: By<2, Gauge>,
    service_changes: Changes,
    endpoint_changes: Changes,
    healthz: By<1, Counter>,
    livez: By<1, Counter>,
    requests: By<3, Counter>,
    request_duration: Histograms<2>,
    problems: By<1, Counter>,
    sync_failures: Counter,
    pods_outside_pod_cidr: Gauge,
}

struct Changes {
    total: Counter,
    pending: Gauge,
}

impl Changes {
    fn new(registry: &mut Registry, of: &str) -> Self {
        let name = format!("kubeproxy_sync_proxy_rules_{of}_changes");
        Self {
            total: add(registry, &name, "Changes received"),
            pending: add(registry, &format!("{name}_pending"), "Changes not yet programmed"),
        }
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn add_histograms<const N: usize>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    new: fn() -> Histogram,
) -> Histograms<N> {
    let histograms = Histograms::new_with_constructor(new);
    registry.register(name, help, histograms.clone());
    histograms
}

/// kube-proxy's buckets, so that a cluster that runs both can sum them.
fn programming_histogram() -> Histogram {
    let steps = [(0.25, 0.25, 2), (1.0, 1.0, 59), (60.0, 5.0, 12), (120.0, 30.0, 7)];
    Histogram::new(steps.into_iter().flat_map(|(start, width, n)| linear_buckets(start, width, n)))
}

fn ip_family(family: Family) -> (&'static str, String) {
    ("ip_family", family.to_string())
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let r = &mut registry;
        let (started, staleness) = (SystemTime::now(), Arc::new(Staleness::new()));
        r.register_collector(Box::new(process::Process { start_seconds: unix_seconds(started) }));
        r.register_collector(Box::new(staleness.clone()));
        // A gauge, since parsers of the older text format refuse the type `info`.
        add::<By<1, Gauge>>(r, "sluice_build_info", "The running build")
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION").into())])
            .set(1);

        Self(Arc::new(Series {
            started,
            staleness,
            sync_duration: add_histograms(
                r,
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "Time to program a batch of changes",
                || Histogram::new(exponential_buckets(0.001, 2.0, 15)),
            ),
            programming_duration: add_histograms(
                r,
                "kubeproxy_network_programming_duration_seconds",
                "Time from a pod's or Service's change until it is programmed",
                programming_histogram,
            ),
            last_synced: add(
                r,
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When changes were last programmed",
            ),
            last_queued: add(
                r,
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change last arrived",
            ),
            no_local_endpoints: add(
                r,
                format::GAUGE_NAMED_TOTAL,
                "Service ports with a Local policy and no endpoint on this node",
            ),
            service_changes: Changes::new(r, "service"),
            endpoint_changes: Changes::new(r, "endpoint"),
            healthz: add(r, "kubeproxy_proxy_healthz", "Answers to /healthz"),
            livez: add(r, "kubeproxy_proxy_livez", "Answers to /livez"),
            requests: add(r, "rest_client_requests", "Requests to the API server"),
            request_duration: add_histograms(
                r,
                "rest_client_request_duration_seconds",
                "Time until the API server began to answer",
                || Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1., 2., 4., 8., 15., 30., 60.]),
            ),
            problems: add(r, "sluice_problems", "Problems with objects, files and this node"),
            sync_failures: add(r, "sluice_sync_failures", "Failed attempts to program the kernel"),
            pods_outside_pod_cidr: add(
                r,
                "sluice_pods_outside_pod_cidr",
                "Pods of this node whose address is in none of its podCIDRs",
            ),
            registry: Mutex::new(registry),
        }))
    }

    /// Adds series that are read at each scrape.
    pub fn register_collector(&self, collector: Box<dyn Collector>) {
        lock(&self.0.registry).register_collector(collector);
    }

    /// Every series, in the format of [`CONTENT_TYPE`].
    #[cfg(test)]
    pub fn encode(&self) -> String {
        self.encode_as(Format::OpenMetrics)
    }

    pub fn encode_as(&self, format: Format) -> String {
        let mut text = String::new();
        if format.encode(&mut text, &lock(&self.0.registry)).is_err() {
            tracing::error!("a metrics collector failed");
        }
        text
    }

    /// An object changed. Only Services and EndpointSlices are counted.
    pub fn change_queued(&self, kind: Kind) {
        let changes = match kind {
            Kind::Service => &self.0.service_changes,
            Kind::EndpointSlice => &self.0.endpoint_changes,
            _ => return,
        };
        changes.total.inc();
        if changes.pending.inc() == 0 {
            for family in Family::ALL {
                stamp(&self.0.last_queued, family);
            }
        }
    }

    /// Records that every queued change has been programmed.
    pub fn synced(&self, family: Family, took: Duration) {
        self.0.sync_duration.get_or_create(&[ip_family(family)]).observe(took.as_secs_f64());
        stamp(&self.0.last_synced, family);
        self.0.service_changes.pending.set(0);
        self.0.endpoint_changes.pending.set(0);
    }

    /// Records the latency from a slice's `triggered` time until now. Changes from before the agent
    /// started are ignored.
    pub fn network_programmed(&self, family: Family, triggered: SystemTime) {
        if triggered >= self.0.started {
            let took = triggered.elapsed().unwrap_or_default().as_secs_f64();
            self.0.programming_duration.get_or_create(&[ip_family(family)]).observe(took);
        }
    }

    pub fn set_no_local_endpoints(&self, family: Family, internal: usize, external: usize) {
        for (policy, count) in [("internal", internal), ("external", external)] {
            let labels = [ip_family(family), ("traffic_policy", policy.into())];
            self.0.no_local_endpoints.get_or_create(&labels).set(count as i64);
        }
    }

    pub fn set_pods_outside_pod_cidr(&self, count: usize) {
        self.0.pods_outside_pod_cidr.set(count as i64);
    }

    pub fn staleness(&self) -> &Staleness {
        &self.0.staleness
    }

    pub(crate) fn sync_failed(&self) {
        self.0.sync_failures.inc();
    }

    pub(crate) fn problem(&self, reason: &str) {
        self.0.problems.get_or_create(&[("reason", reason.into())]).inc();
    }

    pub(crate) fn healthz_answered(&self, code: u16) {
        self.0.healthz.get_or_create(&[("code", code.to_string())]).inc();
    }

    pub(crate) fn livez_answered(&self, code: u16) {
        self.0.livez.get_or_create(&[("code", code.to_string())]).inc();
    }

    /// `code` is `None` when no answer came.
    pub(crate) fn api_request(&self, host: &str, method: &str, code: Option<u16>, took: Duration) {
        let code = code.map_or("<error>".into(), |code| code.to_string());
        let labels = [("code", code), ("host", host.into()), ("method", method.into())];
        self.0.requests.get_or_create(&labels).inc();
        let labels = [("host", host.into()), ("verb", method.into())];
        self.0.request_duration.get_or_create(&labels).observe(took.as_secs_f64());
    }
}

fn stamp(timestamps: &Timestamps, family: Family) {
    timestamps.get_or_create(&[ip_family(family)]).set(unix_seconds(SystemTime::now()));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(metrics: &Metrics, series: &str) -> Option<f64> {
        let text = metrics.encode();
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    #[test]
    fn changes_are_pending_until_synced() {
        let metrics = Metrics::new();
        let rules = |name| value(&metrics, &format!("kubeproxy_sync_proxy_rules_{name}"));
        metrics.change_queued(Kind::Service);
        assert_eq!(rules("service_changes_pending"), Some(1.0));
        metrics.synced(Family::V6, Duration::from_millis(3));
        assert_eq!(rules("service_changes_pending"), Some(0.0));
        assert_eq!(rules("service_changes_total"), Some(1.0));
        assert_eq!(rules("endpoint_changes_total"), Some(0.0));
        assert_eq!(rules("duration_seconds_sum{ip_family=\"IPv6\"}"), Some(0.003));
    }

    #[test]
    fn changes_from_before_the_start_have_no_latency() {
        let metrics = Metrics::new();
        metrics.network_programmed(Family::V4, SystemTime::UNIX_EPOCH);
        metrics.network_programmed(Family::V4, SystemTime::now());
        let count = "kubeproxy_network_programming_duration_seconds_count{ip_family=\"IPv4\"}";
        assert_eq!(value(&metrics, count), Some(1.0));
    }

    #[test]
    fn the_process_is_measured() {
        let metrics = Metrics::new();
        assert!(value(&metrics, "process_resident_memory_bytes").unwrap() > 1e6);
        assert!(value(&metrics, "process_cpu_seconds_total").unwrap() > 0.0);
        assert!(value(&metrics, "process_open_fds").unwrap() >= 3.0);
        assert!(metrics.encode().ends_with("# EOF\n"));
    }
}
