//! Tells people about problems: a log line, a counter and a Warning event.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use crate::{
    config::Settings,
    model::{Kind, Name, Problem},
    sync::lock,
    telemetry::metrics::Metrics,
};

/// After a problem is logged, repeats within this time are only counted.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 16_384;
const MAX_QUEUED_EVENTS: usize = 256;

#[derive(Clone)]
pub struct Reporter(Arc<Shared>);

struct Shared {
    node: Name,
    metrics: Metrics,
    logged: Mutex<HashMap<u64, Instant>>,
    queue: mpsc::Sender<Problem>,
    events: Mutex<Option<mpsc::Receiver<Problem>>>,
    standing: watch::Sender<Standing>,
}

/// The problems that have not ended, by the part of the agent that watches over them.
pub type Standing = BTreeMap<String, Vec<Problem>>;

impl Reporter {
    /// Events wait in a queue until `source::spawn` connects it to the API server.
    pub fn new(settings: &Settings, metrics: Metrics) -> Self {
        let (queue, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        Self(Arc::new(Shared {
            node: Name::new("", &settings.node_name),
            metrics,
            logged: Mutex::default(),
            queue,
            events: Mutex::new(Some(events)),
            standing: watch::Sender::default(),
        }))
    }

    /// Never blocks, and is cheap to repeat.
    pub fn report(&self, problem: Problem) {
        self.0.metrics.problem(problem.reason);
        if self.should_log(&problem) {
            tracing::warn!(reason = problem.reason, "{problem}");
            // If the queue is full, the event is dropped. The problem is still logged and counted.
            let _ = self.0.queue.try_send(problem);
        }
    }

    /// Reports a problem with this node.
    pub fn report_node(&self, reason: &'static str, message: String) {
        self.report(self.node_problem(reason, message));
    }

    pub fn node_problem(&self, reason: &'static str, message: String) -> Problem {
        // `kubectl describe node` looks for events whose UID is the Node's name.
        let (name, uid) = (self.0.node.clone(), self.0.node.name.clone());
        Problem { kind: Kind::Node, name, uid, reason, message }
    }

    /// Replaces what is wrong with `topic`, for `doctor`, and reports what is new.
    pub fn set_standing(&self, topic: &str, problems: impl IntoIterator<Item = Problem>) {
        let problems = Vec::from_iter(problems);
        self.0.standing.send_if_modified(|standing| {
            let old = standing.remove(topic).unwrap_or_default();
            let known = HashSet::<_>::from_iter(&old);
            let new = problems.iter().filter(|problem| !known.contains(problem));
            new.for_each(|problem| self.report(problem.clone()));
            let has_changed = old != problems;
            standing.extend((!problems.is_empty()).then(|| (topic.into(), problems)));
            has_changed
        });
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.0.standing.subscribe()
    }

    pub(crate) fn take_events(&self) -> Option<mpsc::Receiver<Problem>> {
        lock(&self.0.events).take()
    }

    fn should_log(&self, problem: &Problem) -> bool {
        let (mut logged, id) = (lock(&self.0.logged), identity(problem));
        if logged.get(&id).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
            return false;
        }
        if logged.len() >= MAX_REMEMBERED {
            logged.clear();
        }
        logged.insert(id, Instant::now());
        true
    }
}

/// A hash of the problem. It is the same on every node that runs this build, so that all nodes
/// give the problem's event the same name.
pub(crate) fn identity(problem: &Problem) -> u64 {
    let mut hasher = DefaultHasher::new();
    problem.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_problem_is_counted_each_time_and_logged_once() {
        let metrics = Metrics::new();
        let reporter = Reporter::new(&Settings::from_flags(&[]).unwrap(), metrics.clone());
        let events = reporter.take_events().unwrap();
        for message in ["one", "one", "two"] {
            reporter.report_node("Broken", message.into());
        }
        assert_eq!(events.len(), 2);
        assert!(metrics.encode().contains("sluice_problems_total{reason=\"Broken\"} 3\n"));

        (0..1000).for_each(|n| reporter.report_node("Broken", n.to_string()));
        assert_eq!(events.len(), MAX_QUEUED_EVENTS);
    }
}
