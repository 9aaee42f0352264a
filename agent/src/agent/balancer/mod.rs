//! The agent's part in forwarding, least-connections and outlier detection. It has a thread of its own, which does
//! nothing until some Service asks for any of them.

mod loads;
mod peers;
mod services;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use sluice_ebpf::{Addr, Balancing};

use self::{
    loads::Loads,
    peers::Peers,
    services::{Balanced, Services},
};
use super::shared::Shared;
use crate::{
    dataplane::Maps,
    model::{Cluster, Name},
    plan::ServiceRows,
};

const ROUND: Duration = Duration::from_secs(1);
/// A burst of changes is taken in at once.
const GATHER: Duration = Duration::from_millis(10);

enum News {
    Service(Name, Option<Balanced>),
    /// The other Nodes' addresses. The first of these says that all Services have been sent, and the programs are on.
    Nodes(HashSet<Addr>),
}

pub struct Balancer {
    news: mpsc::Sender<News>,
    known: HashMap<Name, Balancing>,
}

impl Balancer {
    pub fn start(shared: &Shared, maps: &Maps, cgroup_root: PathBuf) -> Result<Self> {
        let (news, inbox) = mpsc::channel();
        let (peers, loads) = (Peers::new(shared, maps), Loads::new(shared, maps, cgroup_root));
        thread::Builder::new().name("balancer".into()).spawn(move || work(&inbox, peers, loads))?;
        Ok(Self { news, known: HashMap::new() })
    }

    pub fn planned(&mut self, name: &Name, uid: Option<&Arc<str>>, rows: &ServiceRows) {
        let flags =
            Balancing::from_iter(rows.frontends.iter().map(|(_, frontend)| frontend.balancing));
        let balanced =
            flags.intersects(Balancing::FORWARD | Balancing::WATCHED).then(|| Balanced {
                uid: uid.cloned().unwrap_or_default(),
                flags,
                peers: rows.backend_nodes.iter().map(|&(_, node)| node).collect(),
                watched: rows
                    .members
                    .iter()
                    .map(|&(key, _)| key)
                    .filter(|_| flags.intersects(Balancing::WATCHED))
                    .collect(),
            });
        if balanced.is_some() {
            self.known.insert(name.clone(), flags);
        } else if self.known.remove(name).is_none() {
            return;
        }
        let _ = self.news.send(News::Service(name.clone(), balanced));
    }

    /// The Services whose rows hold Nodes' addresses.
    pub fn forwarded(&self) -> impl Iterator<Item = Name> {
        self.known
            .iter()
            .filter(|(_, flags)| flags.contains(Balancing::FORWARD))
            .map(|(name, _)| name.clone())
    }

    pub fn nodes_changed(&self, cluster: &Cluster, own_name: &str) {
        let others = cluster.nodes.iter().filter(|(name, _)| ***name != *own_name);
        let addresses =
            others.flat_map(|(_, node)| node.internal_ips.iter().chain(&node.external_ips));
        let _ = self.news.send(News::Nodes(addresses.map(|&addr| addr.into()).collect()));
    }
}

fn work(inbox: &mpsc::Receiver<News>, mut peers: Peers, mut loads: Loads) {
    let (mut services, mut nodes) = (Services::new(), None);
    let (mut next_round, mut is_stale, mut last_error) = (Instant::now(), false, None);
    loop {
        match inbox.recv_timeout(next_round.saturating_duration_since(Instant::now())) {
            Ok(first) => {
                thread::sleep(GATHER);
                for news in [first].into_iter().chain(inbox.try_iter()) {
                    match news {
                        News::Service(name, Some(service)) => drop(services.insert(name, service)),
                        News::Service(name, None) => drop(services.remove(&name)),
                        News::Nodes(addresses) => nodes = Some(addresses),
                    }
                }
                is_stale = true;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let is_round = Instant::now() >= next_round;
        if is_round {
            next_round = Instant::now() + ROUND;
        }
        let Some(nodes) = &nodes else { continue };
        let mut results = Vec::new();
        if is_stale {
            results.extend([peers.follow(&services, nodes), loads.follow(&services)]);
            is_stale = results.iter().any(Result::is_err);
        }
        if is_round {
            results.extend([peers.round(), loads.round()]);
        }
        let error = results.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
        if let Some(error) = error.filter(|error| last_error.as_ref() != Some(error)) {
            tracing::warn!("{}; retrying", last_error.insert(error));
        }
    }
}
