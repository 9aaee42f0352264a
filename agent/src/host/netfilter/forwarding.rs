//! Finds a rule that needs to see every packet of a forwarded connection.

use std::collections::BTreeMap;

use super::{
    chains::{ChainName, Chains},
    rule::{Action, Condition, Hook, Rule, State, Test},
};

/// The first such rule, with the name of the part that makes it one.
pub fn per_packet_rule(rules: &[Rule]) -> Option<(&Rule, &str)> {
    let chains = Chains::new(rules);
    let has_untracked = rules.iter().any(|rule| rule.action == Action::NoTrack);
    let states = [Some(State::Established), has_untracked.then_some(State::Untracked)];
    let rule = states.into_iter().flatten().find_map(|state| {
        let mut walk = Walk { chains: &chains, state, visited: BTreeMap::new() };
        // A nat chain sees only a connection's first packet.
        let mut bases = chains.bases_where(|base| {
            !base.is_nat
                && matches!(base.hook, Hook::Prerouting | Hook::Forward | Hook::Postrouting)
        });
        bases.find_map(|base| walk.chain(base).err())
    })?;
    Some((rule, rule.scope.per_packet.as_deref()?))
}

/// Visits the rules that a connection's later packets can reach, if conntrack gives them `state`.
struct Walk<'a, 'b> {
    chains: &'b Chains<'a>,
    state: State,
    visited: BTreeMap<ChainName<'a>, bool>,
}

impl<'a> Walk<'a, '_> {
    /// Returns whether the chain gives all of these packets their verdict. The error is the rule that is looked for.
    fn chain(&mut self, name: ChainName<'a>) -> Result<bool, &'a Rule> {
        if let Some(&decides) = self.visited.get(&name) {
            return Ok(decides);
        }
        self.visited.insert(name, false);
        let (chains, mut some_return) = (self.chains, false);
        for rule in chains.rules(name) {
            let outcomes =
                Vec::from_iter(rule.conditions.iter().map(|condition| self.outcome(condition)));
            // A firewall logs what its rule for established connections has not accepted. That is meant for packets
            // that it is about to drop, and one NOTRACK rule for some other traffic does not change it.
            let is_log_of_refusals = rule.scope.logs && self.state == State::Untracked;
            if rule.scope.matches_none || outcomes.contains(&Some(false)) || is_log_of_refusals {
                continue;
            }
            if rule.scope.per_packet.is_some() {
                return Err(rule);
            }
            for target in rule.mapped_chains() {
                self.chain((&rule.table, target))?;
            }
            let (decides, leaves) = match &rule.action {
                Action::Accept | Action::Drop | Action::Reject => (true, true),
                Action::Return => (false, true),
                Action::Goto(next) => (self.chain((&rule.table, next))?, true),
                Action::Jump(next) => {
                    self.chain((&rule.table, next)).map(|decides| (decides, decides))?
                }
                // A verdict map may hold anything.
                Action::Delegate(_) => {
                    some_return = true;
                    continue;
                }
                _ => continue,
            };
            some_return |= leaves && !decides;
            if leaves && !outcomes.contains(&None) {
                self.visited.insert(name, !some_return);
                return Ok(!some_return);
            }
        }
        Ok(false)
    }

    /// `None` if it depends on the connection.
    fn outcome(&self, condition: &Condition) -> Option<bool> {
        let holds = match &condition.test {
            Test::State(states) if states.contains(&self.state) => true,
            Test::State(states)
                if !states.iter().any(|state| matches!(state, State::Snat | State::Dnat)) =>
            {
                false
            }
            Test::Protocol(number)
                if ![libc::IPPROTO_TCP, libc::IPPROTO_UDP].contains(&(*number).into()) =>
            {
                false
            }
            _ => return None,
        };
        Some(holds != condition.negated)
    }
}
