//! `sluice services`, `flows`, `node`, `bpf` and `trace`.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::process::Stdio;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use sluice::dataplane::{Maps, PinDir, flows};
use sluice_ebpf::{Direction, Endpoint, Flow, FlowKey, Proto, Tuple};
use sluice_tests::address::OUTSIDE;
use sluice_tests::{
    Cluster, ECHO_PORT, Family, Node, Process, Protocol, Service, Value, eventually, json, tools,
};

use crate::runner::{Need, Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let all = [
        scenario(the_state_can_be_read_while_the_agent_is_down),
        scenario(the_ids_are_bpftools)
            .needs(Need::Other("a bpftool that works", tools::has_bpftool))
            .setup(|s| s.nodes(1)),
        scenario(a_long_flow_table_is_listed_whole_or_as_far_as_it_is_read).setup(|s| s.nodes(1)),
        scenario(a_trace_shows_what_was_asked_for_and_ends_with_its_reader).setup(|s| s.nodes(1)),
    ];
    all.map(|s| s.once().differs("it has no such commands")).into()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    let objects = text.lines().filter(|line| line.starts_with('{'));
    objects.map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// What `sluice WORDS --json` prints.
#[track_caller]
pub fn ask(node: &Node, words: &str) -> Vec<Value> {
    json_lines(&node.agent.cli(&Vec::from_iter(words.split(' ').chain(["--json"]))))
}

/// The complaint of a command that must fail.
#[track_caller]
pub fn complaint(node: &Node, words: &str) -> String {
    let output = node.output(node.agent.cli_command(&Vec::from_iter(words.split(' '))));
    assert!(matches!(output.status.code(), Some(1 | 2)), "{words}: {output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn the_state_can_be_read_while_the_agent_is_down(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (client, far) = (c.pod("client", node1), c.pod("far", node2));
    let web = Service::new("web").with_node_ports().external_policy("Local").affinity(Some(60));
    let web = c.apply(web.backends(&[&far]));
    c.probe(&client, web.cluster_ip()).answers();
    let dial = web.cluster_ip().dial(Family::V6, Protocol::Udp);
    let outside = c.outside.echo().dial(Family::V4, Protocol::Tcp);
    let (mut to_service, mut to_outside) = (client.connect(dial), client.connect(outside));
    let (seen_inside, seen_outside) = (to_service.answer().source, to_outside.answer().source);
    node1.agent.kill();

    let backend = SocketAddr::new(far.addresses.v6, ECHO_PORT);
    assert_eq!(ask(node1, "services test/web").len(), 8);
    let rows = ask(node1, &format!("services web --protocol udp --address {}", backend.ip()));
    let cluster = json!({"policy": "Cluster", "backends": [backend], "ejected": []});
    let cluster_ip = json!({
        "service": "test/web", "portName": "udp-80", "type": "ClusterIP", "protocol": "UDP",
        "frontend": dial.address, "inside": cluster, "outside": cluster,
        "withoutBackends": "dropped", "affinitySeconds": 60, "sourceRanges": [], "closed": false,
        "forwarding": "snat", "algorithm": "random", "outlierDetection": false,
    });
    assert_eq!((rows.len(), &rows[0]), (2, &cluster_ip));
    assert_eq!(rows[1]["outside"], json!({"policy": "Local", "backends": [], "ejected": []}));
    assert!(node1.agent.cli(&["services"]).contains("Local from outside: none (dropped)"));
    assert!(complaint(node1, "services test/missing").contains("no Service \"test/missing\""));

    to_service.answer();
    let flows = ask(node1, "flows --service test/web --protocol udp");
    let flow =
        flows.iter().find(|flow| flow["translated"]["source"] == json!(seen_inside)).unwrap();
    assert_eq!(flow["original"]["destination"], json!(dial.address));
    assert_eq!(flow["translated"]["destination"], json!(backend));
    let flows = ask(node1, &format!("flows --address {}", outside.address.ip()));
    let [flow] = &flows[..] else { panic!("{flows:?}") };
    assert_eq!([&flow["kind"], &flow["state"]], ["masquerade", "established"]);
    assert_eq!(flow["translated"]["source"], json!(seen_outside));

    let node = ask(node1, "node").remove(0);
    assert_eq!((&node["name"], &node["agentRunning"]), (&json!("node1"), &json!(false)));
    assert_eq!(node["addresses"][0]["reason"], "it is the Node's InternalIP, and is on eth0");
    let role = |name: &str| {
        let link = node["links"].as_array().unwrap().iter().find(|link| link["name"] == name);
        link.map(|link| json!([link["role"], link["hooked"]]))
    };
    assert_eq!(role("eth0"), Some(json!(["uplink", true])));
    assert_eq!(role(client.link.as_ref().unwrap()), Some(json!(["pod link", true])));
    let elsewhere = client.output(node1.agent.cli_command(&["node"]));
    assert!(String::from_utf8_lossy(&elsewhere.stderr).contains("network namespace"));

    for map in ask(node1, "bpf map").iter().filter(|map| !map["entries"].is_null()) {
        let name = map["name"].as_str().unwrap();
        let entries = ask(node1, &format!("bpf map dump {name}"));
        // Flows can expire meanwhile, and the counters have spare slots.
        if !["flows", "counters"].contains(&name) {
            assert_eq!(map["entries"], entries.len(), "{name}");
        }
        if let Some(key) = entries.first().filter(|_| name != "flows").map(|entry| &entry["key"]) {
            let found = ask(node1, &format!("bpf map lookup {name} {}", key.as_str().unwrap()));
            assert_eq!(found[0]["key"], *key);
        }
    }
    let found = ask(node1, &format!("bpf map lookup frontends {dial}"));
    assert_eq!(found[0]["value"]["service"], "test/web:udp-80");
    let reach = ask(node1, &format!("bpf map lookup ranges {}", outside.address.ip()));
    assert_eq!(reach[0]["value"], "masqueraded");
    assert!(complaint(node1, "bpf map lookup frontends web").contains("IP:PORT/PROTOCOL"));
    assert!(complaint(node1, "bpf map lookup frontends 10.0.0.1:1").contains("no entry"));
    assert!(complaint(node1, "bpf map dump frontend").contains("frontends"));
}

fn the_ids_are_bpftools(c: &Cluster) {
    let [node] = c.nodes();
    let bpftool = |kind: &str, id: &Value| {
        let mut command = tools::command("bpftool");
        command.args(["--json", kind, "show", "id", &id.to_string()]);
        json_lines(&node.check(command, "")).remove(0)
    };
    let (programs, maps, links) =
        (ask(node, "bpf prog"), ask(node, "bpf map"), ask(node, "bpf link"));
    let program = programs.iter().find(|program| program["name"] == "from_uplink").unwrap();
    let theirs = bpftool("prog", &program["id"]);
    assert_eq!([&theirs["name"], &theirs["tag"]], [&program["name"], &program["tag"]]);
    assert_eq!(theirs["bytes_xlated"], program["translatedBytes"]);
    let map = maps.iter().find(|map| map["name"] == "frontends").unwrap();
    let theirs = bpftool("map", &map["id"]);
    assert_eq!([&theirs["type"], &theirs["max_entries"]], [&map["type"], &map["maxEntries"]]);
    assert!(map["memoryBytes"].as_u64() > Some(0));
    let link = links.iter().find(|link| link["program"] == "connect4").unwrap();
    assert_eq!(bpftool("link", &link["id"])["prog_id"], link["programId"]);
    assert!(
        links.iter().any(|link| link["device"] == "eth0" && link["programId"] == program["id"])
    );
}

fn a_long_flow_table_is_listed_whole_or_as_far_as_it_is_read(c: &Cluster) {
    // More than two of the batches in which rows are sorted.
    const FLOWS: u32 = 21_000;
    let [node] = c.nodes();
    let table = Maps::open(&PinDir::new(node.agent.pin_dir())).unwrap().flows;
    let end =
        |host, port| Endpoint::from_socket_addr((OUTSIDE.host(host).v6, port).into(), Proto::UDP);
    for client in 0..FLOWS {
        let key = Tuple::new(end(client, 1000), end(1, 53), Direction::INGRESS);
        let mut flow = Flow { seen: flows::now().unwrap(), ..Flow::default() };
        flow.set_tuples(&key, &key);
        table.put(&FlowKey(u64::from(client) << 1 | 1), &flow).unwrap();
    }
    let listing = node.agent.cli(&["flows", "--port=53"]);
    let clients =
        BTreeSet::from_iter(listing.lines().skip(1).map(|line| line.split_whitespace().nth(2)));
    assert_eq!([clients.len(), listing.lines().count() - 1], [FLOWS as usize; 2]);

    for words in [&["flows"][..], &["flows", "--json"], &["bpf", "map", "dump", "flows"]] {
        let mut command = node.agent.cli_command(words);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{words:?}: {output:?}");
    }
}

pub fn start_trace(node: &Node, flags: &[&str]) -> Process {
    let tracer = node.spawn(node.agent.cli_command(&[&["trace", "--json"], flags].concat()));
    eventually("the trace begins", || {
        ensure!(tracer.log().contains("tracing;"));
        Ok(())
    });
    tracer
}

fn is_off(node: &Node) -> Result<()> {
    ensure!(ask(node, "bpf map dump trace_filter")[0]["value"]["on"] == false);
    Ok(())
}

fn a_trace_shows_what_was_asked_for_and_ends_with_its_reader(c: &Cluster) {
    let [node] = c.nodes();
    let (client, backend) = (c.pod("client", node), c.pod("backend", node));
    let [web, other] =
        ["web", "other"].map(|name| c.apply(Service::new(name).backends(&[&backend])));
    let empty = c.apply(Service::new("empty"));
    c.probe(&client, web.cluster_ip()).answers();
    let udp = |service: &Service| service.cluster_ip().dial(Family::V4, Protocol::Udp);

    let mut tracer = start_trace(node, &["--service=test/web", "--protocol=udp"]);
    assert!(complaint(node, "trace").contains("another `sluice trace`"));
    for host in [&*client, &**node] {
        c.probe(host, other.cluster_ip() + web.cluster_ip().tcp() + udp(&web).into()).answers();
    }
    let seen = |tracer: &Process, wanted: &[[&str; 2]]| {
        eventually("the records are printed", || {
            let log = tracer.log();
            let records = json_lines(&log[..log.rfind('\n').unwrap_or(0)]);
            let kinds = Vec::from_iter(records.iter().map(|r| json!([r["hook"], r["event"]])));
            ensure!(wanted.iter().all(|kind| kinds.contains(&json!(kind))), "{log}");
            Ok(records)
        })
    };
    let kinds = [
        ["from_pod", "service"],
        ["from_pod", "request"],
        ["to_pod", "reply"],
        ["socket", "socket"],
    ];
    let records = seen(&tracer, &kinds);
    assert!(
        records.iter().all(|r| r["service"] == "test/web" && r["protocol"] == "UDP"),
        "{records:?}"
    );
    let request = records.iter().find(|record| record["event"] == "request").unwrap();
    assert_eq!(request["link"], json!(client.link));
    assert_eq!(request["newDestination"], json!(SocketAddr::new(backend.addresses.v4, ECHO_PORT)));
    assert!(tracer.stop().success() && tracer.log().contains(" records, 0 lost"));
    is_off(node).unwrap();

    let mut tracer = start_trace(node, &["--drops"]);
    c.probe(&client, web.cluster_ip()).answers();
    c.probe(&client, udp(&empty)).is_refused();
    assert!(seen(&tracer, &[["from_pod", "no_endpoints"]]).iter().all(|r| r["class"] == "drop"));
    tracer.kill();
    eventually("the lease of a killed tracer ends", || is_off(node));

    // A tracer that is stopped reads nothing, and its lease runs on for a while.
    let mut tracer = start_trace(node, &[]);
    let lost = || ask(node, "bpf map lookup counters trace_lost")[0]["value"].as_u64().unwrap();
    eventually("the buffer overflows", || {
        tracer.signal(Signal::SIGSTOP);
        let to = udp(&web).address;
        client.run(move || {
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            (0..6_000).for_each(|_| drop(socket.send_to(b"\n", to)));
        });
        tracer.signal(Signal::SIGCONT);
        ensure!(lost() > 0);
        Ok(())
    });
    assert!(tracer.stop().success());
    assert!(tracer.log().contains(&format!(" records, {} lost", lost())));
}
