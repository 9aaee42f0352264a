//! Whether the agent is healthy and ready, and the responses that report it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use hyper::Response;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    drain::Drain,
    response::{JSON, respond},
};
use crate::{
    config::Settings,
    model::{Family, Kind},
    sync::lock,
    telemetry::metrics::Metrics,
};

/// The agent's health. The event loop updates it, and the HTTP handlers read it.
#[derive(Clone)]
pub struct Health {
    state: Arc<Mutex<State>>,
    metrics: Metrics,
    drain: Drain,
}

/// Something that keeps the node from forwarding as it should. `/healthz` lists it.
#[derive(Clone, Debug)]
pub enum Trouble {
    /// Some Services, pods or clients are hit. Taking the node out of service would harm more than it helps.
    Partial(String),
    /// Load balancers should avoid the node.
    Total(String),
}

#[derive(Default)]
struct State {
    /// How long programming may fail before the node is unhealthy.
    deadline: Duration,
    configz: String,
    troubles: BTreeMap<&'static str, Trouble>,
    blockers: BTreeSet<String>,
    node_leaving: bool,
    serving: bool,
    last_programmed: Option<Timestamp>,
    failing_since: Option<Instant>,
}

impl Health {
    pub fn new(settings: &Settings, metrics: Metrics) -> Self {
        let health = Self { state: Arc::default(), metrics, drain: Drain::default() };
        health.set_settings(settings);
        health
    }

    pub fn set_settings(&self, settings: &Settings) {
        let configz = serde_json::to_string(&BTreeMap::from([("sluice", settings)]));
        let mut state = lock(&self.state);
        state.configz =
            configz.unwrap_or_else(|error| serde_json::json!(error.to_string()).to_string());
        state.deadline = settings.sync_period * 2;
    }

    pub(super) fn configz(&self) -> String {
        lock(&self.state).configz.clone()
    }

    /// Makes `/readyz` fail and list `name` as pending, until [`Self::unblock`].
    pub fn block(&self, name: &str) {
        lock(&self.state).blockers.insert(name.to_owned());
    }

    pub fn unblock(&self, name: &str) {
        lock(&self.state).blockers.remove(name);
    }

    pub fn set_trouble(&self, subject: &'static str, trouble: Option<Trouble>) {
        let troubles = &mut lock(&self.state).troubles;
        match trouble {
            Some(trouble) => troubles.insert(subject, trouble),
            None => troubles.remove(subject),
        };
    }

    /// While the Node is being deleted, only `/healthz` fails, so that load balancers drain the node.
    pub fn set_node_leaving(&self, leaving: bool) {
        lock(&self.state).node_leaving = leaving;
    }

    /// Pinned state was adopted: the node forwards, though nothing has been programmed yet.
    pub fn serving(&self) {
        lock(&self.state).serving = true;
    }

    /// Every change so far is in the kernel.
    pub fn programmed(&self) {
        let mut state = lock(&self.state);
        state.serving = true;
        state.failing_since = None;
        state.last_programmed = Some(Timestamp::now());
    }

    /// A failed write has now succeeded, but the first lists from the API server are still to come.
    pub fn nothing_overdue(&self) {
        lock(&self.state).failing_since = None;
    }

    /// A change could not be programmed. Unhealthy once it has waited twice the sync period.
    pub fn programming_failed(&self) {
        self.metrics.sync_failed();
        lock(&self.state).failing_since.get_or_insert_with(Instant::now);
    }

    /// What load balancers are told: the node forwards, and no change is overdue.
    pub(super) fn is_fit(&self) -> bool {
        let state = lock(&self.state);
        let is_down = state.troubles.values().any(|trouble| matches!(trouble, Trouble::Total(_)));
        state.serving && self.is_live(&state) && !is_down
    }

    /// Covers every port that answers from this.
    pub fn drain(&self) -> &Drain {
        &self.drain
    }

    pub(super) fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    fn is_live(&self, state: &State) -> bool {
        state.failing_since.is_none_or(|since| since.elapsed() < state.deadline)
    }

