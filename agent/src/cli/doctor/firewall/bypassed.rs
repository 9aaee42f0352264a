//! Rules that name a NodePort, an externalIP or a balancer's address, where netfilter does not get to see it.

use std::{io, net::IpAddr, ops::RangeInclusive};

use sluice_ebpf::{Balancing, Endpoint, Frontend, FrontendFlags, Options, Proto};

use super::super::finding::{
    Finding,
    Severity::{Fault, Warning},
};
use crate::{
    cli::{state::frontend_type, view::View},
    host::netfilter::{Action, Chains, End, Hook, Rule, Test},
    model::Family,
    plan::engine::HandOff,
};

/// A rule for more ports or addresses than this is not about a Service. The NodePort range has 2768.
const WIDEST: u128 = 4096;

/// Adds the nat chain and the conntrack rule without which netfilter translates nothing.
const ENABLE_NAT: &str = "nft 'table inet enable-nat { chain out { type nat hook postrouting priority 120; ct state new counter; }; }'";

/// The flows that a rule is there for.
#[derive(Clone, Copy)]
enum Audience {
    Outside,
    Pods,
    Host,
    /// Any, but the rule is in a nat chain.
    NatChain,
}

pub fn check(view: &View, chains: &Chains<'_>) -> io::Result<Vec<Finding>> {
    let mut frontends = view.state.maps.frontends.entries()?;
    frontends.retain(|(_, frontend)| !frontend.flags.contains(FrontendFlags::CLUSTER_IP));
    frontends.sort_by_key(|(key, _)| (key.socket_addr(), key.proto));
    let mut findings = Vec::new();
    for (rule, audience) in rules_with_a_destination(view, chains) {
        let mut named = frontends.iter().filter(|(key, frontend)| names(view, rule, key, frontend));
        let Some(((key, frontend), (cause, fix))) =
            named.find_map(|named| Some((named, why_unseen(view, audience, &named.0)?)))
        else {
            let mut named = frontends.iter().filter(|(key, frontend)| {
                frontend.balancing.contains(Balancing::FORWARD) && names(view, rule, key, frontend)
            });
            findings.extend(named.next().map(|(key, frontend)| {
                let problem = format!(
                    "a rule matches the {} {key:?} of {}, but flows that this node forwards in the tunnel meet only the \
                     rules of their backend's node",
                    frontend_type(frontend.flags),
                    view.state.name(frontend.port)
                );
                let fix = "see that every node has the rule, or use --nodeport-source-ranges or loadBalancerSourceRanges";
                Finding::new(Warning, "FirewallRuleNotOnPath", problem, fix).quoting(rule)
            }));
            continue;
        };
        let severity =
            if matches!(rule.action, Action::Drop | Action::Reject) { Fault } else { Warning };
        let problem = format!(
            "a rule matches the {} {key:?} of {}, but does not apply: {cause}",
            frontend_type(frontend.flags),
            view.state.name(frontend.port)
        );
        findings.push(Finding::new(severity, "FirewallRuleBypassed", problem, fix).quoting(rule));
    }
    Ok(findings)
}

fn rules_with_a_destination<'a>(view: &View, chains: &Chains<'a>) -> Vec<(&'a Rule, Audience)> {
    let is_destination = |test: &Test| {
        use Test::{Address, OriginalAddress, OriginalPort, Port};
        matches!(
            test,
            Address(End::Destination, _)
                | Port(End::Destination, _)
                | OriginalAddress(_)
                | OriginalPort(_)
        )
    };
    let is_pods = |range: &RangeInclusive<IpAddr>| {
        view.notes
            .cluster_cidrs
            .iter()
            .any(|pods| pods.contains(range.start()) && pods.contains(range.end()))
    };
    let selects_pods = |test: &Test| matches!(test, Test::Address(End::Source, ranges) if ranges.iter().all(is_pods));
    // A chain that several hooks reach is judged by the first of these.
    let places = [
        (chains.reachable(|base| base.is_nat), Audience::NatChain),
        (chains.reachable(|base| base.hook != Hook::Output), Audience::Outside),
        (chains.reachable(|base| base.hook == Hook::Output), Audience::Host),
    ];
    let mut rules = Vec::from_iter(places.into_iter().flat_map(|(rules, audience)| {
        rules.into_iter().map(move |rule| match audience {
            Audience::Outside if rule.demands().any(selects_pods) => (rule, Audience::Pods),
            _ => (rule, audience),
        })
    }));
    rules.retain(|(rule, _)| {
        !rule.is_kube_proxys()
            && rule.action != Action::Continue
            && rule.demands().any(is_destination)
    });
    rules.sort_by_key(|(rule, _)| std::ptr::from_ref(*rule));
    rules.dedup_by_key(|(rule, _)| std::ptr::from_ref(*rule));
    rules
}

