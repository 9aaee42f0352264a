//! `sluice explain`, compared with real connections.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, ensure};
use sluice_tests::address::{OUTSIDE, SERVICES};
use sluice_tests::{
    Cluster, Dial, ECHO_PORT, Family, Host, Node, Options, Protocol, Service, Target, Value,
    eventually, json,
};

use crate::inspection::{ask, complaint};
use crate::runner::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let all = [
        scenario(it_foretells_backends_and_source_addresses),
        scenario(it_foretells_drops_and_says_why_endpoints_are_left_out)
            .once()
            .setup(|setup| setup.flag("--pod-socket-lb=auto")),
        scenario(it_follows_the_agents_flags).once().setup(|setup| {
            setup.flag("--masquerade-all").flag(format!("--non-masquerade-cidrs={}", OUTSIDE.v4))
        }),
    ];
    all.map(|s| s.differs("it has no such command")).into()
}

/// Asks the first node, checks each answer against real flows, and returns the one for TCP over IPv4.
#[track_caller]
fn holds(c: &Cluster, client: &Host, target: Target) -> Value {
    c.settle();
    let [node] = c.nodes();
    let [first, _] =
        [(Family::V4, Protocol::Tcp), (Family::V6, Protocol::Udp)].map(|(family, protocol)| {
            let dial = target.dial(family, protocol);
            let from = if client.name == node.name {
                "host".into()
            } else {
                client.addresses[family].to_string()
            };
            let udp = if protocol == Protocol::Udp { " --udp" } else { "" };
            let question = format!("explain --from {from} --to {}{udp}", dial.address);
            let answer = ask(node, &question).remove(0);
            let Some(event) = answer["outcomes"][0]["event"].as_str() else {
                return eventually(&question, || {
                    let answer = ask(node, &question).remove(0);
                    delivers(c, client, dial, &answer)
                        .with_context(|| answer.to_string())
                        .map(|()| answer)
                });
            };
            let count =
                || node.agent.metric(&format!("sluice_drops_total{{reason=\"{event}\"")).unwrap();
            let (before, probe) = (count(), c.probe(client, dial));
            if answer["outcomes"][0]["verdict"] == "refused" {
                probe.is_refused()
            } else {
                probe.is_dropped()
            }
            assert!(count() > before, "{question}: nothing was counted as {event}");
            answer
        });
    first
}

fn delivers(c: &Cluster, client: &Host, dial: Dial, answer: &Value) -> anyhow::Result<()> {
    let mut foretold = BTreeSet::<(SocketAddr, IpAddr)>::new();
    for outcome in answer["outcomes"].as_array().context("no outcomes")? {
        foretold
            .insert(serde_json::from_value(json!([outcome["destination"], outcome["source"]]))?);
    }
    let (hosts, mut seen) = (c.hosts(), BTreeSet::new());
    let service_flows =
        |node: &Node| node.agent.metric("sluice_flows_opened_total{kind=\"service\"");
    let before = service_flows(&c.nodes[0])?;
    for _ in 0..24 {
        let reply = client.connect_with(dial, Options::default())?.ask()?;
        let backend =
            hosts.iter().find(|host| host.name == reply.backend).context("no such host")?;
        seen.insert(((backend.addresses[dial.family()], reply.port).into(), reply.source.ip()));
    }
    ensure!(seen == foretold, "real flows went {seen:?}");
    let by_packet = service_flows(&c.nodes[0])? > before;
    let foretold_by_packet = answer["path"] == "packet" && !answer["frontend"].is_null();
    ensure!(by_packet == foretold_by_packet, "real flows took the other path");
    Ok(())
}

#[track_caller]
fn assert_says(text: &Value, words: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(words)), "{text} lacks {words:?}");
}

fn it_foretells_backends_and_source_addresses(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (client, near, far) = (c.pod("client", node1), c.pod("near", node1), c.pod("far", node2));
    let web = c.apply(Service::new("web").with_balancer().backends(&[&near, &far]));
    let local = Service::new("local").with_node_ports().external_policy("Local");
    let local = c.apply(local.backends(&[&near, &far]));
    let away = c.apply(Service::new("away").backends(&[&c.outside]));
    [node1, node2].iter().for_each(|node| node.serve(ECHO_PORT));
    c.probe(&client, web.cluster_ip()).reaches(&[&near, &far]);

    for target in
        [web.cluster_ip(), local.node_port(node1), away.cluster_ip(), node1.echo(), node2.echo()]
    {
        holds(c, &client, target);
    }
    assert_says(
        &holds(c, &client, far.echo())["outcomes"][0]["reason"],
        "cluster CIDR 10.244.0.0/16",
    );
    assert_says(&holds(c, &client, c.outside.echo())["outcomes"][0]["reason"], "off-cluster");
    assert_says(&holds(c, &near, web.cluster_ip())["outcomes"][0]["reason"], "reaches itself");
    holds(c, node1, web.cluster_ip());
    assert_eq!(holds(c, &c.outside, web.balancer_ip())["frontend"]["type"], "LoadBalancer");
    let answer = holds(c, &c.outside, local.node_port(node1));
    assert_eq!(
        [&answer["frontend"]["service"], &answer["frontend"]["policy"]],
        ["test/local", "Local"]
    );
    assert_says(&answer["excluded"][0]["reason"], "nodeName is not this node's");
}

