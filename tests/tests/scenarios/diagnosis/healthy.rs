//! No healthy node gets a finding, and its flows are `delivered` with the source that they really have.

use anyhow::ensure;
use sluice_tests::{Cidrs, Network, Network::*, Service, eventually, json};

use super::{Flow, World, verdicts};
use crate::inspection::ask;
use crate::runner::{Scenario, scenario};

/// A name, a network, a script for the first node, and a change that returns further flows to check.
type Row = (&'static str, Network, &'static str, fn(&World) -> Vec<Flow>);

const NOTHING_ELSE: fn(&World) -> Vec<Flow> = |_| Vec::new();

#[rustfmt::skip]
const ROWS: &[Row] = &[
    ("a_plain_bridge", Bridge, "", NOTHING_ELSE),
    ("a_plain_overlay", Vxlan, "", NOTHING_ELSE),
    ("calicos_nat_outgoing", Routed,
        "ipset create masq hash:net; ipset add masq 10.244.0.0/16; ipset create all hash:net; ipset add all 10.244.0.0/16
        iptables-nft -t nat -A POSTROUTING -m set --match-set masq src -m set ! --match-set all dst -j MASQUERADE",
        NOTHING_ELSE),
    ("chains_that_the_flows_do_not_enter", Routed,
        "ip link add spare type veth peer name spare-peer
        nft 'table inet off { flags dormant; chain through { type filter hook forward priority 0; policy drop; }; }
            table inet edge { chain in { type filter hook ingress device spare priority 0; policy drop; ip protocol tcp drop; }; }'",
        NOTHING_ELSE),
    ("a_restored_mark_leads_the_same_way", Routed,
        "iptables-nft -t mangle -A PREROUTING -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
        ip rule add fwmark 0x80/0x80 lookup main pref 1024",
        NOTHING_ELSE),
    ("calicos_marks_and_reverse_path_filter", Routed,
        "iptables-nft -t raw -A PREROUTING -j MARK --set-xmark 0/0xf0000
        iptables-nft -t raw -A PREROUTING -i veth+ -j MARK --set-xmark 0x40000/0x40000
        iptables-nft -t raw -A PREROUTING -m mark --mark 0x40000/0x40000 -m rpfilter --validmark --invert -j DROP
        iptables-nft -A FORWARD -m conntrack --ctstate INVALID -j DROP
        iptables-nft -A FORWARD -j MARK --set-xmark 0x10000/0x10000
        iptables-nft -A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT; iptables-nft -P FORWARD DROP",
        NOTHING_ELSE),
    ("calicos_ipam_ignores_pod_cidrs", Routed, "", blocks_outside_pod_cidrs),
    ("a_cloud_routes_the_pods", Bridge, "", routed_by_the_gateway),
    ("docker_beside_flannel", Vxlan,
        "iptables-nft -P FORWARD DROP; iptables-nft -N DOCKER-USER; iptables-nft -A DOCKER-USER -j RETURN
        iptables-nft -A FORWARD -j DOCKER-USER; iptables-nft -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
        iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT; iptables-nft -A FORWARD -d 10.244.0.0/16 -j ACCEPT
        iptables-nft -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE",
        NOTHING_ELSE),
    ("a_firewall_that_admits_the_cluster", Bridge,
        "nft 'table inet site {
            chain zone { ip saddr 10.244.0.0/16 accept; ip6 saddr fd00:244::/32 accept; ip daddr 10.244.0.0/16 accept
                ip6 daddr fd00:244::/32 accept; }
            chain rpf { type filter hook prerouting priority 10; meta nfproto ipv4 fib saddr . iif oif missing drop; }
            chain through { type filter hook forward priority 10; policy drop
                ct state vmap { established : accept, related : accept, invalid : drop }
                tcp flags & (syn | ack) != syn ct state new drop; tcp dport 25 reject; meta pkttype multicast drop
                limit rate 5/second counter; jump zone; }; }'",
        NOTHING_ELSE),
    ("a_policy_denies_one_pod", Routed, "", one_pod_denied),
    ("the_other_node_drops_pings_to_its_pods", Vxlan, "", pings_dropped),
    ("the_cni_masquerades_and_no_cidr_is_known", Bridge,
        "iptables-nft -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE
        ip6tables-nft -t nat -A POSTROUTING -s fd00:244::/32 ! -d fd00:244::/32 -j MASQUERADE",
        without_cluster_cidr),
    ("a_local_service_runs_elsewhere", Routed, "", local_service_elsewhere),
];

