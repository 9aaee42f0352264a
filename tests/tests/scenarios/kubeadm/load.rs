//! Clients that never retry, and of whose requests none may fail.

use std::collections::BTreeSet;
use std::env;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::ensure;
use sluice_tests::{Cluster, Kubeadm, Process, Value, eventually_within, json};

use super::workload::{command, container, merged, pod, service};

/// The count, pause and timeout of each client: ten requests a second, for at most twenty minutes.
const PACE: &str = "12000 100 5000";

/// New flows to the Deployment `web`, and connections that stay open to the pod `steady`.
pub struct Load<'a> {
    c: &'a Cluster,
    k: &'a Kubeadm,
    pods: Vec<String>,
    outside: Vec<(String, Process)>,
    start: Instant,
}

impl<'a> Load<'a> {
    pub fn start(c: &'a Cluster, k: &'a Kubeadm) -> Self {
        k.wait_for_rollout("-n kube-system deployment/coredns");
        deploy(k);
        wait_until_served(c, k);
        let mut load = Self { c, k, pods: Vec::new(), outside: Vec::new(), start: Instant::now() };
        // A name is looked up for each request, so these load CoreDNS too.
        let by_name = "web.default.svc.cluster.local.:80";
        let [v4, v6] = cluster_ips(k, "web");
        let flows = [("tcp", by_name), ("udp", &v4), ("tcp", &v6)];
        let containers = flows.iter().zip(1..).map(|((protocol, target), number)| {
            container(&format!("{protocol}{number}"), &format!("{protocol} {target} {PACE}"))
        });
        let mut containers = Vec::from_iter(containers);
        containers.push(held_container(k));
        load.add_pods("load", &containers);
        load.add_outside("tcp", "web");
        load.add_outside("held", "steady");
        load.is_unharmed_by("its start");
        load
    }

    /// Opens further connections that must last, under whatever serves the nodes now.
    pub fn hold_more(&mut self, name: &str) {
        self.add_pods(name, &[held_container(self.k)]);
        self.add_outside("held", "steady");
        self.is_unharmed_by("more connections");
    }

    /// A pod on the first node, and one in the second node's own network.
    fn add_pods(&mut self, stem: &str, containers: &[Value]) {
        let pods = [("node-1", false), ("node-2", true)].map(|(node, host_network)| {
            let name = format!("{stem}-{}", if host_network { "host" } else { "pod" });
            self.pods.push(name.clone());
            let spec = json!({
                "containers": containers,
                "hostNetwork": host_network,
                "dnsPolicy": "ClusterFirstWithHostNet",
            });
            pod(&name, node, spec)
        });
        self.k.apply(&pods);
        self.k.wait(&format!(
            "--for=jsonpath={{.status.phase}}=Running pod/{stem}-pod pod/{stem}-host"
        ));
    }

    /// Through the first node's NodePort in IPv4, and the second's in IPv6.
    fn add_outside(&mut self, kind: &str, service: &str) {
        let port = node_port(self.k, service);
        let [node1, node2] = self.c.nodes();
        for address in [node1.addresses.v4, node2.addresses.v6] {
            let arguments = format!("{kind} {} {PACE}", SocketAddr::new(address, port));
            let process = self.c.outside.spawn(command(&arguments));
            self.outside.push((format!("outside {}, {arguments}", self.outside.len()), process));
        }
    }

    /// Each client's output.
    fn logs(&self) -> Vec<(String, Vec<String>)> {
        let mut logs = Vec::<(String, Vec<String>)>::new();
        for pod in &self.pods {
            for line in self.k.kubectl(&format!("logs {pod} --all-containers --prefix")).lines() {
                let (client, line) = line.split_once(' ').unwrap();
                match logs.iter_mut().find(|(name, _)| name == client) {
                    Some((_, lines)) => lines.push(line.into()),
                    None => logs.push((client.into(), vec![line.into()])),
                }
            }
        }
        logs.sort();
        let lines = |process: &Process| process.log().lines().map(String::from).collect();
        logs.extend(self.outside.iter().map(|(name, process)| (name.clone(), lines(process))));
        logs
    }

