//! ClientIP session affinity.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sluice_tests::{Cluster, Host, Pod, Service, Target};

use crate::runner::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(client_ip_pins_and_none_spreads),
        scenario(frontends_of_a_port_share_the_record).once(),
        scenario(each_client_has_its_own_record).once(),
        scenario(terminating_backend_loses_its_clients).once(),
        scenario(record_outside_the_local_set_is_not_honoured).once(),
        scenario(record_lasts_while_it_is_used_and_then_expires).once(),
    ]
}

const HOUR: Option<u32> = Some(3600);

/// A client, three backends on two nodes, and their Service.
fn sticky_service(c: &Cluster, timeout: Option<u32>) -> (Pod, [Pod; 3], Service) {
    let [node1, node2] = c.nodes();
    let [a, b, d] = [c.pod("a", node1), c.pod("b", node2), c.pod("d", node2)];
    let web = Service::new("web").with_every_frontend().affinity(timeout).backends(&[&a, &b, &d]);
    (c.pod("client", node1), [a, b, d], c.apply(web))
}

/// The backend of one new flow for each dial.
fn picks(c: &Cluster, client: &Host, target: Target) -> Vec<String> {
    c.probe(client, target).answers().into_iter().map(|(_, answer)| answer.backend).collect()
}

fn client_ip_pins_and_none_spreads(c: &Cluster) {
    let [node1] = c.nodes();
    let (client, [a, b, d], mut web) = sticky_service(c, HOUR);
    let flows = [
        (&*client, web.cluster_ip()),
        (node1, web.cluster_ip()),
        (&c.outside, web.node_port(node1)),
    ];
    for timeout in [HOUR, None, HOUR] {
        web = c.apply(web.affinity(timeout));
        for (client, target) in &flows {
            match timeout {
                Some(_) => drop(c.probe(client, target).sticks()),
                None => c.probe(client, target).reaches(&[&a, &b, &d]),
            }
        }
    }
}

fn frontends_of_a_port_share_the_record(c: &Cluster) {
    let [node1] = c.nodes();
    let (client, _, web) = sticky_service(c, HOUR);
    for client in [&*client, node1, &c.outside] {
        let first = c.probe(client, web.node_port(node1)).sticks();
        assert_eq!(picks(c, client, web.external_ip()), first, "{}", client.name);
        assert_eq!(picks(c, client, web.balancer_ip()), first, "{}", client.name);
        if client.node_name.is_some() {
            assert_eq!(picks(c, client, web.cluster_ip()), first, "{}", client.name);
        }
    }
}

fn each_client_has_its_own_record(c: &Cluster) {
    let [node1] = c.nodes();
    let (_, _, web) = sticky_service(c, HOUR);
    // If each client's backend is random, the chance that all six get the same on all four dials is 1 in 3 billion.
    let choices: HashSet<_> = (20..26)
        .map(|number| {
            let own = sluice_tests::address::OUTSIDE.host(number);
            c.outside.add_addresses("eth0", own.alone());
            c.probe(&c.outside, web.node_port(node1)).bound_to(own).sticks()
        })
        .collect();
    assert!(choices.len() > 1, "every client got {choices:?}");
}

fn terminating_backend_loses_its_clients(c: &Cluster) {
    let [node1] = c.nodes();
    let (client, [a, b, _], web) = sticky_service(c, HOUR);
    for (endpoints, expected) in [
        (vec![a.endpoint()], &a),
        (vec![a.endpoint(), b.endpoint()], &a),
        (vec![a.endpoint().terminating(), b.endpoint()], &b),
        (vec![a.endpoint(), b.endpoint()], &b),
    ] {
        c.apply(web.clone().endpoints(endpoints));
        c.probe(&client, web.cluster_ip()).reaches(&[expected]);
        c.probe(node1, web.cluster_ip()).reaches(&[expected]);
    }
}

fn record_outside_the_local_set_is_not_honoured(c: &Cluster) {
    let [node1] = c.nodes();
    let (_, [near, far, _], web) = sticky_service(c, HOUR);
    let web = c.apply(web.backends(&[&far]));
    c.probe(&c.outside, web.node_port(node1)).reaches(&[&far]);
    let web = c.apply(web.backends(&[&near, &far]).external_policy("Local"));
    c.probe(&c.outside, web.node_port(node1)).reaches(&[&near]);
}

/// Sleeps, because the affinity timeout itself is under test.
fn record_lasts_while_it_is_used_and_then_expires(c: &Cluster) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (client, _, web) = sticky_service(c, Some(TIMEOUT.as_secs() as u32));
    let both = || [&*client, &c.nodes[0]].map(|client| picks(c, client, web.cluster_ip()));
    let began = Instant::now();
    let (mut start, mut used) = (began, began);
    let mut first = both();
    while start.elapsed() < TIMEOUT * 3 / 2 {
        sleep(TIMEOUT / 20);
        let (asked, now) = (Instant::now(), both());
        if used.elapsed() < TIMEOUT * 3 / 4 {
            assert_eq!(now, first, "a record in use expired");
        } else {
            // This thread was held up, so the record was not in use.
            (first, start) = (now, asked);
            assert!(
                began.elapsed() < sluice_tests::PATIENCE * 3,
                "the machine is too busy to keep a record in use"
            );
        }
        used = asked;
    }
    // A new random choice equals the old one on all four dials once in 81 times, so try several times.
    let mut moved = [false; 2];
    for _ in 0..5 {
        sleep(TIMEOUT * 5 / 4);
        let now = both();
        moved = [0, 1].map(|client| moved[client] || now[client] != first[client]);
        if moved == [true; 2] {
            return;
        }
    }
    panic!("idle records did not expire: the pod and the node moved: {moved:?}");
}
