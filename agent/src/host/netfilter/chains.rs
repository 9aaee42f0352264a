//! The rules, grouped by chain.

use std::collections::{BTreeMap, BTreeSet};

use super::rule::{Action, BaseChain, Hook, Rule, Table};
use crate::model::Family;

/// nftables' own limit on jumps.
pub(super) const DEEPEST: usize = 16;

/// A table, and the name of a chain in it.
pub(super) type ChainName<'a> = (&'a Table, &'a str);

pub struct Chains<'a> {
    rules: BTreeMap<ChainName<'a>, Vec<&'a Rule>>,
    bases: BTreeMap<ChainName<'a>, BaseChain>,
    drop_policies: BTreeMap<ChainName<'a>, &'a Rule>,
}

impl<'a> Chains<'a> {
    pub fn new(all: impl IntoIterator<Item = &'a Rule>) -> Self {
        let mut this =
            Self { rules: BTreeMap::new(), bases: BTreeMap::new(), drop_policies: BTreeMap::new() };
        for rule in all {
            let name = (&rule.table, &*rule.chain);
            this.bases.extend(rule.base.map(|base| (name, base)));
            if rule.is_policy {
                this.drop_policies.insert(name, rule);
            } else {
                this.rules.entry(name).or_default().push(rule);
            }
        }
        this
    }

    pub(super) fn rules(&self, chain: ChainName<'a>) -> impl Iterator<Item = &'a Rule> {
        self.rules.get(&chain).into_iter().flatten().copied()
    }

    pub(super) fn drop_policy(&self, chain: ChainName<'a>) -> Option<&'a Rule> {
        self.drop_policies.get(&chain).copied()
    }

    /// The base chains that see packets of `family` at a hook, in the order in which they run.
    pub(super) fn bases(&self, hook: Hook, family: Family) -> Vec<(ChainName<'a>, BaseChain)> {
        let mut bases = Vec::from_iter(self.bases.iter().map(|(name, base)| (*name, *base)));
        bases.retain(|((table, _), base)| {
            base.hook == hook && table.family.is_none_or(|own| own == family)
        });
        bases.sort_by_key(|(_, base)| base.order());
        bases
    }

    pub(super) fn bases_where(
        &self,
        is_wanted: impl Fn(BaseChain) -> bool,
    ) -> impl Iterator<Item = ChainName<'a>> {
        self.bases.iter().filter(move |(_, base)| is_wanted(**base)).map(|(name, _)| *name)
    }

    /// The rules in the base chains that `is_start` picks, and in every chain that they can jump to.
    pub fn reachable(&self, is_start: impl Fn(BaseChain) -> bool) -> Vec<&'a Rule> {
        let mut waiting = Vec::from_iter(self.bases_where(is_start));
        let (mut seen, mut rules) = (BTreeSet::new(), Vec::new());
        while let Some(chain) = waiting.pop() {
            if !seen.insert(chain) {
                continue;
            }
            for rule in self.rules(chain) {
                if let Action::Jump(next) | Action::Goto(next) = &rule.action {
                    waiting.push((&rule.table, next));
                }
                waiting.extend(rule.mapped_chains().map(|next| (&rule.table, next)));
                rules.push(rule);
            }
        }
        rules
    }
}
