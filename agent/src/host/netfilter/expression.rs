//! The expressions of one nftables rule. The numbers are those of `linux/netfilter/nf_tables.h`.

use super::{
    bytes::{Attributes, address, field, span, text},
    rule::{Action, End, MarkChange, Rule, State, Table, Test, Tool},
    xtables,
};
use crate::model::Family;

/// The first and the last of a run of values, in network byte order.
pub type Span = [Vec<u8>; 2];

/// The elements of a set or a map.
#[derive(Clone)]
pub struct Set {
    pub spans: Vec<Span>,
    /// For a verdict map, the verdict of each span.
    pub verdicts: Vec<Action>,
}

/// The type of object that `ct helper set` names.
const HELPER: u32 = 3;
const COUNTER: u32 = 1;

pub fn could_be_iptables(table: &Table) -> bool {
    table.family.is_some() && ["filter", "nat", "mangle", "raw", "security"].contains(&&*table.name)
}

pub fn family(number: u8) -> Option<Family> {
    match i32::from(number) {
        libc::NFPROTO_IPV4 => Some(Family::V4),
        libc::NFPROTO_IPV6 => Some(Family::V6),
        _ => None,
    }
}

/// What an expression has put in a register.
enum Loaded {
    Family,
    EtherType,
    Protocol,
    /// An address and its full length. The expression may have loaded only a prefix of it.
    Address(End, usize),
    Port(End),
    AddressType(End),
    Link(End),
    LinkIndex(End),
    Mark,
    PacketType,
    TcpFlags,
    /// The link that leads to the source, if it is the one that the packet came in on.
    ReversePath,
    State,
    Status,
    Other(String),
}

/// Follows a rule's expressions, in which each test comes right after the load of what it tests.
pub struct Decoder {
    pub rule: Rule,
    family: Option<Family>,
    loaded: Option<Loaded>,
    /// What is loaded comes from conntrack's original tuple, and not from the packet.
    is_original: bool,
    mask: Option<Vec<u8>>,
    /// What is flipped after the mask is applied.
    flip: Vec<u8>,
    /// The constant that is in a register.
    constant: Option<Vec<u8>>,
}

impl Decoder {
    pub fn new(rule: Rule) -> Self {
        let (loaded, mask, flip, constant) = Default::default();
        Self { family: rule.table.family, rule, loaded, is_original: false, mask, flip, constant }
    }

    pub fn step(
        &mut self,
        name: &str,
        data: Attributes<'_>,
        set: &mut impl FnMut(&str) -> Option<Set>,
    ) {
        // iptables gives every rule a counter.
        if matches!(name, "counter" | "match" | "target") && could_be_iptables(&self.rule.table) {
            self.rule.tool = Tool::IptablesNft;
        }
        self.rule.scope.add_expression(name, data, self.family);
        match name {
            "counter" | "log" => {}
            "payload" | "meta" | "fib" | "ct" if data.has(1) => self.load(name, data),
            // A shift, or a second step, is not followed.
            "bitwise" if self.mask.is_some() || !data.has(4) => {
                self.loaded = Some(Loaded::Other(name.into()))
            }
            "bitwise" => {
                (self.mask, self.flip) = (Some(data.value(4).into()), data.value(5).into())
            }
            "cmp" => self.compare(data.number(2), data.value(3)),
            "range" => {
                let span = [data.value(3).into(), data.value(4).into()];
                self.test_spans(Some(vec![span]), data.number(2) == 1);
            }
            "lookup" => {
                // Register 0 holds the verdict.
                if data.has(3) && data.number(3) == 0 {
                    return self.branch(set(&data.text(1)));
                }
                let is_decoded = !matches!(self.loaded, None | Some(Loaded::Other(_)));
                let spans =
                    (is_decoded && !data.has(3)).then(|| Some(set(&data.text(1))?.spans)).flatten();
                self.test_spans(spans, data.number(5) & 1 != 0);
            }
            "match" => {
                xtables::add_match(
                    &mut self.rule,
                    &data.text(1),
                    data.number(2) as u8,
                    data.get(3).0,
                );
            }
            "immediate" if data.number(1) != 0 => {
                (self.loaded, self.constant) = (None, Some(data.value(2).into()))
            }
            "immediate" => self.rule.action = verdict(data.get(2).get(2)),
            "target" => xtables::add_target(&mut self.rule, &data.text(1), data.get(3).0),
            "objref" if data.number(1) == COUNTER => {}
            "objref" if data.number(1) == HELPER => self.rule.action = Action::Helper(data.text(2)),
            "queue" => self.rule.action = Action::Delegate(name.into()),
            "notrack" => self.rule.action = Action::NoTrack,
            "masq" => self.rule.action = Action::Masquerade,
            "nat" if data.number(1) == 0 => self.rule.action = Action::Snat,
            "nat" => self.rule.action = Action::Other("dnat".into()),
            "reject" => self.rule.action = Action::Reject,
            "redir" | "tproxy" | "synproxy" | "fwd" => {
                self.rule.action = Action::Other(name.into())
            }
            "meta" | "ct" | "payload" => self.store(name, data),
            _ => self.rule.require(Test::Other(name.into()), false),
        }
    }

