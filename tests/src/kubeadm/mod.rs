//! A cluster made by the real kubeadm, on the nodes of a [`Cluster`] that runs nothing else.

mod config;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Cluster, Host, Kubelet, Must, Node, Setup, StoreKind, eventually_within, sandbox, tools,
};

/// In place of kubeadm's systemd unit, which starts the kubelet again until it has its files.
const UNIT: &str = r#"
touch /var/lib/booted
while sleep 0.2; do
    test -e /var/lib/kubelet/config.yaml -a -e /var/lib/kubelet/kubeadm-flags.env || continue
    . /var/lib/kubelet/kubeadm-flags.env
    kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf \
        --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS || true
done"#;

/// The first node has the control plane, and all run pods. Everything ends when it is dropped.
pub struct Kubeadm {
    /// The host on the LAN where kubectl runs.
    pub admin: Host,
    pub kubelets: Vec<Kubelet>,
    directory: PathBuf,
}

impl Kubeadm {
    /// Names the directory of the images beside [`Kubelet::ARCHIVES`]. `cargo xtask test` builds them.
    pub const IMAGES: &str = "SLUICE_TEST_KUBEADM_IMAGES";
    /// `tests/src/bin/workload.rs`, and busybox.
    pub const WORKLOAD: &str = "localhost/workload:1";
    /// The newest release's agent.
    pub const RELEASE: &str = "localhost/sluice:release";
    /// kubeadm chooses etcd's flags by this.
    pub const ETCD_TAG: &str = "3.4.16-0";
    pub const COREDNS_TAG: &str = "v1.8.4";
    /// How long a step may take.
    pub const PATIENCE: Duration = Duration::from_secs(180);

    /// Bare nodes: no API server, no proxy and no routes to pods.
    pub fn setup(setup: Setup) -> Setup {
        setup.store(StoreKind::Files).agents_stopped().without_pod_routes().without_netfilter_nat()
    }

    /// The Node's name, as the manual spells it.
    pub fn name(node: &Node) -> String {
        format!("node-{}", node.number)
    }

    /// Runs `kubeadm init` and `kubeadm join`, and adds a pod network. CoreDNS is ready only once Services work.
    ///
    /// The nodes load `archives`, a list like `PATH`, and every archive in `images`.
    pub fn start(c: &Cluster, archives: &OsStr, images: &Path, with_kube_proxy: bool) -> Self {
        let mut archives = archives.to_owned();
        for entry in fs::read_dir(images).must(images.display()).flatten() {
            if entry.path().extension().is_some_and(|it| it == "tar") {
                archives.extend([OsStr::new(":"), entry.path().as_os_str()]);
            }
        }
        let boot = |node: &Node| {
            // The bridge plugin makes its own, with the podCIDRs that the controller manager picks.
            node.ip("link delete cni0");
            // CoreDNS needs an upstream server. The node refuses every query at once.
            let (name, address) = (Self::name(node), node.addresses.v4);
            let start = format!(
                "hostname {name}; echo {address} {name} >> /etc/hosts
                echo nameserver {address} > /etc/resolv.conf{UNIT}"
            );
            Kubelet::boot(node, &sandbox::directory("kubelet"), &archives, &start)
        };
        let cluster = Self {
            admin: c.lan_host("admin", 40),
            kubelets: c.nodes.iter().map(boot).collect(),
            directory: sandbox::directory("kubeadm"),
        };

        let patches = cluster.directory.join("patches");
        fs::create_dir(&patches).must(patches.display());
        fs::write(patches.join("etcd+json.json"), config::etcd_patch()).must("writing a patch");
        let init = config::init(&c.nodes[0], &patches.to_string_lossy(), with_kube_proxy);
        let printed = cluster.kubeadm(&c.nodes[0], "init", &init);
        let kubeconfig = cluster.kubelets[0].file("/etc/kubernetes/admin.conf");
        fs::copy(kubeconfig, cluster.kubeconfig()).must("copying admin.conf");
        cluster.fit_the_corefile();
        for node in &c.nodes[1..] {
            cluster.kubeadm(node, "join", &config::join(node, &printed));
        }
        cluster.add_pod_network(c);
        cluster.wait("--for=condition=Ready nodes --all");
        cluster
    }

    fn kubeadm(&self, node: &Node, verb: &str, config: &str) -> String {
        let kubelet = self.kubelet(node);
        eventually_within(Self::PATIENCE, "containerd has the images", || {
            ensure!(kubelet.file("/var/lib/booted").exists(), kubelet.log());
            Ok(())
        });
        let file = self.directory.join(format!("{}.yaml", node.name));
        fs::write(&file, config).must(file.display());
        let mut command = kubelet.command("kubeadm");
        command.args([verb, "--config"]).arg(file);
        outcome(node, command).unwrap_or_else(|error| {
            panic!("kubeadm {verb}: {error}\n--- kubelet\n{}", kubelet.log())
        })
    }

