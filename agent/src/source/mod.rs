//! Where objects come from: the API server's lists and watches, or files.

mod api;
mod backoff;
mod client;
mod config_files;
mod convert;
mod events;
mod files;
mod follow;
mod node_rows;
mod sink;
mod split;
mod watch;
mod wire;

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use tokio::sync::mpsc;

use self::{
    api::Api,
    convert::{Decoded, Scope},
    sink::Sink,
    watch::Watcher,
};
pub use self::{
    config_files::{follow_config, follow_masquerade_file},
    watch::Freshness,
};
use crate::{
    config::{ObjectSource, Settings, Takeover},
    model::{Kind, Name, Object, Problem, Update},
    telemetry::metrics::Metrics,
    telemetry::report::Reporter,
};

/// How many updates can wait for the agent. When the queue is full, reading from the source pauses.
const QUEUE: usize = 256;

/// Starts following every kind. Each begins with a full list, and the channel never closes.
///
/// Only a mistake in the settings is an error: an API server that is down is waited for.
pub fn spawn(
    settings: &Settings,
    first_lists: Freshness,
    reporter: Reporter,
    metrics: Metrics,
) -> Result<mpsc::Receiver<Update>> {
    let scope = Scope {
        node: settings.node_name.as_str().into(),
        all_pods: settings.pod_routes,
        node_names: false,
    };
    let (updates, receiver) = mpsc::channel(QUEUE);
    let problems = reporter.take_events().filter(|_| settings.takeover != Takeover::Never);
    let sink = Sink { updates, reporter };
    match &settings.source {
        ObjectSource::Files(path) => files::spawn(path, scope, sink, metrics)?,
        ObjectSource::Api(access) => {
            let api = Arc::new(Api::new(access, metrics.clone())?);
            for kind in Kind::ALL {
                let watcher = Watcher::new(api.clone(), kind, scope.clone());
                tokio::spawn(watcher.run(first_lists, sink.clone(), metrics.clone()));
            }
            if let Some(problems) = problems {
                tokio::spawn(events::write(api.clone(), scope.node, problems));
            }
            tokio::spawn(api.probe_while_idle());
        }
    }
    Ok(receiver)
}

/// Fails if [`spawn`] would, for want of credentials.
pub fn check(settings: &Settings) -> Result<()> {
    match &settings.source {
        ObjectSource::Files(_) => Ok(()),
        ObjectSource::Api(access) => Api::new(access, Metrics::new()).map(drop),
    }
}

/// The objects of every kind, from one list of each.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub objects: Vec<(Name, Object)>,
    pub problems: Vec<Problem>,
    /// Each endpoint's `nodeName`.
    pub node_names: HashMap<IpAddr, Arc<str>>,
}

impl Snapshot {
    fn add(&mut self, decoded: Decoded) {
        self.problems.extend(decoded.problems);
        self.node_names.extend(decoded.node_names);
        self.objects.extend(decoded.object.map(|object| (decoded.name, object)));
    }
}

/// In a cluster with more Nodes, a snapshot has only this node's pods.
const MOST_NODES_FOR_ALL_PODS: usize = 100;

/// Lists every kind once, trying each API server address.
pub async fn snapshot(source: &ObjectSource, node_name: &str) -> Result<Snapshot> {
    let scope = Scope { node: node_name.into(), all_pods: true, node_names: true };
    let mut snapshot = Snapshot::default();
    match source {
        ObjectSource::Files(path) => {
            files::load(path, &scope)?.into_values().for_each(|decoded| snapshot.add(decoded));
        }
        ObjectSource::Api(access) => {
            let api = Arc::new(Api::new(access, Metrics::new())?);
            let list = |kind, all_pods| {
                Watcher::new(api.clone(), kind, Scope { all_pods, ..scope.clone() }).list_once()
            };
            for kind in Kind::ALL {
                let nodes = snapshot.objects.iter().filter(|(_, it)| matches!(it, Object::Node(_)));
                let all_pods = kind == Kind::Pod && nodes.count() <= MOST_NODES_FOR_ALL_PODS;
                let listed = match list(kind, all_pods).await {
                    Err(_) if all_pods => list(kind, false).await,
                    listed => listed,
                };
                let listed = listed.with_context(|| format!("cannot list {}s", kind.as_str()))?;
                listed.into_iter().for_each(|decoded| snapshot.add(decoded));
            }
        }
    }
    Ok(snapshot)
}

#[cfg(test)]
mod convert_tests;
#[cfg(test)]
mod tests;