fn it_foretells_drops_and_says_why_endpoints_are_left_out(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let sandboxed = json!({"metadata": {"annotations": {"sluice.io/socket-lb": "false"}}});
    let (client, meshed) = (c.pod("client", node1), c.pod_with("meshed", node1, sandboxed));
    let [far, unready, terminating] =
        ["far", "unready", "terminating"].map(|name| c.pod(name, node2));
    let endpoints =
        [far.endpoint(), unready.endpoint().unready(), terminating.endpoint().terminating()];
    let web = c
        .apply(Service::new("web").with_node_ports().external_policy("Local").endpoints(endpoints));
    let guarded = Service::new("guarded").with_balancer().backends(&[&far]);
    let guarded = c.apply(
        guarded.spec(json!({"loadBalancerSourceRanges": ["192.0.2.0/24", "fd00:192::/64"]})),
    );
    let sticky =
        c.apply(Service::new("sticky").affinity(Some(600)).backends(&[&far, &terminating]));
    let empty = c.apply(Service::new("empty"));
    c.put(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "explained"},
        "spec": {"cidrs": SERVICES.both()},
    }));
    c.probe(&client, sticky.cluster_ip()).answers();
    eventually("the ServiceCIDR is known", || {
        let reach = ask(node1, &format!("bpf map lookup ranges {}", SERVICES.host(65_000).v6));
        ensure!(reach[0]["value"] == "service");
        Ok(())
    });

    for (client, target, event) in [
        (&c.outside, web.node_port(node1), "no_local_endpoints"),
        (&c.outside, guarded.balancer_ip(), "source_range"),
        (&*client, empty.cluster_ip(), "no_endpoints"),
        (&**node1, empty.cluster_ip(), "no_endpoints"),
        (&*client, web.cluster_ips.port(81), "undefined_port"),
        (&*client, SERVICES.host(65_000).port(80), "unallocated_address"),
    ] {
        assert_eq!(holds(c, client, target)["outcomes"][0]["event"], event);
    }
    assert_says(
        &holds(c, &client, sticky.cluster_ip())["excluded"][0]["reason"],
        "session affinity",
    );
    let answer = holds(c, &meshed, web.cluster_ip());
    assert_says(&answer["pathReason"], "sluice.io/socket-lb");
    assert_says(&answer["excluded"][0]["reason"], "not ready");
    assert_says(&answer["excluded"][1]["reason"], "terminating, and others are ready");

    node1.agent.kill();
    let to = web.cluster_ip().dial(Family::V4, Protocol::Tcp).address;
    let by_name = ask(node1, &format!("explain --from test/meshed --to {to}")).remove(0);
    assert_eq!(by_name, answer);
    let offline =
        ask(node1, &format!("explain --offline --from {} --to {to}", meshed.addresses.v4));
    // Only the objects say which Node is next.
    let mut expected = answer["outcomes"].clone();
    (expected[0]["nextNode"], expected[0]["checkedUpTo"]) =
        (Value::Null, expected[0]["link"].clone());
    assert_eq!(offline[0]["outcomes"], expected);
    assert!(
        complaint(node1, &format!("explain --from far --to {to}"))
            .contains("ask on the pod's node")
    );
    assert!(complaint(node1, &format!("explain --from fd00::1 --to {to}")).contains("IPv4"));
    assert!(complaint(node1, "explain --from host --to web").contains("10.96.0.1:443"));
}

fn it_follows_the_agents_flags(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (client, near, far) = (c.pod("client", node1), c.pod("near", node1), c.pod("far", node2));
    let web = c.apply(Service::new("web").backends(&[&near, &far]));
    c.gateway.route(node1.pod_cidrs(), node1.addresses);
    c.probe(&client, web.cluster_ip()).reaches(&[&near, &far]);

    assert_says(&holds(c, &client, web.cluster_ip())["outcomes"][0]["reason"], "--masquerade-all");
    let reason = &holds(c, &client, c.outside.echo())["outcomes"][0]["reason"];
    assert_says(reason, &format!("non-masquerade range {}", OUTSIDE.v4));
}
