//! Finds the API server and the cluster CIDR in files that a cluster has even without
//! kube-proxy. Flags and `--config` take precedence.

use std::path::Path;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Deserialize;

use super::{
    args::RunArgs,
    kubelet,
    parse::{self, List},
    yaml::{self, CONFIG_MIB, Mapping, Scalar},
};

pub(super) fn merge(args: &mut RunArgs) -> Result<()> {
    let (source, cidrs) = (&mut args.cluster.source, &mut args.cluster.cluster_cidr);
    let has_address = source.objects.is_some()
        || source.kubeconfig.as_ref().is_some_and(|path| !path.is_empty())
        || source.api_server.iter().any(|list| !list.0.is_empty());
    let found = match (&args.cluster.api_server_from, &args.cluster.host_root) {
        _ if has_address => None,
        (Some(path), _) => Some(
            server(path)
                .map(|server| (server, path.clone()))
                .with_context(|| format!("--api-server-from {}", path.display())),
        ),
        (None, root) => root.as_ref().map(|root| {
            kubelet::read_kubeconfig(root, server)
                .with_context(|| format!("--host-root {}", root.display()))
        }),
    };
    if let Some(found) = found {
        let (server, path) = found.context("cannot find the API server; give --api-server")?;
        tracing::info!("the API server is {server}, says {}", path.display());
        source.api_server.push(List(vec![server]));
    }

    let has_cidrs = cidrs.iter().any(|list| !list.0.is_empty());
    if let Some(path) = args.cluster.kubeadm_config.as_ref().filter(|_| !has_cidrs) {
        match pod_subnet(path).with_context(|| format!("--kubeadm-config {}", path.display()))? {
            Some(found) => {
                tracing::info!("the cluster CIDR is {:?}, says {}", found.0, path.display());
                cidrs.push(found);
            }
            None => tracing::info!("{} is absent or has no podSubnet", path.display()),
        }
    }
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Kubeconfig {
    current_context: Scalar,
    contexts: yaml::List<Mapping<Named>>,
    clusters: yaml::List<Mapping<Named>>,
}

/// An item of `contexts` or of `clusters`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Named {
    name: Scalar,
    context: Mapping<KubeContext>,
    cluster: Mapping<KubeCluster>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KubeContext {
    cluster: Scalar,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KubeCluster {
    server: Scalar,
}

/// Takes only the address. The credentials in the file are the kubelet's, and sluice must not use them.
fn server(kubeconfig: &Path) -> Result<String> {
    let text = yaml::read(kubeconfig, CONFIG_MIB)?.context("no such file")?;
    let documents = yaml::parse::<Mapping<Kubeconfig>>(&text)?;
    let file = documents.first().context("the file is empty")?;
    let context =
        entry(&file.contexts, file.current_context.parse("current-context", parse::text)?)?;
    let name = context
        .map_or(Ok(None), |item| item.context.cluster.parse("context.cluster", parse::text))?;
    let item = entry(&file.clusters, name)?.context("it has no current cluster")?;
    item.cluster.server.parse("cluster.server", parse::server)?.context("its cluster has no server")
}

/// Finds the item with this name. With no name, it takes the item of a list that has only one.
fn entry(list: &yaml::List<Mapping<Named>>, name: Option<String>) -> Result<Option<&Named>> {
    for item in list.items.iter().map(|item| &*item.value) {
        if item.name.parse("name", parse::text)? == name
            || (name.is_none() && list.items.len() == 1)
        {
            return Ok(Some(item));
        }
    }
    Ok(None)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterConfiguration {
    networking: Mapping<Networking>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Networking {
    pod_subnet: Scalar,
}

fn pod_subnet(path: &Path) -> Result<Option<List<IpNet>>> {
    let text = yaml::read(path, CONFIG_MIB)?.unwrap_or_default();
    let documents = yaml::parse::<Mapping<ClusterConfiguration>>(&text)?;
    let subnet = |file: &ClusterConfiguration| {
        file.networking.pod_subnet.parse("networking.podSubnet", parse::list(parse::cidr))
    };
    documents.iter().find_map(|file| subnet(file).transpose()).transpose()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::{ApiAccess, ObjectSource, Settings};

    const KUBECONFIG: &str = "
current-context: node
contexts:
- {name: other, context: {cluster: other}}
- {name: node, context: {cluster: kind, user: node}}
clusters:
- {name: other, cluster: {server: 'https://192.0.2.1'}}
- {name: kind, cluster: {server: 'https://kind-control-plane:6443'}}
users:
- {name: node, user: {client-key: /var/lib/kubelet/pki/kubelet-client-current.pem}}";
    const KUBEADM: &str =
        concat!("kind: InitConfiguration\n---\n", include_str!("testdata/kubeadm-cluster.yaml"));

    fn with(flag: &str, text: Option<&str>, flags: &[&str]) -> Result<Settings> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        text.inspect(|text| fs::write(&path, text).unwrap());
        Settings::from_flags(&[&[flag, path.to_str().unwrap()], flags].concat())
    }

    fn api(kubeconfig: Option<&str>, servers: &[&str]) -> ObjectSource {
        let servers = servers.iter().map(ToString::to_string).collect();
        ObjectSource::Api(ApiAccess { kubeconfig: kubeconfig.map(Into::into), servers })
    }

    #[test]
    fn a_kubeconfig_lends_its_address_only_and_only_as_a_last_resort() {
        let source = |flags| with("--api-server-from", Some(KUBECONFIG), flags).unwrap().source;
        assert_eq!(source(&[]), api(None, &["https://kind-control-plane:6443"]));
        assert_eq!(source(&["--api-server=a:1"]), api(None, &["https://a:1"]));
        assert_eq!(source(&["--kubeconfig=/own"]), api(Some("/own"), &[]));
    }

    #[test]
    fn no_address_is_an_error_with_a_remedy() {
        for text in [None, Some(""), Some("clusters: []"), Some("clusters: [{cluster: {}}]")] {
            let error = format!("{:#}", with("--api-server-from", text, &[]).unwrap_err());
            assert!(error.contains("give --api-server: --api-server-from /"), "{error}");
        }
    }

    #[test]
    fn kubeadms_pod_subnet_is_the_cluster_cidr_unless_one_is_given() {
        let cidrs = |text, flags| {
            let settings = with("--kubeadm-config", text, flags).unwrap();
            format!("{:?}", settings.cluster_cidrs)
        };
        assert_eq!(cidrs(Some(KUBEADM), &[]), "[10.244.0.0/16, fd00:10:244::/56]");
        assert_eq!(cidrs(Some(KUBEADM), &["--cluster-cidr=10.0.0.0/8"]), "[10.0.0.0/8]");
        assert_eq!(cidrs(Some("networking: {dnsDomain: cluster.local}"), &[]), "[]");
        assert_eq!(cidrs(None, &[]), "[]");
    }
}
