//! Walks an imaginary packet through the chains. Where a test cannot be decided, it goes both ways.

use std::{collections::BTreeSet, iter::successors};

use super::{
    chains::{ChainName, Chains, DEEPEST},
    packet::{Labels, Packet, Step},
    rule::{Action, DNAT_PRIORITY, Hook, MarkChange, Rule},
};

/// Rules that one walk may visit. Undecided jumps multiply, and past this its result is not known.
const MOST_VISITS: usize = 200_000;

/// Targets that leave a packet on its way. Of any other that is not decoded, nothing is assumed.
const HARMLESS: [&str; 21] = [
    "AUDIT",
    "CHECKSUM",
    "CLASSIFY",
    "CONNMARK",
    "CONNSECMARK",
    "CT",
    "DSCP",
    "ECN",
    "HMARK",
    "LOG",
    "MARK",
    "NFLOG",
    "RATEEST",
    "SECMARK",
    "SET",
    "TCPMSS",
    "TEE",
    "TOS",
    "TRACE",
    "ct set",
    "meta set",
];

#[derive(Clone, Copy)]
pub struct Cause<'a> {
    pub rule: &'a Rule,
    /// The rule's own, or that of an entry in its verdict map.
    pub action: &'a Action,
    /// The last rule on the way to it that may or may not match.
    pub doubt: Option<&'a Rule>,
    /// The way to it has a test that is about particular pods or hosts.
    pub is_targeted: bool,
}

#[derive(Clone, Copy)]
pub enum Effect<'a> {
    None,
    Certain(Cause<'a>),
    Possible(Cause<'a>),
}

/// One way that the packet may have come so far.
#[derive(Clone, Copy, Default)]
struct Course<'a> {
    labels: Labels,
    snat: Option<Cause<'a>>,
    doubt: Option<&'a Rule>,
    is_targeted: bool,
}

impl<'a> Course<'a> {
    fn cause(&self, rule: &'a Rule) -> Cause<'a> {
        Cause { rule, action: &rule.action, doubt: self.doubt, is_targeted: self.is_targeted }
    }

    /// Whether later rules treat the two alike.
    fn is_like(&self, other: &Self) -> bool {
        self.labels == other.labels && self.snat.is_some() == other.snat.is_some()
    }
}

fn merge<'a>(courses: &mut Vec<Course<'a>>, more: impl IntoIterator<Item = Course<'a>>) {
    for course in more {
        if !courses.iter().any(|known| known.is_like(&course)) {
            courses.push(course);
        }
    }
}

/// One packet's way through a node's hooks.
pub struct Walk<'a, 'c> {
    chains: &'c Chains<'a>,
    courses: Vec<Course<'a>>,
    /// The courses that the base chain in hand has accepted.
    accepted: Vec<Course<'a>>,
    /// Where the other courses have ended.
    stops: Vec<Cause<'a>>,
    visits: usize,
}

impl<'a, 'c> Walk<'a, 'c> {
    /// The packet has no mark yet.
    pub fn new(chains: &'c Chains<'a>) -> Self {
        let courses = vec![Course::default()];
        Self { chains, courses, accepted: Vec::new(), stops: Vec::new(), visits: 0 }
    }

    /// For a walk that starts midway.
    pub fn with_unknown_mark(chains: &'c Chains<'a>) -> Self {
        let labels = Labels { unknown_bits: u32::MAX, ..Labels::default() };
        Self { courses: vec![Course { labels, ..Course::default() }], ..Self::new(chains) }
    }

    pub fn pass(&mut self, hook: Hook, packet: &Packet<'_>) -> &mut Self {
        self.pass_bases(hook, packet, packet.step == Step::First && !packet.is_handed_off)
    }

    /// The same without the nat chains.
    pub fn pass_filters(&mut self, hook: Hook, packet: &Packet<'_>) -> &mut Self {
        self.pass_bases(hook, packet, false)
    }

    fn pass_bases(&mut self, hook: Hook, packet: &Packet<'_>, with_nat: bool) -> &mut Self {
        for (chain, base) in self.chains.bases(hook, packet.family) {
            let is_early = hook == Hook::Prerouting && base.order().0 < DNAT_PRIORITY;
            let destination = packet.before_dnat.filter(|_| is_early).unwrap_or(packet.destination);
            let packet = Packet { destination, ..*packet };
            for course in std::mem::take(&mut self.courses) {
                let is_past_nat = !with_nat || course.labels.is_untracked || course.snat.is_some();
                if base.is_nat && is_past_nat {
                    merge(&mut self.accepted, [course]);
                    continue;
                }
                let returned =
                    self.chain(chain, &packet, Course { is_targeted: false, ..course }, 0);
                // A chain at an ingress hook has a policy only for its own links.
                let applies = |policy: &&Rule| {
                    packet.meets(&policy.conditions, Labels::default()) != Some(false)
                };
                match self.chains.drop_policy(chain).filter(applies) {
                    Some(policy) => self.stops.extend(returned.iter().map(|it| it.cause(policy))),
                    None => merge(&mut self.accepted, returned),
                }
            }
            self.courses = std::mem::take(&mut self.accepted);
        }
        self
    }

    /// Every mark that the packet may have. `None` if they are too many to try.
    pub fn marks(&self) -> Option<BTreeSet<u32>> {
        const MOST_UNKNOWN_BITS: u32 = 3;
        let mut marks = BTreeSet::new();
        for Labels { mark, unknown_bits, .. } in self.courses.iter().map(|course| course.labels) {
            if unknown_bits.count_ones() > MOST_UNKNOWN_BITS {
                return None;
            }
            let subsets =
                successors(Some(unknown_bits), |&bits| Some(bits.checked_sub(1)? & unknown_bits));
            marks.extend(subsets.map(|bits| mark & !unknown_bits | bits));
        }
        Some(marks)
    }