    fn store(&mut self, name: &str, data: Attributes<'_>) {
        const MARK: u32 = 3;
        self.rule.action = Action::Other(format!("{name} set"));
        let change = match (self.loaded.take(), self.mask.take(), self.constant.take()) {
            (None, _, Some(value)) => MarkChange::Set { keep: 0, flip: field(&value, 0) },
            (Some(Loaded::Mark), Some(mask), _) => {
                MarkChange::Set { keep: field(&mask, 0), flip: field(&self.flip, 0) }
            }
            _ => MarkChange::Unknown(u32::MAX),
        };
        if (name, data.number(2)) == ("meta", MARK) {
            let is_first = self.rule.mark_change.is_none();
            self.rule.mark_change =
                Some(if is_first { change } else { MarkChange::Unknown(u32::MAX) });
        }
    }

    fn branch(&mut self, map: Option<Set>) {
        self.rule.action = Action::Delegate("vmap".into());
        self.rule.branches = map.map(|Set { spans, verdicts }| {
            let test = |span| self.within(&[span]).filter(|_| self.mask.is_none());
            let tests =
                spans.into_iter().map(|span| test(span).unwrap_or(Test::Other("key".into())));
            tests.zip(verdicts).collect()
        });
        if self.rule.branches.is_none() {
            self.rule.scope.per_packet = Some("vmap that cannot be read".into());
        }
        self.loaded = None;
    }

