//! A decoded rule, in one form for iptables and nftables.

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;

use super::scope::Scope;
use crate::model::Family;

/// The tool that wrote a rule, which decides the syntax that it is shown in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    IptablesLegacy,
    IptablesNft,
    Nft,
}

/// Where a table's chains are called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Ip,
    Bridge,
    Device,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table {
    pub is_legacy: bool,
    pub layer: Layer,
    /// `None` for an `inet` table, which serves both families.
    pub family: Option<Family>,
    pub name: String,
}

/// In the order of the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub(super) const ALL: [Self; 5] =
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];
}

/// A chain that the kernel calls, as opposed to one that rules jump to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub hook: Hook,
    pub is_nat: bool,
    pub priority: i32,
}

impl BaseChain {
    /// When it runs among its hook's chains. All nat chains run where the kernel translates, whatever their priority.
    pub(super) fn order(self) -> (i32, i32) {
        let place = match self.hook {
            _ if !self.is_nat => self.priority,
            Hook::Prerouting | Hook::Output => DNAT_PRIORITY,
            _ => SNAT_PRIORITY,
        };
        (place, self.priority)
    }
}

pub(super) const DNAT_PRIORITY: i32 = -100;
const SNAT_PRIORITY: i32 = 100;

/// What a rule does to the packet's mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkChange {
    /// It becomes `mark & keep ^ flip`.
    Set { keep: u32, flip: u32 },
    /// These bits come from elsewhere.
    Unknown(u32),
}

/// Displays as the command that would add it.
#[derive(Clone, Debug)]
pub struct Rule {
    pub tool: Tool,
    pub table: Table,
    pub chain: String,
    pub base: Option<BaseChain>,
    /// It stands for its base chain's policy. Only a policy that drops is listed.
    pub is_policy: bool,
    /// Its place in the chain, counted from 1.
    pub position: usize,
    /// The rule's nftables handle, which `nft delete rule` takes.
    pub handle: u64,
    pub conditions: Vec<Condition>,
    pub action: Action,
    /// The entries of its verdict map, if that could be read.
    pub branches: Option<Vec<(Test, Action)>>,
    pub mark_change: Option<MarkChange>,
    pub scope: Scope,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub test: Test,
    pub negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    Family(Family),
    Protocol(u8),
    Address(End, Vec<RangeInclusive<IpAddr>>),
    Port(End, Vec<RangeInclusive<u16>>),
    /// The address is one of the node's.
    Local(End),
    /// The input interface for `End::Source`, and the output interface for `End::Destination`.
    Link {
        end: End,
        name: String,
        is_prefix: bool,
    },
    Mark {
        value: u32,
        mask: u32,
    },
    /// Conntrack gives the packet one of these states.
    State(Vec<State>),
    /// The destination that the flow had before any NAT.
    OriginalAddress(Vec<RangeInclusive<IpAddr>>),
    OriginalPort(Vec<RangeInclusive<u16>>),
    /// The address is in an ipset.
    Set {
        end: End,
        index: u16,
        name: String,
        /// `None` if the set holds more than addresses, or could not be read.
        members: Option<Arc<BTreeSet<IpNet>>>,
    },
    TcpFlags {
        mask: u8,
        value: u8,
    },
    /// The route to the source leaves by the link that the packet came in on.
    ReversePath,
    /// One of these holds.
    Any(Vec<Test>),
    /// It asks for what no plain unicast packet has, such as a multicast address. This is its name.
    Exotic(String),
    /// Not decoded; this is its name.
    Other(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Invalid,
    Established,
    Related,
    New,
    Untracked,
    Snat,
    Dnat,
}

impl State {
    /// The bits that iptables and nftables share.
    const COMMON: [(u32, Self); 4] =
        [(1, Self::Invalid), (2, Self::Established), (4, Self::Related), (8, Self::New)];

    /// The states in `mask`. `others` gives the bits that differ between the backends.
    pub(super) fn from_mask(mask: u32, others: &[(u32, Self)]) -> Vec<Self> {
        let bits = Self::COMMON.iter().chain(others);
        bits.filter(|(bit, _)| mask & bit != 0).map(|&(_, state)| state).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Continue,
    Accept,
    Drop,
    Reject,
    Return,
    Jump(String),
    Goto(String),
    Masquerade,
    Snat,
    /// Keeps conntrack from tracking the packet.
    NoTrack,
    /// Assigns the conntrack helper of this name.
    Helper(String),
    /// The verdict comes from a map or from a program in user space. This is the mechanism's name.
    Delegate(String),
    /// Not decoded; this is its name.
    Other(String),
}

impl Rule {
    pub(super) fn new(tool: Tool, table: &Table, chain: &str) -> Self {
        Self {
            tool,
            table: table.clone(),
            chain: chain.into(),
            base: None,
            is_policy: false,
            position: 0,
            handle: 0,
            conditions: Vec::new(),
            action: Action::Continue,
            branches: None,
            mark_change: None,
            scope: Scope::default(),
            comment: None,
        }
    }

    pub(super) fn drop_policy(tool: Tool, table: &Table, chain: &str, base: BaseChain) -> Self {
        let rule = Self::new(tool, table, chain);
        Self { base: Some(base), is_policy: true, action: Action::Drop, ..rule }
    }

    pub(super) fn require(&mut self, test: Test, negated: bool) {
        self.conditions.push(Condition { test, negated });
    }

    /// Whether kube-proxy wrote it, in any mode. The kubelet and kube-router have `KUBE-` chains too.
    pub fn is_kube_proxys(&self) -> bool {
        const CHAINS: [&str; 12] = [
            "KUBE-SERVICES",
            "KUBE-EXTERNAL-SERVICES",
            "KUBE-NODEPORTS",
            "KUBE-NODE-PORT",
            "KUBE-LOAD-BALANCER",
            "KUBE-FORWARD",
            "KUBE-PROXY-FIREWALL",
            "KUBE-SVC-",
            "KUBE-SVL-",
            "KUBE-SEP-",
            "KUBE-EXT-",
            "KUBE-FW-",
        ];
        let is_its = |chain: &str| CHAINS.iter().any(|start| chain.starts_with(start));
        self.table.name == "kube-proxy"
            || is_its(&self.chain)
            || matches!(&self.action, Action::Jump(chain) if is_its(chain))
    }

    /// The chains that its verdict map leads to.
    pub(super) fn mapped_chains(&self) -> impl Iterator<Item = &str> {
        self.branches.iter().flatten().filter_map(|(_, action)| match action {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain.as_str()),
            _ => None,
        })
    }

    /// The tests of the conditions that are not negated.
    pub fn demands(&self) -> impl Iterator<Item = &Test> {
        self.conditions.iter().filter(|condition| !condition.negated).map(|c| &c.test)
    }
}
