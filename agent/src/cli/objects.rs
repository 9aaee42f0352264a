//! The cluster's objects, for the commands that compare the kernel's state with them.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};

use crate::{
    config::{ApiAccess, ObjectSource, SourceArgs, parse},
    model::{Changes, Cluster},
    model::{Problem, Update},
    plan::{Surroundings, notes::Notes},
    source,
};

/// Without flags, the objects come from where the agent's do.
#[derive(clap::Args)]
#[command(next_help_heading = "Cluster", about = None, long_about = None)]
pub struct ClusterArgs {
    /// Use only what the node knows
    #[arg(long)]
    pub offline: bool,
    /// Go on without the API server after this long
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse::duration)]
    api_timeout: Duration,
    #[command(flatten)]
    source: SourceArgs,
}

pub struct Objects {
    /// In a large cluster, its pods are only this node's.
    pub cluster: Cluster,
    pub surroundings: Surroundings,
    pub problems: Vec<Problem>,
    /// Each endpoint's `nodeName`.
    pub node_names: HashMap<IpAddr, Arc<str>>,
}

impl Default for ClusterArgs {
    fn default() -> Self {
        Self { offline: false, api_timeout: Duration::from_secs(20), source: SourceArgs::default() }
    }
}

impl ClusterArgs {
    pub fn fetch(&self, notes: &Notes) -> Result<Objects> {
        if self.offline {
            bail!("--offline was given");
        }
        let given = self.source.clone().resolve();
        let is_given = given != ObjectSource::Api(ApiAccess::default());
        let listing =
            source::snapshot(if is_given { &given } else { &notes.source }, &notes.node_name);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let snapshot =
            runtime.block_on(async { tokio::time::timeout(self.api_timeout, listing).await });
        // A name lookup may still be hanging.
        runtime.shutdown_background();
        let snapshot = snapshot.ok().with_context(|| {
            format!("the API server did not answer within {:?}", self.api_timeout)
        })??;

        let mut cluster = Cluster::default();
        for (name, object) in snapshot.objects {
            cluster.apply(Update::Apply(name, object), &mut Changes::default());
        }
        let node = cluster.nodes.get(&*notes.node_name);
        let surroundings = Surroundings {
            node_name: notes.node_name.clone(),
            node_exists: node.is_some(),
            zone: node.and_then(|node| node.zone.clone()),
            node_addresses: notes.node_addresses.iter().map(|(addr, _)| *addr).collect(),
            allowed_external_ips: notes.allowed_external_ips.clone(),
            exempt_addresses: notes.exempt_addresses.clone(),
            nodeport_source_ranges: notes.nodeport_source_ranges.clone(),
            balancer: notes.balancer,
        };
        Ok(Objects {
            cluster,
            surroundings,
            problems: snapshot.problems,
            node_names: snapshot.node_names,
        })
    }
}
