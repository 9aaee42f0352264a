//! iptables' matches and targets, which have the same form in both of its backends.

use super::{
    bytes::{address, field, span, text},
    rule::{Action, End, MarkChange, Rule, State, Test},
};
use crate::model::Family;

const ENDS: [End; 2] = [End::Source, End::Destination];

/// `data` is the match's struct from `linux/netfilter/xt_NAME.h`.
pub fn add_match(rule: &mut Rule, name: &str, revision: u8, data: &[u8]) {
    let byte = |at| field::<u8>(data, at);
    rule.scope.add_match(name, revision, data);
    match (name, revision) {
        ("comment", _) => rule.comment = Some(text(data)),
        ("tcp" | "udp", _) => {
            let inverted = byte(if name == "tcp" { 11 } else { 8 });
            for (index, end) in ENDS.into_iter().enumerate() {
                let [first, last] = field::<[u16; 2]>(data, 4 * index);
                if (first, last) != (0, u16::MAX) {
                    rule.require(Test::Port(end, vec![first..=last]), inverted >> index & 1 != 0);
                }
            }
            if name == "tcp" && byte(8) != 0 {
                rule.require(Test::Other(name.into()), false);
            }
            if name == "tcp" && byte(9) != 0 {
                rule.require(Test::TcpFlags { mask: byte(9), value: byte(10) }, inverted & 4 != 0);
            }
        }
        ("multiport", 1) if byte(0) < 2 => {
            let (ports, starts_range) = (field::<[u16; 15]>(data, 2), field::<[u8; 15]>(data, 32));
            let mut ports = ports.into_iter().zip(starts_range).take(byte(1).into());
            let ranges = std::iter::from_fn(|| {
                let (first, starts_range) = ports.next()?;
                Some(first..=if starts_range == 0 { first } else { ports.next()?.0 })
            });
            rule.require(Test::Port(ENDS[usize::from(byte(0))], ranges.collect()), byte(47) != 0);
        }
        // Unless `--limit-iface-in` or `--limit-iface-out` is given.
        ("addrtype", 1) if field::<u32>(data, 4) & 0xc == 0 => {
            const UNICAST: u16 = 1 << 1;
            const LOCAL: u16 = 1 << 2;
            for (index, end) in ENDS.into_iter().enumerate() {
                let negated = field::<u32>(data, 4) >> index & 1 != 0;
                match field::<u16>(data, 2 * index) {
                    0 => {}
                    LOCAL => rule.require(Test::Local(end), negated),
                    types if types & (UNICAST | LOCAL) == 0 => {
                        rule.require(Test::Exotic(name.into()), negated)
                    }
                    _ => rule.require(Test::Other(name.into()), false),
                }
            }
        }
        ("set", 1..) if byte(2) == 1 => {
            const INVERTED: u8 = 1;
            const SOURCE: u8 = 1 << 1;
            let end = if byte(3) & SOURCE != 0 { End::Source } else { End::Destination };
            let set = Test::Set { end, index: field(data, 0), name: "...".into(), members: None };
            rule.require(set, byte(3) & INVERTED != 0);
        }
        ("rpfilter", _) if byte(0) & 1 == 0 => rule.require(Test::ReversePath, byte(0) & 8 != 0),
        ("pkttype", _) if byte(0) != 0 => rule.require(Test::Exotic(name.into()), byte(4) != 0),
        // Without the header these never match, whatever they invert.
        ("rt" | "frag" | "hbh" | "dst", _) => rule.require(Test::Exotic(name.into()), false),
        ("mark", 1) => {
            rule.require(Test::Mark { value: field(data, 0), mask: field(data, 4) }, byte(8) != 0);
        }
        ("conntrack", 3) => add_conntrack(rule, data),
        _ => rule.require(Test::Other(name.into()), false),
    }
}

/// `data` is an `xt_conntrack_mtinfo3`.
fn add_conntrack(rule: &mut Rule, data: &[u8]) {
    const STATE: u16 = 1;
    const ORIGINAL_ADDRESS: u16 = 1 << 3;
    const ORIGINAL_PORT: u16 = 1 << 9;
    /// Only says that the rule was written with `-m state`.
    const ALIAS: u16 = 1 << 13;
    const STATES: [(u32, State); 3] =
        [(1 << 6, State::Snat), (1 << 7, State::Dnat), (1 << 8, State::Untracked)];

    let number = |at| field::<u16>(data, at);
    let (given, inverted) = (number(146), number(148));
    let len = if rule.table.family == Some(Family::V6) { 16 } else { 4 };
    let addresses = span(&field::<[u8; 16]>(data, 32), &field::<[u8; 16]>(data, 48), len)
        .and_then(|[first, last]| Some(address(&first)?..=address(&last)?));
    let tests = [
        (STATE, Some(Test::State(State::from_mask(number(150).into(), &STATES)))),
        (ORIGINAL_ADDRESS, addresses.map(|range| Test::OriginalAddress(vec![range]))),
        (ORIGINAL_PORT, Some(Test::OriginalPort(vec![number(140)..=number(156)]))),
    ];
    let mut undecoded = given & !ALIAS;
    for (bit, test) in tests {
        if let Some(test) = test.filter(|_| given & bit != 0) {
            rule.require(test, inverted & bit != 0);
            undecoded &= !bit;
        }
    }
    if undecoded != 0 {
        rule.require(Test::Other("conntrack".into()), false);
    }
}

/// `data` is the target's struct.
pub fn add_target(rule: &mut Rule, name: &str, data: &[u8]) {
    const RESTORE: u8 = 2;
    rule.scope.add_target(name, data);
    rule.action = action(name, data);
    rule.mark_change = match name {
        "MARK" => Some(MarkChange::Set { keep: !field::<u32>(data, 4), flip: field(data, 0) }),
        // The mode follows three numbers, and in revision 2 two bytes more.
        "CONNMARK" if [12, 14].iter().any(|&at| field::<u8>(data, at) == RESTORE) => {
            Some(MarkChange::Unknown(field::<u32>(data, 4) | field::<u32>(data, 8)))
        }
        "HMARK" => Some(MarkChange::Unknown(u32::MAX)),
        _ => None,
    };
}

fn action(name: &str, data: &[u8]) -> Action {
    // Where `xt_ct_target_info` has the helper's name.
    let helper = || text(&field::<[u8; 16]>(data, 12));
    match name {
        "CT" if !helper().is_empty() => Action::Helper(helper()),
        "CT" if field::<u16>(data, 0) & 1 != 0 => Action::NoTrack,
        "NOTRACK" => Action::NoTrack,
        "NFQUEUE" => Action::Delegate(name.into()),
        "MASQUERADE" => Action::Masquerade,
        "SNAT" => Action::Snat,
        "REJECT" => Action::Reject,
        _ => Action::Other(name.into()),
    }
}