    pub(super) fn healthz(&self) -> Response<String> {
        let healthy = self.is_fit();
        let state = lock(&self.state);
        let mut body = state.status(healthy);
        body["nodeEligible"] = (!state.node_leaving).into();
        if !state.troubles.is_empty() {
            let text = |(Trouble::Partial(text) | Trouble::Total(text)): &Trouble| text.clone();
            body["problems"] = state.troubles.values().map(text).collect();
        }
        let response = respond(healthy && !state.node_leaving, JSON, body.to_string());
        self.metrics.healthz_answered(response.status().as_u16());
        response
    }

    pub(super) fn livez(&self) -> Response<String> {
        let state = lock(&self.state);
        let live = self.is_live(&state);
        let response = respond(live, JSON, state.status(live).to_string());
        self.metrics.livez_answered(response.status().as_u16());
        response
    }

    pub(super) fn readyz(&self) -> Response<String> {
        let state = lock(&self.state);
        let mut pending: Vec<String> = state.blockers.iter().cloned().collect();
        if !self.is_live(&state) {
            pending.push("dataplane: a change is overdue".into());
        } else if !state.serving {
            pending.push("dataplane: not programmed yet".into());
        }
        let stale =
            |kind: Kind| Some((kind.as_str(), self.metrics.staleness().of(kind)?.as_secs()));
        let stale: BTreeMap<_, _> = Kind::ALL.into_iter().filter_map(stale).collect();
        let body = json!({"ready": pending.is_empty(), "pending": pending, "staleSeconds": stale});
        respond(pending.is_empty(), JSON, body.to_string())
    }
}

impl State {
    /// The response body in kube-proxy's format. Both families always have the same status, because
    /// one writer programs them together.
    fn status(&self, healthy: bool) -> Value {
        let now = Timestamp::now();
        let updated = if healthy { Some(now) } else { self.last_programmed };
        let updated = updated.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let each =
            Family::ALL.map(|family| (family, json!({"lastUpdated": updated, "healthy": healthy})));
        json!({
            "lastUpdated": updated,
            "currentTime": now.to_string(),
            "healthy": healthy,
            "status": BTreeMap::from(each),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn health(flags: &[&str]) -> Health {
        Health::new(&Settings::from_flags(flags).unwrap(), Metrics::new())
    }

    /// The codes of `/healthz`, `/livez` and `/readyz`.
    fn codes(health: &Health) -> [u16; 3] {
        [health.healthz(), health.livez(), health.readyz()].map(|answer| answer.status().as_u16())
    }

    #[test]
    fn balancers_wait_for_the_dataplane_and_readiness_for_its_blockers() {
        let health = health(&[]);
        health.block("Services");
        assert_eq!(codes(&health), [503, 200, 503]);
        health.serving();
        assert_eq!(codes(&health), [200, 200, 503]);
        assert!(health.readyz().body().contains(r#""pending":["Services"]"#));
        health.unblock("Services");
        assert_eq!(codes(&health), [200, 200, 200]);
    }

    #[test]
    fn a_leaving_node_fails_only_healthz() {
        let health = health(&[]);
        health.programmed();
        health.set_node_leaving(true);
        assert_eq!(codes(&health), [503, 200, 200]);
        assert!(health.healthz().body().contains(r#""nodeEligible":false"#));
        assert!(!health.livez().body().contains("nodeEligible"));
    }

    #[test]
    fn healthz_lists_any_trouble_and_fails_for_one_that_hits_the_whole_node() {
        let health = health(&[]);
        health.programmed();
        health.set_trouble("one", Some(Trouble::Partial("a pod".into())));
        assert_eq!(codes(&health), [200; 3]);
        health.set_trouble("two", Some(Trouble::Total("the uplink".into())));
        assert_eq!(codes(&health), [503, 200, 200]);
        assert!(health.healthz().body().contains(r#""problems":["a pod","the uplink"]"#));
        health.set_trouble("two", None);
        assert_eq!(codes(&health), [200; 3]);
    }

    #[test]
    fn a_failed_change_is_unhealthy_only_once_overdue() {
        for (period, expected) in [("--sync-period=1h", 200), ("--sync-period=1ns", 503)] {
            let health = health(&[period]);
            health.programmed();
            health.programming_failed();
            assert_eq!(codes(&health), [expected; 3]);
            health.programmed();
            assert_eq!(codes(&health), [200; 3]);
        }
    }
}