/// Why the rule never sees these flows to the frontend, and the remedy. `None` if it sees them.
fn why_unseen(view: &View, audience: Audience, frontend: &Endpoint) -> Option<(String, String)> {
    const BY_RANGES: &str = "use --nodeport-source-ranges or loadBalancerSourceRanges";
    let family = Family::of(frontend.addr.ip());
    let why_not = view.why_not_handed_off(family, frontend.proto);
    let options = view.state.config.options;
    let is_by_socket = frontend.proto == Proto::TCP
        && options.intersects(Options::LISTED_POD_SOCKETS | Options::ALL_POD_SOCKETS);
    Some(match audience {
        Audience::Outside => (
            format!("sluice translates such packets before netfilter sees them, since {}", why_not?),
            match view.notes.hand_offs.get(&family) {
                Some(HandOff::Idle | HandOff::Paused) => format!(
                    "run `{ENABLE_NAT}`, which changes no packet, and add the same to the firewall's configuration; \
                     or {BY_RANGES}"
                ),
                Some(HandOff::Unwanted { .. }) => format!("set --nat-engine=auto, or {BY_RANGES}"),
                _ => BY_RANGES.into(),
            },
        ),
        Audience::Pods if why_not.is_none() && options.contains(Options::HAND_OFF_PODS) && !is_by_socket => return None,
        Audience::Pods => (
            "sluice translates pods' flows before netfilter sees them".into(),
            "set --nat-engine=conntrack and --pod-socket-lb=off, or match the backends' addresses".into(),
        ),
        Audience::Host => (
            "sluice translates the host's sockets before they send a packet".into(),
            format!("match the backends' addresses, or {BY_RANGES}"),
        ),
        Audience::NatChain => (
            "sluice has translated such flows before any nat chain runs".into(),
            "change the rule's or the Service's address or port, or list the address in --exempt-addresses".into(),
        ),
    })
}

fn width(range: &RangeInclusive<IpAddr>) -> u128 {
    let number = |address: &IpAddr| match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    };
    number(range.end()).saturating_sub(number(range.start()))
}

/// Whether the rule would match the frontend's packets, and singles them out.
fn names(view: &View, rule: &Rule, key: &Endpoint, frontend: &Frontend) -> bool {
    let (address, port) = (key.addr.ip(), key.port.number());
    let (family, is_node_port) =
        (Family::of(address), frontend.flags.contains(FrontendFlags::NODE_PORT));
    let (mut names_address, mut names_port) = (false, false);
    let matches = rule.demands().all(|test| match test {
        Test::Family(other) => *other == family,
        Test::Protocol(number) => *number == key.proto.0,
        Test::Port(End::Destination, ranges) | Test::OriginalPort(ranges) => {
            let range = ranges.iter().find(|range| range.contains(&port));
            names_port |=
                range.is_some_and(|range| u128::from(range.end() - range.start()) < WIDEST);
            range.is_some()
        }
        Test::Address(End::Destination, ranges) | Test::OriginalAddress(ranges) if is_node_port => {
            view.kernel
                .all_addresses()
                .any(|(_, own)| ranges.iter().any(|range| range.contains(&own.addr)))
        }
        Test::Address(End::Destination, ranges) | Test::OriginalAddress(ranges) => {
            let range = ranges.iter().find(|range| range.contains(&address));
            names_address |= range.is_some_and(|range| width(range) < WIDEST);
            range.is_some()
        }
        _ => true,
    });
    // The node's own addresses have other uses, so there only the port can single a Service out.
    matches
        && rule.table.family.is_none_or(|other| other == family)
        && if is_node_port || view.is_hosts(address) { names_port } else { names_address }
}
