//! Backends whose handshakes fail are left out for a while.

use std::time::{Duration, Instant};

use anyhow::ensure;
use sluice_tests::{
    Cluster, Dial, Family, Host, Options, Protocol, Service, Value, eventually, json,
};
use socket2::{Domain, Socket, Type};

use super::{json_of, wait_for_tunnel};
use crate::common::expect_problem;
use crate::packet_path::metric;
use crate::runner::{Need, Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(a_refusing_backend_is_left_out_on_every_path).once().on_every_kernel(),
        scenario(a_silent_backend_is_left_out_and_tried_again).once().needs(Need::ApiServer),
        scenario(handshakes_under_way_cause_no_second_ejection).once(),
        scenario(at_most_half_are_left_out).once(),
    ]
}

fn watched(name: &str, backends: &[&Host]) -> Service {
    Service::new(name).with_balancer().annotate("outlier-detection", "true").backends(backends)
}

fn break_port(pod: &Host, verdict: &str) {
    pod.nft(format!("table inet broken {{ chain in {{ type filter hook input priority 0; tcp dport 8080 {verdict}; }}; }}"));
}

fn failures(client: &Host, dial: Dial, count: usize, options: Options) -> usize {
    (0..count)
        .filter(|_| client.connect_with(dial, options).and_then(|mut it| it.ask()).is_err())
        .count()
}

fn ejected(c: &Cluster, service: &str) -> Value {
    let rows = json_of(&c.nodes[0], &format!("services test/{service} --protocol tcp"));
    rows[0]["inside"]["ejected"].clone()
}

fn a_refusing_backend_is_left_out_on_every_path(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (client, good, bad) = (c.pod("client", node1), c.pod("good", node1), c.pod("bad", node2));
    break_port(&bad, "reject with tcp reset");
    let cases: [(&Host, &str, &str); 5] = [
        (&client, "snat", "random"),
        (node1, "snat", "least-connections"),
        (&c.outside, "snat", "random"),
        (&c.outside, "direct", "maglev"),
        (&c.outside, "tunnel", "random"),
    ];
    for ((client, forwarding, algorithm), family) in
        cases.into_iter().zip(Family::ALL.into_iter().cycle())
    {
        let web = watched(&format!("{}-{forwarding}", client.name), &[&good, &bad]);
        let web = c.apply(web.annotate("forwarding", forwarding).annotate("algorithm", algorithm));
        if forwarding == "snat" {
            c.settle()
        } else {
            wait_for_tunnel(c, node1)
        }
        let failed = failures(
            client,
            web.balancer_ip().dial(family, Protocol::Tcp),
            200,
            Options::default(),
        );
        assert!((5..=20).contains(&failed), "{failed} of 200 failed for {}", web.name);
    }
    assert!(metric(node1, "dataplane_events_total", "backend_ejected") >= 5);
}

fn a_silent_backend_is_left_out_and_tried_again(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (good, bad) = (c.pod("good", node1), c.pod("bad", node2));
    break_port(&bad, "drop");
    let web = c.apply(watched("web", &[&good, &bad]));
    c.settle();
    let dial = web.balancer_ip().dial(Family::V4, Protocol::Tcp);
    let hasty = Options { timeout: Duration::from_millis(50), ..Options::default() };
    let (address, began) = (format!("{}:8080", bad.addresses.v4), Instant::now());
    eventually("the silent backend is ejected", || {
        failures(&c.outside, dial, 10, hasty);
        ensure!(ejected(c, "web") == json!([address]));
        Ok(())
    });
    assert_eq!(failures(&c.outside, dial, 100, Options::default()), 0);

    assert!(
        node1.agent.cli(&["services"]).contains(&format!("outlier detection; ejected: {address}"))
    );
    assert_eq!(node1.agent.metric("sluice_ejected_backends").unwrap(), 1.0);
    let rows = json_of(node1, "top test/web --once --interval 100ms");
    let marked =
        Vec::from_iter(rows.iter().filter(|row| row["ejected"] == 1).map(|row| &row["backend"]));
    assert_eq!(marked, [&address]);
    let answer = &json_of(
        node1,
        &format!("explain --from {} --to {}", c.outside.addresses.v4, dial.address),
    )[0];
    assert!(answer["excluded"][0]["reason"].as_str().unwrap().contains("ejected"), "{answer}");
    expect_problem(c, "web", "BackendEjected");

    bad.nft("delete table inet broken");
    eventually("the ejection ends", || {
        ensure!(ejected(c, "web") == json!([]));
        Ok(())
    });
    assert!(began.elapsed() >= Duration::from_secs(10));
    c.probe(&c.outside, dial).reaches(&[&good, &bad]);
    assert_eq!(ejected(c, "web"), json!([]));
}

fn handshakes_under_way_cause_no_second_ejection(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (good, bad) = (c.pod("good", node1), c.pod("bad", node2));
    break_port(&bad, "drop");
    let web = c.apply(watched("web", &[&good, &bad]));
    c.settle();
    let dial = web.cluster_ip().dial(Family::V4, Protocol::Tcp);
    let begin = move || {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        assert_eq!(
            socket.connect(&dial.address.into()).unwrap_err().raw_os_error(),
            Some(libc::EINPROGRESS)
        );
        socket
    };
    let mut under_way = Vec::from_iter((0..60).map(|_| node1.run(begin)));
    eventually("the silent backend is ejected", || {
        under_way.push(node1.run(begin));
        ensure!(ejected(c, "web") != json!([]));
        Ok(())
    });
    drop(under_way);
    let loads = json_of(node1, "bpf map dump loads");
    assert!(loads.len() == 2 && loads.iter().all(|row| row["value"]["failures"] == 0), "{loads:?}");
}

fn at_most_half_are_left_out(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let pods = Vec::from_iter((0..5).map(|n| c.pod(&format!("p{n}"), node2)));
    let all = Vec::from_iter(pods.iter().map(|pod| &**pod));
    all.iter().for_each(|pod| break_port(pod, "reject with tcp reset"));
    let web = c.apply(watched("web", &all));
    c.settle();
    let dial = web.cluster_ip().dial(Family::V4, Protocol::Tcp);
    assert_eq!(failures(node1, dial, 100, Options::default()), 100);
    let out = ejected(c, "web");
    assert_eq!(out.as_array().unwrap().len(), 2, "{out}");

    // If only those two are left, one of them serves.
    let is_out = |pod: &&Host| out.to_string().contains(&format!("{}:", pod.addresses.v4));
    c.apply(web.backends(&Vec::from_iter(all.iter().copied().filter(is_out))));
    c.settle();
    assert!(ejected(c, "web").as_array().unwrap().len() < 2);
}
