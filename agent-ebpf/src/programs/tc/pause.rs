//! The moment in which connections are neither the programs' nor conntrack's. An untranslated segment would be
//! answered with a reset, and a dropped one is sent again.

use sluice_ebpf::{Direction, Hook, Proto};

use crate::{
    flows::table,
    kernel::{Skb, Verdict},
    packet::{Framing, Packet, Shape, parse},
};

#[inline(always)]
pub fn handle(skb: Skb, packet: &mut Packet, hook: Hook, framing: Framing) -> Verdict {
    let is_held = parse::packet(skb, packet, hook.direction(), framing)
        && packet.tuple().proto == Proto::TCP
        && matches!(packet.headers.shape, Shape::Continuing)
        && (table::find_routed(packet.tuple()).is_some()
            || (hook.direction() == Direction::INGRESS && table::has_alias(packet.tuple())));
    if is_held { Verdict::DROP } else { Verdict::NEXT }
}
