//! Other software's netfilter rules, read from the kernel, since the image has no `iptables` or `nft`.
//!
//! Only matches and targets that concern addresses and conntrack are decoded. Others are kept by name only.

mod bytes;
mod chains;
mod expression;
mod forwarding;
mod ipset;
mod legacy;
mod nftables;
mod packet;
mod render;
mod rule;
mod scope;
mod walk;
mod xtables;

use anyhow::{Context, Result};
pub use chains::Chains;
pub use packet::{Address, Packet, Side, Step};
pub use render::Flows;
pub use rule::{Action, BaseChain, Condition, End, Hook, Layer, Rule, State, Table, Test, Tool};
pub use walk::{Cause, Effect, Walk};

use super::modules;
use crate::model::Family;

/// The rules of one network namespace. The rules of a chain are in order.
#[derive(Default)]
pub struct Rules {
    pub ip: Vec<Rule>,
    /// nftables' `bridge` and `netdev` tables.
    pub link_layer: Vec<Rule>,
}

impl Rules {
    /// Like [`per_packet_rule`], of these rules.
    pub fn per_packet_rule(&self) -> Option<String> {
        per_packet_rule_among(&[&self.ip[..], &self.link_layer].concat())
    }
}

pub fn read() -> Result<Rules> {
    let mut rules = read_all()?;
    ipset::fill_in(&mut rules);
    let (ip, link_layer) = rules.into_iter().partition(|rule| rule.table.layer == Layer::Ip);
    Ok(Rules { ip, link_layer })
}

/// One of ebtables-legacy's tables that is loaded. sluice cannot read them.
pub fn unread_ebtables_table() -> Option<&'static str> {
    ["broute", "filter", "nat"]
        .into_iter()
        .find(|table| modules::is_loaded(&format!("ebtable_{table}")))
}

/// Says which rule needs to see every packet of a forwarded connection, if there is one.
pub fn per_packet_rule() -> Result<Option<String>> {
    Ok(per_packet_rule_among(&read_all()?))
}

fn per_packet_rule_among(rules: &[Rule]) -> Option<String> {
    if let Some(table) = unread_ebtables_table() {
        return Some(format!(
            "ebtables-legacy's {table} table is loaded, and sluice cannot read it"
        ));
    }
    forwarding::per_packet_rule(rules).map(|(rule, part)| {
        format!(
            "the {part} in this rule is not known to treat a connection's packets alike: {rule}"
        )
    })
}

/// A number that changes whenever the rules do. `None` while iptables-legacy is in use, which has no such thing.
pub fn generation() -> Result<Option<u32>> {
    for family in Family::ALL {
        if !legacy::table_names(family)?.is_empty() {
            return Ok(None);
        }
    }
    Ok(Some(nftables::generation().context("cannot ask nftables for its generation")?))
}

fn read_all() -> Result<Vec<Rule>> {
    let mut rules = nftables::read().context("cannot read the nftables rules")?;
    for family in Family::ALL {
        rules.extend(legacy::read(family).context("cannot read the iptables-legacy rules")?);
    }
    Ok(rules)
}