    /// CoreDNS 1.8 cannot turn its cache off for one zone, as kubeadm's Corefile does. So it gets none.
    fn fit_the_corefile(&self) {
        let map = self.get("-n kube-system configmap coredns");
        let corefile = map["data"]["Corefile"].as_str().unwrap_or_default();
        let (before, cache) = corefile.split_once("cache 30 {").expect("the Corefile has a cache");
        let after = cache.split_once('}').expect("the cache's block ends").1;
        // On two shared cores, the nodes can take longer to learn that a pod is leaving.
        let corefile = format!("{before}{after}").replace("lameduck 5s", "lameduck 10s");
        let patch = json!({"data": {"Corefile": corefile}});
        self.sh(format!("kubectl -n kube-system patch configmap coredns --patch '{patch}'"));
    }

    /// Does a pod network's job: a CNI configuration on each node, and routes to the others' pods.
    fn add_pod_network(&self, c: &Cluster) {
        for node in &c.nodes {
            let name = Self::name(node);
            // `kubeadm join` can return before the kubelet has registered.
            self.wait(&format!("--for=create node/{name}"));
            self.wait(&format!("--for=jsonpath={{.spec.podCIDR}} node/{name}"));
            let cidrs = self.kubectl(&format!("get node {name} -o jsonpath={{.spec.podCIDRs[*]}}"));
            let cidrs = Vec::from_iter(cidrs.split(' '));
            for other in c.nodes.iter().filter(|other| other.number != node.number) {
                for (cidr, via) in cidrs.iter().zip(node.addresses.both()) {
                    other.ip(format!("route add {cidr} via {via}"));
                }
            }
            let file = self.kubelet(node).file("/etc/cni/net.d/10-bridge.conflist");
            fs::write(file, config::cni(&cidrs)).must("writing the CNI configuration");
        }
    }

    pub fn kubelet(&self, node: &Node) -> &Kubelet {
        &self.kubelets[usize::from(node.number) - 1]
    }

    /// kubeadm's `admin.conf`, for use on the LAN.
    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.join("admin.conf")
    }

    /// The command as an operator runs it: in a checkout, with kubectl set up.
    fn as_operator(&self, mut command: Command) -> Command {
        let programs = ["kube-proxy", "kubectl"].map(|it| tools::require(it).with_file_name(""));
        let path = programs.into_iter().chain(tools::path());
        command.env("PATH", std::env::join_paths(path).must("joining PATH"));
        command.env("KUBECONFIG", self.kubeconfig());
        command.env("KUBECACHEDIR", self.directory.join("cache"));
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        command
    }

    /// An operator's shell script, for any host on the LAN.
    pub fn script(&self, script: &str) -> Command {
        let mut shell = self.as_operator(Command::new("timeout"));
        shell.arg(Self::PATIENCE.as_secs().to_string()).args(["sh", "-ec", script]);
        shell
    }

    /// Runs an operator's shell script, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> String {
        outcome(&self.admin, self.script(script.as_ref())).must(script.as_ref())
    }

    /// Runs kubectl with these words. The error has all its output.
    pub fn try_kubectl(&self, line: &str) -> Result<String> {
        let mut kubectl = self.as_operator(tools::command("kubectl"));
        kubectl.args(line.split_whitespace());
        outcome(&self.admin, kubectl)
    }

    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        self.try_kubectl(line).must(format_args!("kubectl {line}"))
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} --output=json"))).must(what)
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        let mut kubectl = self.as_operator(tools::command("kubectl"));
        kubectl.args(["apply", "--validate=strict", "--filename=-"]);
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.admin.check(kubectl, &list.to_string());
    }

    #[track_caller]
    pub fn wait(&self, line: &str) {
        self.kubectl(&format!("wait {line} --timeout={}s", Self::PATIENCE.as_secs()));
    }

    #[track_caller]
    pub fn wait_for_rollout(&self, object: &str) {
        self.kubectl(&format!("rollout status {object} --timeout={}s", Self::PATIENCE.as_secs()));
    }

    /// The pods, and the end of each log that matters.
    pub fn report(&self) -> String {
        let logs = ["k8s-app=kube-proxy", "k8s-app=kube-dns", "app.kubernetes.io/name=sluice"]
            .map(|label| format!("-n kube-system logs --prefix --tail=30 --selector={label}"));
        let lines = ["get pods,services,endpointslices --all-namespaces --output=wide".into()];
        let answers = lines.into_iter().chain(logs).map(|line: String| {
            format!("--- {line}\n{}\n", self.try_kubectl(&line).unwrap_or_else(|e| e.to_string()))
        });
        let kubelets = self.kubelets.iter().map(|it| format!("--- kubelet\n{}\n", it.log()));
        kubelets.chain(answers).collect()
    }
}

/// Standard output, or on failure all output.
fn outcome(host: &Host, command: Command) -> Result<String> {
    let output = host.output(command);
    let [out, error] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(output.status.success(), "{}\n{out}{error}", output.status);
    Ok(out.into_owned())
}