pub fn all() -> Vec<Scenario> {
    let one = |&row: &Row| {
        let body = move |c: &_| is_seen_to_be_healthy(&World::new(c), row);
        scenario(body).named(format!("diagnosis::healthy::{}", row.0)).on(&[row.1])
    };
    ROWS.iter().map(one).collect()
}

fn is_seen_to_be_healthy(w: &World, (_, _, script, change): Row) {
    w.node.sh(script);
    let usual = [
        w.to_service(),
        w.to_service_by_ipv6(),
        w.to_neighbour(),
        w.out_of_cluster(),
        w.inbound(),
        w.of_host(),
        w.to_node_port(),
    ];
    for flow in change(w).iter().chain(&usual) {
        let (seen, answer) = (w.carries(flow), w.explain(flow));
        assert_eq!(verdicts(&answer), ["delivered"], "{answer}");
        let outcome = &answer["outcomes"][0];
        let names_a_rule = outcome["reason"].as_str().is_some_and(|it| it.contains("MASQUERADE"));
        assert!(
            outcome["source"] == json!(seen) || (outcome["source"].is_null() && names_a_rule),
            "{seen}: {answer}"
        );
    }
    eventually("doctor finds nothing", || {
        let findings = w.doctor();
        ensure!(findings.is_empty(), "{findings:?}");
        Ok(())
    });
    assert!(!w.node.agent.log().contains("PodOutsidePodCIDR"), "{}", w.node.agent.log());
}

fn blocks_outside_pod_cidrs(w: &World) -> Vec<Flow> {
    let block = |number: u8| {
        Cidrs::new([10, 244, 100 + number, 64], 26, [0x244, 0x100 + u16::from(number)], 122)
    };
    let pods = [(w.node, w.other), (w.other, w.node)].map(|(owner, peer)| {
        let block = block(owner.number);
        owner.ip(format!("route add blackhole {}\nroute add blackhole {}", block.v4, block.v6));
        peer.route(block, owner.addresses);
        // A real pod's address reaches the API server well after its block's route is there.
        eventually("the agent has seen the block", || {
            ensure!(ask(owner, "bpf map dump notes")[0]["value"]["routes_by_pod_cidr"] == false);
            Ok(())
        });
        w.c.pod_without_routes(&format!("in-block-{}", owner.number), owner, block.host(2))
    });
    vec![World::flow(&pods[0], pods[1].echo(), true), World::flow(&pods[1], pods[0].echo(), true)]
}

fn routed_by_the_gateway(w: &World) -> Vec<Flow> {
    for (owner, peer) in [(w.node, w.other), (w.other, w.node)] {
        w.c.gateway.route(owner.pod_cidrs(), owner.addresses);
        peer.ip(format!("route del {}\nroute del {}", owner.pod_cidrs().v4, owner.pod_cidrs().v6));
    }
    Vec::new()
}

/// It has the lowest address, so it is the first that `doctor` tries.
fn one_pod_denied(w: &World) -> Vec<Flow> {
    let denied = w.c.pod_at("denied", w.node, w.node.pod_cidrs().host(1));
    let (link, address) = (denied.link.as_ref().unwrap(), denied.addresses.v4);
    w.node.sh(format!(
        "iptables-nft -N POLICY; iptables-nft -A POLICY -j DROP
        iptables-nft -A FORWARD -i {link} -j POLICY; iptables-nft -A FORWARD -d {address} -j POLICY"
    ));
    let flow = World::flow(&denied, w.web.cluster_ip(), true);
    assert!(flow.attempt().is_err());
    assert_eq!(verdicts(&w.explain(&flow)), ["dropped"]);
    Vec::new()
}

fn pings_dropped(w: &World) -> Vec<Flow> {
    w.other.sh("iptables-nft -A FORWARD -p icmp -j DROP; ip6tables-nft -A FORWARD -p icmpv6 --icmpv6-type echo-request -j DROP");
    Vec::new()
}

fn without_cluster_cidr(w: &World) -> Vec<Flow> {
    w.node.agent.omit_flag("--cluster-cidr").restart();
    Vec::new()
}

fn local_service_elsewhere(w: &World) -> Vec<Flow> {
    let local = w
        .c
        .apply(Service::new("local").with_balancer().external_policy("Local").backends(&[&w.far]));
    vec![World::flow(&w.client, local.cluster_ip(), true)]
}
