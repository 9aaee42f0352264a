//! What the manifests and the chart render. Nothing here needs a cluster.

mod chart;
mod cleanup_guard;
mod kube_proxy_patch;
mod kustomize;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sluice_tests::tools;

/// Objects by `Kind/name`.
type Objects = BTreeMap<String, Value>;

const AGENT: &str = "DaemonSet/sluice";
const CLEANUP: &str = "DaemonSet/sluice-cleanup";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// `program ARGUMENTS` in the repository, with no cluster to talk to.
fn command(program: &str, arguments: &str) -> Command {
    let mut command = tools::command(program);
    command.current_dir(repository("")).env("KUBECONFIG", "/dev/null");
    command.args(arguments.split_whitespace());
    command
}

fn helm(values: &str) -> Command {
    command("helm", &format!("template sluice charts/sluice -n kube-system {values}"))
}

#[track_caller]
fn stdout(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(mut command: Command, reason: &str) {
    let output = command.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{command:?} succeeded");
    assert!(error.contains(reason), "{command:?} does not say {reason:?}: {error}");
}

#[track_caller]
fn objects(command: Command) -> Objects {
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&stdout(command)).unwrap();
    let named = |object: Value| {
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(Value::as_str);
        (format!("{}/{}", kind.unwrap(), name.unwrap()), object)
    };
    objects.into_iter().map(named).collect()
}

fn pod(daemon_set: &Value) -> &Value {
    &daemon_set["spec"]["template"]["spec"]
}

fn args(objects: &Objects) -> Vec<&str> {
    let args = pod(&objects[AGENT])["containers"][0]["args"].as_array().unwrap();
    args.iter().map(|arg| arg.as_str().unwrap()).collect()
}

fn node_terms(daemon_set: &Value) -> &Value {
    &pod(daemon_set)["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
}

fn not_in(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "NotIn", "values": values})
}

fn not_fargate() -> Value {
    not_in("eks.amazonaws.com/compute-type", &["fargate", "auto"])
}
