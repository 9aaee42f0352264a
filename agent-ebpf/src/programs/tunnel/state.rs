//! What both ends of the tunnel look up.

use sluice_ebpf::{Config, Event, Flow, FlowKey, Port, Tuple};

use crate::{
    flows::table,
    kernel::{Map, Shared, Skb, Verdict, single},
    maps, observe,
    packet::Packet,
};

/// `None` until some Service has asked for the tunnel.
#[inline(always)]
pub fn port() -> Option<Port> {
    single(&maps::tunnel).map(|settings| settings.get().port).filter(|port| port.0 != 0)
}

/// Whether a packet without a flow at egress is a request that conntrack has failed to translate. One from the tunnel may
/// be addressed to another node's NodePort, and would go round in circles.
#[inline(always)]
pub fn is_untranslated(skb: Skb, packet: &Packet, config: &Config) -> bool {
    packet.flow.key.0 == 0
        && skb.ingress_ifindex() != 0
        && !config.is_in_pod_range(&packet.tuple().src)
        && port().is_some()
        && table::has_alias(packet.tuple())
}

/// The record that the tuple at ingress leads to, and its key.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<(FlowKey, Shared<Flow>)> {
    let key = maps::flow_aliases.at(&maps::secret()?.alias_key(tuple))?.get().flow;
    Some((key, maps::flows.at(&key)?))
}

/// The verdict that a step has left in `packet.tunnel`, or a drop if it failed.
#[inline(always)]
pub fn conclude(skb: Skb, packet: &mut Packet, result: Result<(), Event>) -> Verdict {
    let Err(reason) = result else { return packet.tunnel.verdict };
    let reason = if reason == Event::NoRoute { Event::TunnelNoRoute } else { reason };
    observe::note_packet(skb, packet, reason);
    Verdict::DROP
}