    fn load(&mut self, name: &str, data: Attributes<'_>) {
        use End::{Destination, Source};
        use Family::{V4, V6};
        self.is_original = name == "ct" && data.get(3).0 == [0];
        let loaded = match (name, data.number(2), data.number(3), self.family) {
            // Two loads in a row are a concatenation.
            _ if self.loaded.is_some() => Loaded::Other("concatenation".into()),
            ("payload", 1, 9, Some(V4)) | ("payload", 1, 6, Some(V6)) | ("meta", 16, ..) => {
                Loaded::Protocol
            }
            ("payload", 1, 12, Some(V4)) => Loaded::Address(Source, 4),
            ("payload", 1, 16, Some(V4)) => Loaded::Address(Destination, 4),
            ("payload", 1, 8, Some(V6)) => Loaded::Address(Source, 16),
            ("payload", 1, 24, Some(V6)) => Loaded::Address(Destination, 16),
            ("payload", 2, 0, _) if data.number(4) <= 2 => Loaded::Port(Source),
            ("payload", 2, 2, _) => Loaded::Port(Destination),
            ("payload", 2, 13, _) if data.number(4) == 1 => Loaded::TcpFlags,
            ("payload", 0, 12, _) | ("meta", 1, ..) => Loaded::EtherType,
            ("meta", 3, ..) => Loaded::Mark,
            ("meta", 19, ..) => Loaded::PacketType,
            // By the source and the input link, with or without the mark, as a link or as whether there is one.
            ("fib", 1, flags, _) if flags & !(4 | 32) == 1 | 8 => Loaded::ReversePath,
            ("meta", 4, ..) => Loaded::LinkIndex(Source),
            ("meta", 5, ..) => Loaded::LinkIndex(Destination),
            ("meta", 6, ..) => Loaded::Link(Source),
            ("meta", 7, ..) => Loaded::Link(Destination),
            ("meta", 15, ..) => Loaded::Family,
            ("fib", 3, 1, _) => Loaded::AddressType(Source),
            ("fib", 3, 2, _) => Loaded::AddressType(Destination),
            ("ct", 0, ..) => Loaded::State,
            ("ct", 2, ..) => Loaded::Status,
            ("ct", 12, ..) if self.is_original => Loaded::Port(Destination),
            ("ct", 20, ..) if self.is_original => Loaded::Address(Destination, 4),
            ("ct", 22, ..) if self.is_original => Loaded::Address(Destination, 16),
            _ => Loaded::Other(name.into()),
        };
        (self.loaded, self.mask, self.flip) = (Some(loaded), None, Vec::new());
    }

    fn compare(&mut self, operator: u32, value: &[u8]) {
        const NOT_EQUAL: u32 = 1;
        let mask = self.mask.take().unwrap_or_else(|| vec![0xff; value.len()]);
        let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        let test = match &self.loaded {
            _ if !is_zero(&self.flip) => None,
            Some(Loaded::Address(..) | Loaded::Port(_)) if operator > NOT_EQUAL => {
                // The operators are <, <=, > and >=, in that order. < is negated >=, and > is negated <=.
                let (least, greatest) = (vec![0; value.len()], vec![0xff; value.len()]);
                let span = if matches!(operator, 3 | 4) {
                    [least, value.into()]
                } else {
                    [value.into(), greatest]
                };
                return self.test_spans(Some(vec![span]), matches!(operator, 2 | 4));
            }
            _ if operator > NOT_EQUAL => None,
            // `ct state a,b` masks the bits, and tests that the result is not zero.
            Some(loaded @ (Loaded::State | Loaded::Status)) if value == [0; 4] => {
                const DNAT: u32 = 1 << 5;
                let states = match (loaded, field(&mask, 0)) {
                    (Loaded::State, bits) => Some(states(bits)),
                    (_, bits) => (bits == DNAT).then(|| vec![State::Dnat]),
                };
                return self.conclude(states.map(Test::State), operator != NOT_EQUAL);
            }
            Some(Loaded::ReversePath) => {
                return self
                    .conclude(Some(Test::ReversePath), is_zero(value) != (operator == NOT_EQUAL));
            }
            Some(Loaded::PacketType) => {
                let exotic = Test::Exotic("meta pkttype".into());
                return self.conclude(Some(exotic), is_zero(value) != (operator == NOT_EQUAL));
            }
            Some(Loaded::TcpFlags) => {
                Some(Test::TcpFlags { mask: field(&mask, 0), value: field(value, 0) })
            }
            Some(Loaded::Address(_, len)) if value.len() <= *len => {
                span(value, &mask, *len).and_then(|span| self.within(&[span]))
            }
            Some(Loaded::Port(_)) if value.len() <= 2 => {
                span(value, &mask, 2).and_then(|span| self.within(&[span]))
            }
            Some(Loaded::Mark) => {
                Some(Test::Mark { value: field(value, 0), mask: field(&mask, 0) })
            }
            _ => self.equals(value),
        };
        if let Some(Test::Family(family)) = test
            && operator != NOT_EQUAL
        {
            self.family = Some(family);
        }
        self.conclude(test, operator == NOT_EQUAL);
    }

