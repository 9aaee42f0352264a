//! No broken node gets `delivered`, or a clean `doctor`.

use anyhow::ensure;
use sluice_tests::address::pod_cidrs;
use sluice_tests::{Addresses, Cidrs, Network, Network::*, Service, eventually, json};

use super::{Flow, World, verdicts};
use crate::common::switch_off;
use crate::runner::{Scenario, scenario};

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    network: Network,
    fault: Fault,
    /// `explain`'s verdict, and words of its answer.
    verdict: (&'static str, &'static str),
    /// `doctor`'s finding, as `SEVERITY CHECK`.
    finding: &'static str,
}

#[derive(Clone, Copy)]
enum Fault {
    /// Run on the node, it breaks a flow that worked.
    Script(fn(&World) -> Flow, &'static str),
    /// Returns a flow that is broken.
    Other(fn(&World) -> Flow),
}
use Fault::{Other, Script};

const fn row(
    name: &'static str,
    network: Network,
    fault: Fault,
    verdict: (&'static str, &'static str),
    finding: &'static str,
) -> Row {
    Row { name, network, fault, verdict, finding }
}

const HIDDEN: &str = "fault ForeignMasquerade";
const UNROUTED: &str = "fault PodRouteMissing";
const DROPPED: &str = "fault PodTrafficDropped";

#[rustfmt::skip]
const ROWS: &[Row] = &[
    // Pods do not see their client's address.
    row("a_rule_masquerades_all_but_one_address", Routed,
        Script(|w| w.to_service(), "iptables-nft -t nat -A POSTROUTING ! -d 0.0.0.0/32 -j MASQUERADE"),
        ("masqueraded", "! -d 0.0.0.0/32 -j MASQUERADE"), HIDDEN),
    row("an_ipv6_rule_masquerades_pods", Vxlan,
        Script(|w| w.to_service_by_ipv6(), "nft 'table ip6 site { chain out { type nat hook postrouting priority 100; \
            oifname { \"eth0\", \"flannel.1\" } masquerade; }; }'"),
        ("masqueraded", "oifname {"), HIDDEN),
    row("an_ipset_of_pools_lacks_the_other_nodes", Routed,
        Script(|w| w.to_service(), "ipset create masq hash:net; ipset add masq 10.244.0.0/16
            ipset create all hash:net; ipset add all 10.244.1.0/24
            iptables-nft -t nat -A POSTROUTING -m set --match-set masq src -m set ! --match-set all dst -j MASQUERADE"),
        ("masqueraded", "-m set ! --match-set all dst"), HIDDEN),
    row("an_ipset_of_ports_hides_the_source", Routed,
        Script(|w| w.to_service(), "ipset create ports hash:net,port; ipset add ports 10.244.0.0/16,8080
            iptables-nft -t nat -A POSTROUTING -m set --match-set ports dst,dst -j MASQUERADE"),
        ("unknown", "the source is unknown, as a rule that is not sluice's may replace it: iptables-nft"), "warning MasqueradeUnknown"),
    row("the_backends_node_masquerades_into_its_bridge", Bridge,
        Script(|w| w.inbound(), "iptables-nft -t nat -A POSTROUTING ! -s 10.244.1.0/24 -o cni0 -j MASQUERADE"),
        ("masqueraded", "-o cni0 ! -s 10.244.1.0/24 -j MASQUERADE"), HIDDEN),
    row("the_bridge_masquerades_its_own_pods", Bridge,
        Script(|w| w.to_neighbour(), "echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables
            iptables-nft -t nat -A POSTROUTING -s 10.244.1.0/24 -j MASQUERADE"),
        ("masqueraded", "-s 10.244.1.0/24 -j MASQUERADE"), HIDDEN),
    row("a_mark_asks_for_masquerading", Vxlan,
        Script(|w| w.to_service(), "iptables-nft -t mangle -A PREROUTING -i cni0 -j MARK --or-mark 0x4000
            iptables-nft -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE"),
        ("masqueraded", "--mark 0x4000/0x4000"), HIDDEN),
    row("a_verdict_map_leads_to_an_snat", Routed,
        Script(|w| w.to_service(), "nft 'table ip site { chain hide { snat to 100.64.0.11; }; \
            chain out { type nat hook postrouting priority 100; ip saddr vmap { 10.244.0.0/16 : jump hide }; }; }'"),
        ("masqueraded", "site hide snat"), HIDDEN),

    // The host cannot reach a Service.
    row("the_output_chain_drops_pods", Bridge,
        Script(|w| w.of_host(), "iptables-nft -A OUTPUT -p tcp -d 10.244.0.0/16 -j DROP"),
        ("dropped", "-A OUTPUT"), "fault HostTrafficDropped"),
    row("the_input_chain_drops_pods_replies", Vxlan,
        Script(|w| w.of_host(), "iptables-nft -A INPUT -i flannel.1 -p tcp -j DROP"),
        ("dropped", "drops the reply"), "fault HostTrafficDropped"),
    row("the_host_has_no_route_at_all", Routed,
        Script(|w| w.of_host(), "ip route del default; ip route del 10.244.2.0/24"),
        ("unreachable", "no route to the pods of node2"), UNROUTED),
    row("the_socket_programs_are_gone", Bridge, Other(sockets_unhooked),
        ("unknown", "socket programs"), "fault SocketsNotHooked"),

    // Routes miss pods.
    row("only_the_default_route_is_left", Routed,
        Script(|w| w.to_service(), "ip route del 10.244.2.0/24"),
        ("unreachable", "node1 has no route to the pods of node2 in 10.244.2.0/24"), UNROUTED),
    row("only_the_default_route_is_left_for_ipv6", Bridge,
        Script(|w| w.to_service_by_ipv6(), "ip route del fd00:244:2::/64"),
        ("unreachable", "in fd00:244:2::/64"), UNROUTED),
    row("the_route_back_to_the_client_is_gone", Bridge,
        Script(|w| w.inbound(), "ip route del 10.244.2.0/24"),
        ("unreachable", "no route to the pods of node2"), UNROUTED),
    row("a_blackhole_route_takes_the_pods", Routed,
        Script(|w| w.to_service(), "ip route replace blackhole 10.244.2.0/24"),
        ("unreachable", "no route to the pods of node2"), UNROUTED),
    row("the_route_leads_to_a_stranger", Routed,
        Script(|w| w.to_service(), "ip route replace 10.244.2.0/24 via 100.64.0.1"),
        ("unknown", "node2 answers a ping, and those pods do not"), "warning PodsNotAnswering"),
    row("the_route_leads_to_a_router_that_answers", Routed, Other(routed_to_the_gateway),
        ("unknown", "node2 answers a ping, and those pods do not"), "warning PodsNotAnswering"),
    row("a_remote_pod_is_in_no_pod_cidr", Routed, Other(|w| to_remote_pod_at(w, pod_cidrs(9).host(9))),
        ("unreachable", "in 10.244.9.9/32"), UNROUTED),
    row("a_remote_pod_is_in_this_nodes_pod_cidr", Bridge, Other(|w| to_remote_pod_at(w, pod_cidrs(1).host(99))),
        ("unreachable", "go to its own cni0"), UNROUTED),
    row("a_local_pod_is_outside_the_pod_cidr", Routed, Other(from_pod_outside_the_cidr),
        ("unknown", "outside this Node's podCIDR"), "warning PodOutsidePodCIDR"),
    row("the_route_to_a_local_pod_is_gone", Routed,
        Script(|w| w.to_neighbour(), "ip route del 10.244.1.3"),
        ("unreachable", "no route to 10.244.1.3"), UNROUTED),
    row("a_routing_rule_refuses_the_pods", Bridge,
        Script(|w| w.to_service(), "ip route add unreachable 10.244.2.0/24 table 7; ip rule add from 10.244.1.0/25 lookup 7"),
        ("unreachable", "no route to 10.244.2.4"), UNROUTED),
    row("a_mark_selects_a_table_without_the_pods", Routed,
        Script(|w| w.to_service(), "ip route add unreachable default table 7; ip rule add fwmark 7 lookup 7
            nft 'table ip vpn { chain in { type filter hook prerouting priority mangle; iifname \"veth*\" meta mark set 7; }; }'"),
        ("unreachable", "no route to 10.244.2.4"), UNROUTED),
    row("the_reverse_path_filter_refuses_replies", Routed, Other(asymmetric_route),
        ("unknown", "those pods do not"), "warning PodsNotAnswering"),
    row("the_reverse_path_filter_refuses_a_pod", Routed,
        Script(|w| w.to_service(), "ip route add default via 100.64.0.1 table 7; ip rule add from 10.244.2.0/24 lookup 7
            for it in /proc/sys/net/ipv4/conf/veth*/rp_filter; do echo 1 > $it; done"),
        ("dropped", "rp_filter"), "fault SourceRefused"),
    row("the_pods_uplink_has_no_carrier", Routed, Other(unplugged_uplink),
        ("unreachable", "eth1"), "fault LinkDown"),
    row("the_route_is_gone_and_the_node_ignores_pings", Routed, Other(unrouted_and_silent),
        ("unknown", "default route"), "note PodsNotChecked"),

    // A Local Service has no local endpoints.
    row("the_external_policy_meets_another_name", Bridge, Other(|w| misnamed(w, true)),
        ("dropped", r#"its nodeName is \"node1.ec2.internal\", and this Node is \"node1\""#), "fault NodeNameMismatch"),
    row("the_internal_policy_meets_another_name", Routed, Other(|w| misnamed(w, false)),
        ("dropped", "the names differ"), "fault NodeNameMismatch"),
    row("the_balancer_ignores_the_health_check", Vxlan, Other(local_without_a_pod),
        ("dropped", r#"it is \"node2\", not \"node1\""#), "warning NoLocalEndpoints"),

    // The overlay.
    row("the_node_advertises_its_overlay_address", Vxlan, Other(overlay_address),
        ("unknown", "the node's address in the pod network"), "fault OverlayNodeAddress"),
    row("the_overlays_port_is_closed", Vxlan,
        Script(|w| w.to_service(), "iptables-nft -A INPUT -p udp --dport 8472 -j DROP"),
        ("unknown", "those pods do not"), "warning PodsNotAnswering"),
    row("the_overlay_has_forgotten_the_node", Vxlan,
        Script(|w| w.to_service(), "bridge fdb del 02:00:00:00:02:02 dev flannel.1"),
        ("unknown", "those pods do not"), "warning PodsNotAnswering"),
    row("the_overlay_is_down", Vxlan,
        Script(|w| w.to_service(), "ip link set flannel.1 down"),
        ("unreachable", "follow the default route"), UNROUTED),

    // The firewall.
    row("the_forward_policy_is_drop", Bridge,
        Script(|w| w.to_service(), "iptables-nft -P FORWARD DROP"),
        ("dropped", "iptables-nft -t filter -P FORWARD DROP"), DROPPED),
    row("the_last_rule_rejects", Routed,
        Script(|w| w.to_service_by_ipv6(), "nft 'table inet site { chain through { type filter hook forward priority 10; \
            ct state established accept; limit rate 1/second counter; reject with icmpx admin-prohibited; }; }'"),
        ("refused", "site through reject"), DROPPED),
    row("only_first_packets_are_admitted", Routed,
        Script(|w| w.to_service(), "iptables-nft -A FORWARD -m conntrack --ctstate NEW -j ACCEPT; iptables-nft -P FORWARD DROP"),
        ("dropped", "drops the reply"), DROPPED),
    row("the_raw_table_drops_private_sources", Vxlan,
        Script(|w| w.inbound(), "iptables-nft -t raw -A PREROUTING -p tcp -s 10.0.0.0/8 -j DROP"),
        ("dropped", "-t raw -A PREROUTING"), DROPPED),
    row("a_verdict_map_drops_new_flows", Bridge,
        Script(|w| w.to_service(), "nft 'table inet site { chain through { type filter hook forward priority 0; \
            ct state vmap { established : accept, new : drop }; }; }'"),
        ("dropped", "site through vmap"), DROPPED),
    row("a_rule_closes_the_backends_port", Vxlan,
        Script(|w| w.to_service(), "iptables-nft -A FORWARD -p tcp --dport 8080 -j REJECT"),
        ("refused", "--dport 8080 -j REJECT"), "warning PodTrafficDropped"),
    row("only_pods_are_forwarded", Routed,
        Script(|w| w.to_node_port(), "iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT; iptables-nft -P FORWARD DROP
            iptables-nft -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT"),
        ("dropped", "-P FORWARD DROP"), "fault ForwardDropsServices"),
    row("pods_may_not_leave", Bridge,
        Script(|w| w.out_of_cluster(), "iptables-nft -A FORWARD -i cni0 ! -d 10.244.0.0/16 -m conntrack --ctstate NEW -j DROP"),
        ("dropped", "-i cni0"), "warning PodEgressDropped"),
    row("forwarding_is_off", Bridge,
        Script(|w| w.to_service(), "echo 0 > /proc/sys/net/ipv4/ip_forward"),
        ("dropped", "forwarding is off"), "fault ForwardingOff"),

    // sluice itself.
    row("no_cluster_cidr_is_known", Bridge, Other(without_cluster_cidr),
        ("unknown", "neither --cluster-cidr"), "fault NotMasqueraded"),
    row("the_masquerade_file_is_rejected", Routed, Other(with_a_bad_masquerade_file),
        ("unknown", "--masquerade-config"), "fault InvalidMasqueradeConfig"),
    row("a_backend_goes_while_the_agent_is_down", Bridge, Other(stale_backend),
        ("unknown", "the cluster no longer does"), "fault MapsDiffer"),
    row("a_pod_comes_while_the_agent_is_down", Routed, Other(unhooked_pod),
        ("unknown", "lacks sluice's programs"), "fault LinkNotHooked"),
    row("the_programs_are_switched_off", Vxlan, Other(switched_off),
        ("unknown", "not switched on"), "fault NotActive"),
];

pub fn all() -> Vec<Scenario> {
    let one = |&row: &Row| {
        let body = move |c: &_| is_seen_to_be_broken(&World::new(c), row);
        scenario(body).named(format!("diagnosis::broken::{}", row.name)).on(&[row.network])
    };
    ROWS.iter().map(one).collect()
}

fn is_seen_to_be_broken(world: &World, row: Row) {
    let flow = match row.fault {
        Other(change) => change(world),
        Script(flow, script) => {
            let flow = flow(world);
            world.carries(&flow);
            world.node.sh(script);
            flow
        }
    };
    eventually("the flow fails", || {
        ensure!(flow.attempt().is_err());
        Ok(())
    });
    let (answer, (verdict, words)) = (world.explain(&flow), row.verdict);
    assert!(verdicts(&answer) == [verdict] && answer.to_string().contains(words), "{answer}");
    let findings = world.doctor();
    let mut titles =
        findings.iter().map(|it| format!("{} {}", it["severity"], it["check"]).replace('"', ""));
    assert!(titles.any(|title| title == row.finding), "{findings:?}");
}

/// The router has a route onward, so it reports a ping that runs out of hops.
fn routed_to_the_gateway(w: &World) -> Flow {
    w.c.gateway.ip(format!("route add 10.244.2.0/24 via {}", w.c.outside.addresses.v4));
    w.node.ip("route replace 10.244.2.0/24 via 100.64.0.1");
    w.to_service()
}

fn sockets_unhooked(w: &World) -> Flow {
    w.node.agent.kill();
    std::fs::remove_file(w.node.agent.pin_dir().join("links/connect4")).unwrap();
    w.node.ip("route del default");
    w.of_host()
}

fn to_remote_pod_at(w: &World, addresses: Addresses) -> Flow {
    let pod = w.c.pod_without_routes("elsewhere", w.other, addresses);
    World::flow(&w.client, pod.echo(), true)
}

fn from_pod_outside_the_cidr(w: &World) -> Flow {
    let pod = w.c.pod_without_routes("outside-cidr", w.node, pod_cidrs(9).host(9));
    World::flow(&pod, w.far.echo(), true)
}

/// Sends the other node's pods' traffic by a second uplink.
fn route_by_eth1(w: &World) {
    let second = Cidrs::new([192, 0, 2, 0], 24, [0x192, 0], 64);
    let [own, other] = [1, 2].map(|host| second.on_link(second.host(host)));
    w.node.wire(("eth1", own), w.other, ("eth1", other));
    w.node.route(w.other.pod_cidrs(), second.host(2));
    w.carries(&w.to_service());
}

/// The replies come in by the first uplink.
fn asymmetric_route(w: &World) -> Flow {
    route_by_eth1(w);
    w.node.sysctl("ipv4/conf/eth0/rp_filter", 1);
    w.to_service()
}

fn unplugged_uplink(w: &World) -> Flow {
    route_by_eth1(w);
    w.other.ip("link set eth1 down");
    eventually("the link has lost its carrier", || {
        ensure!(
            w.node.ip("link show eth1").contains("state LOWERLAYERDOWN")
                || w.node.ip("link show eth1").contains("state DOWN")
        );
        Ok(())
    });
    w.to_service()
}

fn unrouted_and_silent(w: &World) -> Flow {
    w.other.sysctl("ipv4/icmp_echo_ignore_all", 1);
    w.node.ip("route del 10.244.2.0/24");
    w.to_service()
}

fn misnamed(w: &World, is_external: bool) -> Flow {
    let endpoint = w.near.endpoint().patch(json!({"nodeName": "node1.ec2.internal"}));
    let local = Service::new("local").with_node_ports().endpoints([endpoint]);
    let local = w.c.apply(if is_external {
        local.external_policy("Local")
    } else {
        local.internal_policy("Local")
    });
    w.c.settle();
    match is_external {
        true => World::flow(&w.c.outside, local.node_port(w.node), true),
        false => World::flow(&w.client, local.cluster_ip(), true),
    }
}

fn local_without_a_pod(w: &World) -> Flow {
    let local = w
        .c
        .apply(Service::new("local").with_balancer().external_policy("Local").backends(&[&w.far]));
    w.c.settle();
    World::flow(&w.c.outside, local.node_port(w.node), true)
}

fn overlay_address(w: &World) -> Flow {
    let address = w.node.pod_cidrs().host(0);
    w.c.patch(
        &w.node.json(),
        json!({"status": {"addresses": [{"type": "InternalIP", "address": address.v4}]}}),
    );
    World::flow(&w.c.outside, address.port(w.web.ports[0].node_port), false)
}

/// As after a reboot, so that nothing of the last run's masquerading is left.
fn start_afresh(w: &World) -> Flow {
    w.node.agent.stop();
    w.node.agent.cli(&["cleanup"]);
    w.node.agent.start();
    w.out_of_cluster()
}

fn without_cluster_cidr(w: &World) -> Flow {
    w.node.agent.omit_flag("--cluster-cidr");
    start_afresh(w)
}

fn with_a_bad_masquerade_file(w: &World) -> Flow {
    let file = w.c.directory().join("masquerade.yaml");
    std::fs::write(&file, "nonMasqueradeCIDRs: [nonsense]").unwrap();
    w.node.agent.stop();
    w.node.agent.cli(&["cleanup"]);
    let flag = format!("--masquerade-config={}", file.display());
    w.node.agent.omit_flag("--cluster-cidr").set_flags([flag]).launch();
    w.carries(&w.to_service());
    w.out_of_cluster()
}

fn stale_backend(w: &World) -> Flow {
    w.node.agent.kill();
    w.c.apply(w.web.clone().backends(&[&w.near]));
    w.c.delete_pod(&w.far);
    w.to_service()
}

fn unhooked_pod(w: &World) -> Flow {
    w.node.agent.kill();
    World::flow(&w.c.pod("late", w.node), w.web.cluster_ip(), true)
}

fn switched_off(w: &World) -> Flow {
    w.node.agent.kill();
    switch_off(w.node);
    w.to_service()
}
