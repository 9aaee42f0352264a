//! ICMP: path MTU, traceroute, ping, closed ports and redirects.

use std::net::IpAddr;

use sluice_tests::{
    Addresses, Cluster, Dial, Family, Host, Must, Network, Options, PATIENCE, Protocol, Value,
};

use super::firewalls::{BR_NETFILTER, drop_invalid, filter_bridges};
use super::paths::{Paths, leaks};
use super::raw::{Tap, octets};
use super::{drops, scenario};
use crate::common::{Counter, client_near_far};
use crate::runner::Scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(senders_learn_the_mtu_of_a_narrow_hop),
        scenario(ping_traceroute_and_closed_ports_work).once(),
        scenario(bridge_neighbours_get_no_redirects).on(&[Network::Bridge]).needs(BR_NETFILTER),
    ]
}

/// Limits the MTU of `router`'s routes to `to` to 1280 bytes, or lifts that limit.
pub fn set_narrow(router: &Host, to: Addresses, narrow: bool) {
    for ip in to.both() {
        let route: Value =
            serde_json::from_str(&router.sh(format!("ip -json route get {ip}"))).must("a route");
        let word = |key: &str| route[0][key].as_str();
        let via = word("gateway").map(|via| format!("via {via} onlink")).unwrap_or_default();
        let device = word("dev").expect("a device");
        let mtu = if narrow { "mtu lock 1280" } else { "" };
        router.ip(format!("route replace {ip} {via} dev {device} {mtu}"));
    }
}

pub fn senders_learn_the_mtu_of_a_narrow_hop(c: &Cluster) {
    let [node1, node2] = c.nodes();
    let (paths, leaks) = (Paths::new(c), leaks(c));
    let Paths { client, near, far, .. } = &paths;
    // A router, the hosts towards which its MTU is lowered, and the paths that cross it.
    let hops: [(&Host, &[&Host], &[&str]); 3] = [
        (&c.gateway, &[&c.outside, node1], &["NodePort", "masquerade"]),
        (node1, &[client, near, far, &c.outside], &[""]),
        (node2, &[far, client], &["far ClusterIP"]),
    ];
    for (router, hosts, crossing) in hops {
        hosts.iter().for_each(|host| set_narrow(router, host.addresses, true));
        let crosses = |name: &str| crossing.iter().any(|part| name.contains(part));
        for path in paths.all.iter().filter(|path| crosses(path.name)) {
            for end in [&path.client, &path.backend] {
                end.sh("ip route flush cache; ip -6 route flush cache");
            }
            for dial in path.target.clone().tcp() {
                let what = format!("{} past {} to {dial}", path.name, router.name);
                let options = Options { size: 20_000, timeout: PATIENCE, ..Options::default() };
                let answer = path.client.connect_with(dial, options).and_then(|mut c| c.ask());
                let seen_as = answer.must(&what).source.ip();
                for (end, peer) in [(&path.client, dial.address.ip()), (&path.backend, seen_as)] {
                    let route = end.ip(format!("route get {peer}"));
                    assert!(route.contains("mtu 1280"), "{what}: {} has {route}", end.name);
                }
            }
        }
        hosts.iter().for_each(|host| set_narrow(router, host.addresses, false));
    }
    assert_eq!(leaks.packets(), 0);
}

/// Sends a datagram with a TTL of `hops`, and returns the sender of the ICMP error, which must quote it as sent.
fn trace(client: &Host, dial: Dial, hops: u32) -> IpAddr {
    let (icmp, time_exceeded, addresses_at) =
        if dial.family() == Family::V4 { (1, 11, 12) } else { (58, 3, 8) };
    let tap = Tap::new(client, dial.address.ip(), icmp);
    let connection = client.connect(dial);
    let socket = connection.socket();
    match dial.family() {
        Family::V4 => socket.set_ttl_v4(hops),
        Family::V6 => socket.set_unicast_hops_v6(hops),
    }
    .must("setting the hop limit");
    socket.send(b"trace").must("sending");

    let (sender, error) = tap.next(|message| message[0] == time_exceeded);
    let ends = [socket.local_addr().must("getsockname").as_socket().expect("IP"), dial.address];
    let (addresses, ports) = (ends.map(|e| octets(e.ip())), ends.map(|e| e.port().to_be_bytes()));
    let sent = [addresses.concat(), ports.concat()].concat();
    assert_eq!(error[8 + addresses_at..][..sent.len()], sent, "the quote of {dial}, hop {hops}");
    sender
}

fn ping_traceroute_and_closed_ports_work(c: &Cluster) {
    let [node] = c.nodes();
    let (paths, leaks) = (Paths::between(c, client_near_far(c), 9), leaks(c));
    for path in &paths.all {
        c.probe(&path.client, &path.target).is_refused();
    }
    for (path, dial) in paths.dials(Protocol::Udp) {
        let is_pod = path.client.node_name.is_some();
        let sender = trace(&path.client, dial, if is_pod { 1 } else { 2 });
        if path.name == "masquerade" {
            assert!(node.sh("ip -brief address").contains(&format!(" {sender}/")), "{sender}");
            assert_eq!(trace(&path.client, dial, 2), c.gateway.addresses[dial.family()]);
        } else if path.name.starts_with("far") {
            trace(&path.client, dial, if is_pod { 2 } else { 3 });
        }
    }
    for ip in c.outside.addresses.both() {
        // The 3,000-byte ping is fragmented.
        for (host, size) in [(&*paths.client, 56), (node, 56), (&paths.near, 3000)] {
            let replies = host.sh(format!("ping -n -c 1 -w 20 -s {size} {ip}"));
            assert!(replies.contains(&format!("bytes from {ip}:")), "{replies}");
        }
    }
    assert_eq!(leaks.packets(), 0);
}

fn bridge_neighbours_get_no_redirects(c: &Cluster) {
    let [node] = c.nodes();
    let (paths, neighbour) = (Paths::new(c), c.lan_host("neighbour", 40));
    let kinds = ["icmp type redirect".into(), "icmpv6 type nd-redirect".into()];
    let redirects = [&*paths.client, &paths.near, &neighbour, &c.nodes[1]]
        .map(|host| Counter::new(host, "prerouting", &kinds));
    drop_invalid(node);
    for (filtered, hairpin) in [(true, "on"), (true, "off"), (false, "on"), (false, "off")] {
        filter_bridges(node, filtered);
        for link in [&paths.client, &paths.near].into_iter().flat_map(|pod| &pod.link) {
            node.ip(format!("link set {link} type bridge_slave hairpin {hairpin}"));
        }
        paths.assert_all_work(c);
    }
    // These packets leave the node by the device that they came in on, which prompts an ICMP redirect.
    c.probe(&neighbour, paths.services[1].node_port(node)).reaches(&[&paths.far]);
    assert!(drops(node, "icmp_redirect") > 0, "the node tried to send none");
    assert_eq!(redirects.map(|counter| counter.packets()), [0; 4]);
}
