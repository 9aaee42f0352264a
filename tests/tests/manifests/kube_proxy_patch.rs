//! `manifests/kube-proxy-patch.tmpl`, run by kubectl on files.

use std::fs;

use serde_json::{Value, json};

use crate::{REQUIRED, command, not_fargate, not_in, stdout};

fn kube_proxy(affinity: Value, strategy: Value) -> Value {
    let mut pod = json!({"containers": [{"name": "kube-proxy"}]});
    if !affinity.is_null() {
        pod["affinity"] = affinity;
    }
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "kube-proxy", "namespace": "kube-system"},
        "spec": {"updateStrategy": strategy, "template": {"spec": pod}},
    })
}

fn patched(daemon_set: &Value) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, daemon_set.to_string()).unwrap();
    let patch = |patch: &str, output: &str| {
        let mut kubectl = command("kubectl", &format!("patch --local --type=json -o {output}"));
        kubectl.args(["--patch", patch, "--filename"]).arg(file.path());
        stdout(kubectl)
    };
    // An empty patch stands in for `kubectl get`, which has no --local.
    let operations = patch("[]", "go-template-file=manifests/kube-proxy-patch.tmpl");
    serde_json::from_str(&patch(&operations, "json")).unwrap()
}

/// A second run must change nothing.
#[track_caller]
fn assert_becomes(before: Value, after: Value) {
    let rolling = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}});
    let after = kube_proxy(after, json!({"type": "OnDelete"}));
    assert_eq!(patched(&kube_proxy(before, rolling)), after);
    assert_eq!(patched(&after), after);
}

fn requiring(terms: Value) -> Value {
    json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})
}

fn inactive() -> Value {
    not_in("sluice.io/active", &["true"])
}

#[test]
fn kubeadms_kube_proxy_gets_an_affinity() {
    assert_becomes(Value::Null, requiring(json!([{"matchExpressions": [inactive()]}])));
}

#[test]
fn eks_kube_proxy_stays_off_fargate() {
    let linux = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]});
    assert_becomes(
        requiring(json!([{"matchExpressions": [linux, not_fargate()]}])),
        requiring(json!([{"matchExpressions": [linux, not_fargate(), inactive()]}])),
    );
}

#[test]
fn every_term_that_can_match_gets_the_condition() {
    let (pool, name) =
        (json!({"key": "pool", "operator": "Exists"}), not_in("metadata.name", &["a"]));
    assert_becomes(
        requiring(json!([{"matchExpressions": [pool]}, {"matchFields": [name]}, {}])),
        requiring(json!([
            {"matchExpressions": [pool, inactive()]},
            {"matchFields": [name], "matchExpressions": [inactive()]},
            {},
        ])),
    );
}

#[test]
fn other_kinds_of_affinity_are_kept() {
    let preferred = json!([{"weight": 1, "preference": {"matchExpressions": [not_fargate()]}}]);
    for before in [
        json!({"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}),
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}),
    ] {
        let mut after = before.clone();
        after["nodeAffinity"][REQUIRED] =
            json!({"nodeSelectorTerms": [{"matchExpressions": [inactive()]}]});
        assert_becomes(before, after);
    }
}