    /// No request has failed, and every client is still answered.
    #[track_caller]
    pub fn is_unharmed_by(&self, step: &str) {
        let before = self.logs();
        let requests = eventually_within(Kubeadm::PATIENCE / 6, "each client goes on", || {
            let now = self.logs();
            let failures = now.iter().filter_map(|(client, lines)| {
                Some((client, lines.iter().find(|line| line.starts_with("failed"))?))
            });
            let failures = Vec::from_iter(failures);
            assert!(failures.is_empty(), "requests failed after {step}: {failures:#?}");
            let in_pods = |(name, _): &&(String, _)| name.starts_with('[');
            // The first two pods have four clients each, and later ones have one.
            ensure!(now.iter().filter(in_pods).count() == self.pods.len() + 6, "one is silent");
            for (client, lines) in &now {
                let earlier = before.iter().find(|(name, _)| name == client);
                let earlier = earlier.map_or(0, |(_, lines)| lines.len());
                ensure!(lines.len() > earlier + 1, "{client} has stopped after {step}");
            }
            Ok(now.iter().map(|(_, lines)| lines.len()).sum::<usize>())
        });
        if env::var_os("SLUICE_TEST_TIMES").is_some() {
            println!("{:.0?}: {requests} requests after {step}", self.start.elapsed());
        }
    }

    /// Replaces every pod of `web` and of CoreDNS, and waits until the old ones are gone.
    #[track_caller]
    pub fn survives_rollouts(&self, step: &str) {
        let k = self.k;
        let deployments =
            [("default", "web", "app=web"), ("kube-system", "coredns", "k8s-app=kube-dns")];
        let pods = |namespace, label| {
            let names = k.kubectl(&format!("-n {namespace} get pods -l {label} -o name"));
            BTreeSet::from_iter(names.lines().map(|name| name.replace("pod/", "")))
        };
        let old = deployments.map(|(namespace, name, label)| {
            let old = pods(namespace, label);
            k.kubectl(&format!("-n {namespace} rollout restart deployment/{name}"));
            old
        });
        for ((namespace, name, label), old) in deployments.into_iter().zip(old) {
            k.wait_for_rollout(&format!("-n {namespace} deployment/{name}"));
            eventually_within(Kubeadm::PATIENCE, "the old pods are gone", || {
                ensure!(pods(namespace, label).is_disjoint(&old), "{old:?}");
                Ok(())
            });
        }
        self.is_unharmed_by(step);
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        let _ =
            self.k.try_kubectl(&format!("delete pods --now --wait=false {}", self.pods.join(" ")));
    }
}

fn held_container(k: &Kubeadm) -> Value {
    container("held", &format!("held {} {PACE}", cluster_ips(k, "steady")[0]))
}

fn cluster_ips(k: &Kubeadm, service: &str) -> [String; 2] {
    let ips = &k.get(&format!("service {service}"))["spec"]["clusterIPs"];
    [0, 1].map(|i| SocketAddr::new(ips[i].as_str().unwrap().parse().unwrap(), 80).to_string())
}

fn node_port(k: &Kubeadm, service: &str) -> u16 {
    let port = &k.get(&format!("service {service}"))["spec"]["ports"][0]["nodePort"];
    port.as_u64().unwrap().try_into().unwrap()
}

fn deploy(k: &Kubeadm) {
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5}});
    let server = merged(container("server", "serve 8080"), probe);
    let labels = json!({"app": "web"});
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels},
        "matchLabelKeys": ["pod-template-hash"],
    });
    k.apply(&[
        service("web", json!({"type": "NodePort", "selector": labels})),
        service("steady", json!({"type": "NodePort", "selector": {"pod": "steady"}})),
        pod("steady", "node-2", json!({"containers": [server]})),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {
            "replicas": 2,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {
                "containers": [server],
                // As long as CoreDNS goes on serving, for the nodes to learn that it is leaving.
                "terminationGracePeriodSeconds": 10,
                "topologySpreadConstraints": [spread],
            }},
        }}),
    ]);
    k.wait_for_rollout("deployment/web");
    k.wait("--for=condition=Ready pod/steady");
}

/// A pod is ready a moment before the nodes know it.
fn wait_until_served(c: &Cluster, k: &Kubeadm) {
    let lookup = "exec steady -- workload resolve web.default.svc.cluster.local.";
    eventually_within(Kubeadm::PATIENCE, "CoreDNS answers", || k.try_kubectl(lookup));
    for port in ["web", "steady"].map(|service| node_port(k, service)) {
        for address in c.nodes.iter().flat_map(|node| node.addresses.both()) {
            let ask = format!("tcp {} 8 0 1000", SocketAddr::new(address, port));
            eventually_within(Kubeadm::PATIENCE, &ask, || {
                let answers = c.outside.check(command(&ask), "");
                ensure!(!answers.contains("failed"), answers);
                Ok(())
            });
        }
    }
}