    /// What drops or rejects the packet. A rule that sends it elsewhere, or to another program, is never certain.
    pub fn stop(&self) -> Effect<'a> {
        let is_lost = self.courses.is_empty() && self.visits <= MOST_VISITS;
        match (
            self.stops.iter().find(|stop| !matches!(stop.action, Action::Drop | Action::Reject)),
            self.stops.last(),
        ) {
            (None, Some(&last)) if is_lost => Effect::Certain(last),
            (Some(&stop), _) | (None, Some(&stop)) => Effect::Possible(stop),
            (None, None) => Effect::None,
        }
    }

    /// What replaces the packet's source, if it gets through.
    pub fn snat(&self) -> Effect<'a> {
        match self.courses.iter().find_map(|course| course.snat) {
            None => Effect::None,
            Some(cause) if self.courses.iter().all(|it| it.snat.is_some()) => {
                Effect::Certain(cause)
            }
            Some(cause) => Effect::Possible(cause),
        }
    }

    /// Returns the courses that return from the chain.
    fn chain(
        &mut self,
        chain: ChainName<'a>,
        packet: &Packet<'_>,
        course: Course<'a>,
        depth: usize,
    ) -> Vec<Course<'a>> {
        let (chains, mut going, mut returned) = (self.chains, vec![course], Vec::new());
        for rule in chains.rules(chain) {
            for course in std::mem::take(&mut going) {
                self.visits += 1;
                if self.visits > MOST_VISITS || depth > DEEPEST {
                    self.visits = MOST_VISITS + 1;
                    self.stops.push(Cause { doubt: Some(rule), ..course.cause(rule) });
                    return Vec::new();
                }
                let mut visit = Visit { rule, packet, depth, returned: &mut returned };
                let next = self.rule(&mut visit, course);
                merge(&mut going, next);
            }
        }
        merge(&mut returned, going);
        returned
    }

    /// Returns the courses that go on to the next rule.
    fn rule(&mut self, visit: &mut Visit<'a, '_>, course: Course<'a>) -> Vec<Course<'a>> {
        let Visit { rule, packet, .. } = *visit;
        let matches = packet.meets(&rule.conditions, course.labels);
        if matches == Some(false) {
            return vec![course];
        }
        let mut matched = course;
        matched.is_targeted |= rule.demands().any(|test| packet.is_singled_out_by(test));
        matched.labels =
            rule.mark_change.map_or(course.labels, |change| course.labels.with(change));
        // Each is an action, whether it is sure to be taken, and whether its key singles the packet out.
        let mut actions = Vec::new();
        for (key, action) in rule.branches.iter().flatten() {
            let passes = packet.passes(key, course.labels);
            if passes != Some(false) {
                actions.push((action, passes.is_some(), packet.is_singled_out_by(key)));
            }
        }
        if rule.branches.is_none() {
            actions.push((&rule.action, true, false));
        }
        let is_sure = matches.is_some() && matches!(actions[..], [] | [(_, true, _)]);
        if !is_sure {
            matched.doubt = Some(rule);
        }
        // A rule that ends no course and changes none leaves no doubt behind, as one that only logs.
        let ends = self.stops.len() + self.accepted.len();
        let (mut next, mut makes_a_difference) = (Vec::new(), false);
        for &(action, _, is_targeted) in &actions {
            let taken = Course { is_targeted: matched.is_targeted | is_targeted, ..matched };
            let after = self.act(visit, action, taken);
            makes_a_difference |= !matches!(after[..], [only] if only.is_like(&course));
            merge(&mut next, after);
        }
        if !makes_a_difference && ends == self.stops.len() + self.accepted.len() {
            return vec![course];
        }
        merge(&mut next, (!is_sure).then_some(Course { doubt: Some(rule), ..course }));
        next
    }

    fn act(
        &mut self,
        visit: &mut Visit<'a, '_>,
        action: &'a Action,
        mut course: Course<'a>,
    ) -> Vec<Course<'a>> {
        let Visit { rule, packet, depth, .. } = *visit;
        match action {
            Action::Jump(next) => {
                return self.chain((&rule.table, next), packet, course, depth + 1);
            }
            Action::Goto(next) => {
                let back = self.chain((&rule.table, next), packet, course, depth + 1);
                merge(visit.returned, back);
            }
            Action::Return => merge(visit.returned, [course]),
            Action::Accept => merge(&mut self.accepted, [course]),
            Action::Masquerade | Action::Snat => {
                course.snat = Some(course.cause(rule));
                merge(&mut self.accepted, [course]);
            }
            Action::NoTrack => {
                course.labels.is_untracked = true;
                return vec![course];
            }
            Action::Continue | Action::Helper(_) => return vec![course],
            Action::Other(name) if HARMLESS.contains(&name.as_str()) => return vec![course],
            Action::Drop | Action::Reject | Action::Delegate(_) | Action::Other(_) => {
                self.stops.push(Cause { action, ..course.cause(rule) });
            }
        }
        Vec::new()
    }
}

/// A packet at one rule.
struct Visit<'a, 'v> {
    rule: &'a Rule,
    packet: &'v Packet<'v>,
    depth: usize,
    /// The courses that have left the rule's chain for its caller.
    returned: &'v mut Vec<Course<'a>>,
}

impl Labels {
    fn with(self, change: MarkChange) -> Self {
        let (mark, unknown_bits) = match change {
            MarkChange::Set { keep, flip } => (self.mark & keep ^ flip, self.unknown_bits & keep),
            MarkChange::Unknown(bits) => (self.mark, self.unknown_bits | bits),
        };
        Self { mark: mark & !unknown_bits, unknown_bits, ..self }
    }
}
