//! `cleanup=true` with the other values reset, against a mock API server that holds an installed agent.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{AGENT, CLEANUP, assert_refused, helm, objects};

struct Installed(TempDir);

impl Installed {
    fn new(agent: Value) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let kubeconfig = json!({
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "clusters": [{"name": "mock", "cluster": {"server": server}}],
        });
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        thread::spawn(move || listener.incoming().flatten().for_each(|s| answer(&s, &agent)));
        Self(directory)
    }

    fn with(values: &str) -> Self {
        Self::new(objects(helm(values))[AGENT].clone())
    }

    fn cleanup(&self, values: &str) -> Command {
        let upgrade = "--is-upgrade --dry-run=server --disable-openapi-validation";
        let mut helm = helm(&format!("{upgrade} --set cleanup=true {values}"));
        helm.env("KUBECONFIG", self.0.path().join("kubeconfig"));
        helm.env("KUBECACHEDIR", self.0.path().join("cache"));
        helm
    }

    #[track_caller]
    fn assert_replaced(&self, values: &str) {
        assert_eq!(Vec::from_iter(objects(self.cleanup(values)).into_keys()), [CLEANUP]);
    }
}

fn answer(mut stream: &TcpStream, agent: &Value) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return };
    let apps = json!({"groupVersion": "apps/v1", "version": "v1"});
    let body = match path {
        "/version" => json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0"}),
        "/api" => json!({"versions": []}),
        "/apis" => json!({"groups": [{"name": "apps", "versions": [apps]}]}),
        "/apis/apps/v1" => json!({"groupVersion": "apps/v1", "resources": [
            {"name": "daemonsets", "kind": "DaemonSet", "namespaced": true, "verbs": ["get"]},
        ]}),
        "/apis/apps/v1/namespaces/kube-system/daemonsets/sluice" => agent.clone(),
        _ => Value::Null,
    };
    let status = if body.is_null() { "404 Not Found" } else { "200 OK" };
    let headers = "Content-Type: application/json\r\nConnection: close";
    let _ = write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}");
}

#[test]
fn cleanup_is_refused_unless_the_values_are_the_agents() {
    let affinity = format!(
        r#"--set-json affinity={{"nodeAffinity":{{"{}":{{"nodeSelectorTerms":[{}]}}}}}}"#,
        crate::REQUIRED,
        json!({"matchExpressions": [crate::not_in("zone", &["a"])]}),
    );
    for (values, lost) in [
        ("--set image.repository=registry.example/sluice", "image registry.example/sluice:"),
        ("--set imagePullSecrets[0].name=login", "pull secret login"),
        ("--set nodeSelector.pool=edge", "node selector pool"),
        ("--set clusterCIDR=10.42.0.0/16", "flag --cluster-cidr=10.42.0.0/16"),
        ("--set takeover=label", "flag --takeover=label"),
        (&affinity, "lack its affinity. Add --reuse-values"),
    ] {
        let installed = Installed::with(values);
        assert_refused(installed.cleanup(""), lost);
        installed.assert_replaced(values);
    }
}

#[test]
fn cleanup_goes_ahead_where_no_value_is_lost() {
    Installed::with("").assert_replaced("");
    Installed::new(Value::Null).assert_replaced("--set image.tag=other");

    let canary = r"--set-string nodeSelector.sluice\.io/canary";
    Installed::with(&format!("{canary}=true")).assert_replaced(&format!("{canary}=false"));

    // As the release installed it.
    let mut agent = objects(helm("--set kubeletKubeconfig=/etc/kubernetes/kubelet.conf"));
    let mut agent = agent.remove(AGENT).unwrap();
    agent["spec"]["template"]["spec"].as_object_mut().unwrap().remove("affinity");
    Installed::new(agent).assert_replaced("");
}
