//! The overlays and components, each compared with the chart.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::{
    AGENT, CLEANUP, Objects, args, command, helm, node_terms, not_fargate, not_in, objects, pod,
    repository,
};

/// Each component for the agent, with the chart's values that do the same. Distributions exclude each other.
const DISTRIBUTIONS: [(&str, &str); 4] = [
    ("eks", "--set masquerade=off,proxyConfigMap=kube-proxy-config"),
    ("k3s", "--set apiServer=https://127.0.0.1:6444,clusterCIDR=10.42.0.0/16"),
    ("rke2", "--set clusterCIDR=10.42.0.0/16"),
    ("talos", "--set apiServer=https://127.0.0.1:7445,clusterCIDR=10.244.0.0/16"),
];
const FEATURES: [(&str, &str); 5] = [
    ("canary", r"--set-string nodeSelector.sluice\.io/canary=true"),
    ("ip-masq-agent", "--set masqueradeConfigMap=ip-masq-agent"),
    ("migration", "--set takeover=label"),
    ("no-masquerade", "--set masquerade=off"),
    ("pod-network", "--set podNetwork=true"),
];
const MONITORING: (&str, &str) = (
    "../monitoring",
    "--set monitoring.podMonitor=true,monitoring.rules=true,monitoring.dashboard=true",
);
const CLEANUPS: [(&str, &str); 2] = [
    ("canary-cleanup", r"--set cleanup=true --set-string nodeSelector.sluice\.io/canary=false"),
    ("migration-cleanup", r"--set cleanup=true --set-string nodeSelector.sluice\.io/active=false"),
];

fn kustomize(directory: &str) -> Objects {
    objects(command("kubectl", &format!("kustomize manifests/{directory}")))
}

/// A user's kustomization with these components.
fn combine(components: &[&str]) -> Objects {
    let directory = tempfile::tempdir().unwrap();
    symlink(repository("manifests"), directory.path().join("manifests")).unwrap();
    let components = Vec::from_iter(components.iter().map(|c| format!("manifests/components/{c}")));
    let file = json!({"resources": ["manifests/base"], "components": components});
    fs::write(directory.path().join("kustomization.yaml"), file.to_string()).unwrap();
    let mut kubectl = command("kubectl", "kustomize");
    kubectl.arg(directory.path());
    objects(kubectl)
}

/// Components append in the order in which they are listed, and two may pass the same flag.
fn unordered(mut objects: Objects) -> Objects {
    for list in ["containers/0/args", "containers/0/volumeMounts", "volumes"] {
        let path = format!("/spec/template/spec/{list}");
        let items = objects.get_mut(AGENT).unwrap().pointer_mut(&path).unwrap();
        let items = items.as_array_mut().unwrap();
        items.sort_by_key(Value::to_string);
        if list.ends_with("args") {
            items.dedup();
        }
    }
    objects
}

#[test]
fn the_chart_renders_the_manifests_and_every_overlay() {
    let overlays = [&DISTRIBUTIONS[..], &FEATURES, &CLEANUPS].concat();
    for directory in ["manifests/overlays", "manifests/components"] {
        let found = fs::read_dir(repository(directory)).unwrap().count();
        assert_eq!(found, overlays.len(), "add what is new in {directory}");
    }
    let overlays = overlays.iter().map(|(name, values)| (format!("overlays/{name}"), *values));
    let plain = [(".".to_owned(), ""), ("cleanup".to_owned(), "--set cleanup=true")];
    for (directory, values) in overlays.chain(plain) {
        let manifests = kustomize(&directory);
        assert_eq!(manifests, objects(helm(values)), "{directory}");
        let daemon_set = &manifests[if directory.ends_with("cleanup") { CLEANUP } else { AGENT }];
        let image = concat!("\"localhost/sluice:", env!("CARGO_PKG_VERSION"), "\"");
        assert!(daemon_set.to_string().contains(image), "{directory} lacks {image}");
        assert_eq!(node_terms(daemon_set)[0]["matchExpressions"][0], not_fargate(), "{directory}");
    }
}

#[test]
fn every_pair_of_components_gives_what_the_chart_does() {
    let all = [&FEATURES[..], &[MONITORING], &DISTRIBUTIONS].concat();
    for (index, (first, values)) in all[..=FEATURES.len()].iter().enumerate() {
        for (second, more) in &all[index + 1..] {
            let chart = unordered(objects(helm(&format!("{values} {more}"))));
            assert_eq!(unordered(combine(&[first, second])), chart, "{first} and {second}");
        }
    }
}

#[test]
fn migration_and_canary_keep_what_eks_needs_in_either_order() {
    for components in [["eks", "migration", "canary"], ["canary", "migration", "eks"]] {
        let objects = combine(&components);
        let conditions = [not_fargate(), not_in("sluice.io/active", &["false"])];
        assert_eq!(node_terms(&objects[AGENT]), &json!([{"matchExpressions": conditions}]));
        let pod = pod(&objects[AGENT]);
        assert_eq!(pod["nodeSelector"]["sluice.io/canary"], "true");
        let items = json!([{"key": "config", "path": "config.conf"}]);
        let settings = json!({"name": "kube-proxy-config", "optional": true, "items": items});
        assert_eq!(pod["volumes"][2], json!({"name": "kube-proxy", "configMap": settings}));
        for flag in ["--takeover=label", "--masquerade=off", "--kubeconfig="] {
            assert!(args(&objects).contains(&flag), "{components:?} lack {flag}");
        }
    }
}

#[test]
fn the_agent_mounts_nothing_that_a_distribution_may_lack() {
    let overlays = DISTRIBUTIONS.map(|(name, _)| format!("overlays/{name}"));
    for directory in overlays.iter().map(String::as_str).chain(["."]) {
        let objects = kustomize(directory);
        for volume in pod(&objects[AGENT])["volumes"].as_array().unwrap() {
            let path = volume["hostPath"]["path"].as_str();
            let is_the_kernels = matches!(path, Some("/sys/fs/bpf" | "/sys/fs/cgroup"));
            assert!(is_the_kernels || volume["configMap"]["optional"] == true, "{volume}");
        }
        assert_eq!(pod(&objects[AGENT])["hostPID"], true);
        for flag in ["--config-optional", "--host-root=/proc/1/root"] {
            assert!(args(&objects).contains(&flag), "{directory} lacks {flag}");
        }
    }
}