    /// A test that the loaded value is `value`, for the kinds that have no ranges.
    fn equals(&self, value: &[u8]) -> Option<Test> {
        match *self.loaded.as_ref()? {
            Loaded::Protocol => Some(Test::Protocol(field(value, 0))),
            Loaded::Family => family(field(value, 0)).map(Test::Family),
            Loaded::EtherType => Some(match i32::from(u16::from_be(field(value, 0))) {
                libc::ETH_P_IP => Test::Family(Family::V4),
                libc::ETH_P_IPV6 => Test::Family(Family::V6),
                _ => Test::Exotic("ether type".into()),
            }),
            Loaded::Mark => Some(Test::Mark { value: field(value, 0), mask: u32::MAX }),
            Loaded::AddressType(end) => match u8::try_from(field::<u32>(value, 0)).ok()? {
                libc::RTN_LOCAL => Some(Test::Local(end)),
                libc::RTN_UNICAST => None,
                _ => Some(Test::Exotic("fib".into())),
            },
            Loaded::Link(end) => {
                Some(Test::Link { end, name: text(value), is_prefix: !value.contains(&0) })
            }
            Loaded::LinkIndex(end) => {
                let name = nix::net::if_::if_indextoname(field(value, 0)).ok()?;
                Some(Test::Link { end, name: text(name.as_bytes()), is_prefix: false })
                    .filter(|_| !name.is_empty())
            }
            _ => None,
        }
    }

    fn test_spans(&mut self, spans: Option<Vec<Span>>, negated: bool) {
        let test = spans.filter(|_| self.mask.is_none()).and_then(|spans| self.within(&spans));
        self.conclude(test, negated);
    }

    /// A test that the loaded value lies in one of `spans`.
    fn within(&self, spans: &[Span]) -> Option<Test> {
        let port = |bytes: &[u8]| Some(u16::from_be_bytes(bytes.try_into().ok()?));
        match *self.loaded.as_ref()? {
            Loaded::Address(end, _) => {
                let ranges =
                    spans.iter().map(|[first, last]| Some(address(first)?..=address(last)?));
                let ranges = ranges.collect::<Option<_>>()?;
                Some(if self.is_original {
                    Test::OriginalAddress(ranges)
                } else {
                    Test::Address(end, ranges)
                })
            }
            Loaded::Port(end) => {
                let ranges = spans.iter().map(|[first, last]| Some(port(first)?..=port(last)?));
                let ranges = ranges.collect::<Option<_>>()?;
                Some(if self.is_original {
                    Test::OriginalPort(ranges)
                } else {
                    Test::Port(end, ranges)
                })
            }
            Loaded::State => {
                let bits = spans.iter().fold(0, |bits, [first, _]| bits | field::<u32>(first, 0));
                Some(Test::State(states(bits)))
            }
            _ => {
                let single = |[first, last]: &Span| self.equals(first).filter(|_| first == last);
                spans.iter().map(single).collect::<Option<_>>().map(Test::Any)
            }
        }
    }

    fn conclude(&mut self, test: Option<Test>, negated: bool) {
        match (test, self.loaded.take()) {
            (Some(test), _) => self.rule.require(test, negated),
            (None, Some(Loaded::Other(name))) => self.rule.require(Test::Other(name), false),
            (None, _) => self.rule.require(Test::Other("test".into()), false),
        }
    }
}

fn states(bits: u32) -> Vec<State> {
    State::from_mask(bits, &[(1 << 6, State::Untracked)])
}

pub fn verdict(verdict: Attributes<'_>) -> Action {
    match verdict.number(1) as i32 {
        libc::NF_DROP => Action::Drop,
        libc::NF_ACCEPT => Action::Accept,
        libc::NFT_JUMP => Action::Jump(verdict.text(2)),
        libc::NFT_GOTO => Action::Goto(verdict.text(2)),
        libc::NFT_RETURN => Action::Return,
        _ => Action::Continue,
    }
}
