//! Checks of the packets that the programs route themselves: the tunnel's, and the host's that no socket hook saw.

use std::{collections::HashSet, io, thread, time::Duration};

use sluice_ebpf::{Balancing, Event, Membership};

use super::{
    finding::{
        Finding,
        Severity::{Note, Warning},
    },
    traffic::elsewhere,
};
use crate::{
    cli::view::View,
    host::stack::{Flow, Kind, Stack},
    model::Family,
};

/// Long enough for a client to repeat its SYN.
const WATCH: Duration = Duration::from_millis(1200);

pub(super) fn check(view: &View) -> io::Result<Vec<Finding>> {
    Ok([dropped(view)?, unanswerable_clients(view)?].concat())
}

/// The counters never go down, so only one that is rising is a warning.
fn dropped(view: &View) -> io::Result<Vec<Finding>> {
    const COUNTERS: [(Event, &str, &str); 2] = [
        (
            Event::NoRoute,
            "HostPacketsNotRouted",
            "that a tunnel or another sender past the socket hooks sent to a Service had no route to their backend",
        ),
        (
            Event::TunnelNoRoute,
            "TunnelPacketsNotRouted",
            "of Services that use the tunnel had no route to the other node or to their client",
        ),
    ];
    const FIX: &str = "`sluice trace --drops` shows the packets; add routes that depend on no mark, and leave forwarding on for lo";
    let mut findings = Vec::new();
    for (event, check, what) in COUNTERS {
        let before = view.state.maps.count(event)?;
        if before == 0 {
            continue;
        }
        thread::sleep(WATCH);
        findings.push(match view.state.maps.count(event)? {
            now if now > before => {
                Finding::new(Warning, check, format!("{now} packets {what}"), FIX)
            }
            _ => Finding::new(Note, check, format!("{before} earlier packets {what}"), FIX),
        });
    }
    Ok(findings)
}

/// Under `snat` a backend answers the first node. With the tunnel its node needs a way to the client.
fn unanswerable_clients(view: &View) -> io::Result<Vec<Finding>> {
    let maps = &view.state.maps;
    let frontends = maps.frontends.entries()?.into_iter().map(|(_, frontend)| frontend);
    let forwarded = frontends.filter(|frontend| frontend.balancing.contains(Balancing::FORWARD));
    let ports = HashSet::<_>::from_iter(forwarded.map(|frontend| frontend.port));
    let mut local = if ports.is_empty() { Vec::new() } else { maps.members.entries()? };
    local.retain(|(key, member)| ports.contains(&key.port) && !member.contains(Membership::REMOTE));
    local.sort_by_key(|(key, _)| (key.backend.socket_addr(), key.backend.proto));

    let (stack, mut findings) = (Stack::new(&view.kernel, &view.rules), Vec::new());
    for family in Family::ALL {
        let member = local.iter().find(|(key, _)| Family::of(key.backend.addr.ip()) == family);
        let (Some((key, _)), Some(link)) = (member, view.node_link(family)) else { continue };
        let flow = Flow {
            source: Some(elsewhere(family)),
            came_by: Some(link),
            destination: key.backend.socket_addr(),
            protocol: key.backend.proto.0,
            handed_off: None,
            is_direct: false,
        };
        let Some(obstacle) = stack.follow(&flow)?.obstacle else { continue };
        let fix = match obstacle.kind {
            Kind::NoRoute(_) | Kind::ReversePath(..)
                if view.link_to(elsewhere(family)).is_none() =>
            {
                "unless its clients have routes here, add a default route or use forwarding snat"
                    .into()
            }
            Kind::ReversePath(_, link) => format!("set the rp_filter of {link} to 2"),
            _ => continue,
        };
        let problem = format!(
            "{} uses the tunnel, and its backend here cannot serve an outside client: {obstacle}",
            view.state.name(key.port)
        );
        findings.push(Finding::new(Warning, "TunnelClientsNotRouted", problem, fix));
    }
    Ok(findings)
}
