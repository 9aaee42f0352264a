//! nftables' rules, which include iptables-nft's. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{
    bytes::{Attributes, field, text},
    expression::{Decoder, Set, could_be_iptables, family, verdict},
    rule::{BaseChain, End, Hook, Layer, Rule, Table, Test, Tool},
};
use crate::host::{
    modules::is_unloaded,
    netlink::{Netlink, attribute},
};

const GET_TABLES: u16 = 0x0a01;
const GET_CHAINS: u16 = 0x0a04;
const GET_RULES: u16 = 0x0a07;
const GET_SET_ELEMENTS: u16 = 0x0a0d;
const GET_GENERATION: u16 = 0x0a10;

/// Each object of a kind, as its family and attributes.
fn dump(netlink: &mut Netlink, kind: u16, request: &[u8]) -> io::Result<Vec<(u8, Vec<u8>)>> {
    for _ in 0..5 {
        let mut objects = Vec::new();
        if netlink.dump(kind, request, |message| {
            objects
                .push((field(message.body, 0), message.body.get(4..).unwrap_or_default().into()));
        })? {
            return Ok(objects);
        }
    }
    Err(io::Error::other("they keep changing"))
}

/// `None` for ARP's tables.
fn table(number: u8, object: Attributes<'_>) -> Option<Table> {
    let layer = match i32::from(number) {
        libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6 | libc::NFPROTO_INET => Layer::Ip,
        libc::NFPROTO_BRIDGE => Layer::Bridge,
        libc::NFPROTO_NETDEV => Layer::Device,
        _ => return None,
    };
    Some(Table { is_legacy: false, layer, family: family(number), name: object.text(1) })
}

/// `None` for a chain that only rules lead to.
fn base_chain(table: &Table, chain: Attributes<'_>) -> Option<BaseChain> {
    chain.has(4).then(|| match table.layer {
        // `inet`'s ingress hook comes just before prerouting.
        Layer::Ip => BaseChain {
            hook: Hook::ALL
                .get(chain.get(4).number(1) as usize)
                .copied()
                .unwrap_or(Hook::Prerouting),
            is_nat: chain.text(7) == "nat",
            priority: chain.get(4).number(2) as i32,
        },
        // A packet that the node routes enters and leaves devices and bridges, so it can meet any of their hooks.
        Layer::Bridge | Layer::Device => {
            BaseChain { hook: Hook::Forward, is_nat: false, priority: 0 }
        }
    })
}

/// What a packet must pass to enter a chain at `inet`'s ingress hook, which is on some links only.
fn entry_test(table: &Table, chain: Attributes<'_>) -> Option<Test> {
    let hook = chain.get(4);
    (table.layer == Layer::Ip && hook.number(1) as usize == Hook::ALL.len()).then(|| {
        let names =
            hook.get(4).list().map(|name| text(name.0)).chain(hook.has(3).then(|| hook.text(3)));
        let links = BTreeSet::from_iter(names).into_iter();
        Test::Any(
            links.map(|name| Test::Link { end: End::Source, name, is_prefix: false }).collect(),
        )
    })
}

/// The tables whose chains are on no hook.
fn dormant_tables(netlink: &mut Netlink) -> io::Result<Vec<Table>> {
    const DORMANT: u32 = 1;
    let tables = dump(netlink, GET_TABLES, &[0; 4])?;
    let dormant = tables.iter().filter(|(_, bytes)| Attributes(bytes).number(2) & DORMANT != 0);
    Ok(dormant.filter_map(|(number, bytes)| table(*number, Attributes(bytes))).collect())
}

/// Makes the first request. `None` if the kernel has no nftables, or would have to load it.
fn open<T>(
    request: impl FnOnce(&mut Netlink) -> io::Result<T>,
) -> io::Result<Option<(T, Netlink)>> {
    let opened = Netlink::open_protocol(NETLINK_NETFILTER).and_then(|mut netlink| {
        let answer =
            (!is_unloaded("nf_tables", "nfnetlink")).then(|| request(&mut netlink)).transpose()?;
        Ok(answer.map(|answer| (answer, netlink)))
    });
    match opened {
        Err(e) if matches!(e.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => {
            Ok(None)
        }
        opened => opened,
    }
}

/// A number that changes with every change of a rule, chain or set.
pub fn generation() -> io::Result<u32> {
    let mut generation = 0;
    open(|netlink| {
        netlink.get(GET_GENERATION, &[0; 4], |message| {
            generation = Attributes(message.body.get(4..).unwrap_or_default()).number(1);
        })
    })?;
    Ok(generation)
}

pub fn read() -> io::Result<Vec<Rule>> {
    let Some((chains, mut netlink)) = open(|netlink| dump(netlink, GET_CHAINS, &[0; 4]))? else {
        return Ok(Vec::new());
    };
    let (mut bases, mut policies) = (BTreeMap::new(), Vec::new());
    let dormant = dormant_tables(&mut netlink)?;
    let table = |number, object: Attributes<'_>| {
        table(number, object).filter(|table| !dormant.contains(table))
    };
    for (number, bytes) in &chains {
        let (chain, name) = (Attributes(bytes), Attributes(bytes).text(3));
        let Some(table) = table(*number, chain) else { continue };
        let Some(base) = base_chain(&table, chain) else { continue };
        let entry = entry_test(&table, chain);
        if chain.has(5) && chain.number(5) == libc::NF_DROP as u32 {
            // iptables names its base chains in capitals.
            let by_iptables = could_be_iptables(&table) && name == name.to_uppercase();
            let tool = if by_iptables { Tool::IptablesNft } else { Tool::Nft };
            let mut policy = Rule::drop_policy(tool, &table, &name, base);
            entry.iter().for_each(|test| policy.require(test.clone(), false));
            policies.push(policy);
        }
        bases.insert((table, name), (base, entry));
    }
    let (mut rules, mut sets) = (Vec::<Rule>::new(), BTreeMap::new());
    for (number, bytes) in dump(&mut netlink, GET_RULES, &[0; 4])? {
        let object = Attributes(&bytes);
        let Some(table) = table(number, object) else { continue };
        let mut rule = Rule::new(Tool::Nft, &table, &object.text(2));
        let previous = rules.last().filter(|last| last.table == table && last.chain == rule.chain);
        rule.position = previous.map_or(1, |previous| previous.position + 1);
        rule.handle = u64::from_be(field(object.get(3).0, 0));
        if let Some((base, entry)) = bases.get(&(table.clone(), rule.chain.clone())) {
            rule.base = Some(*base);
            entry.iter().for_each(|test| rule.require(test.clone(), false));
        }
        // A comment is the item of type 0 in the user's data.
        if let [0, _, comment @ ..] = object.get(7).0 {
            rule.comment = Some(text(comment));
        }
        let mut set = |name: &str| {
            let members = sets.entry((table.clone(), name.to_owned()));
            members.or_insert_with(|| read_set(&mut netlink, number, &table.name, name)).clone()
        };
        let mut decoder = Decoder::new(rule);
        for expression in object.get(4).list() {
            decoder.step(&expression.text(1), expression.get(2), &mut set);
        }
        rules.push(decoder.rule);
    }
    rules.append(&mut policies);
    Ok(rules)
}

fn read_set(netlink: &mut Netlink, family: u8, table: &str, name: &str) -> Option<Set> {
    let names =
        [(1, table), (2, name)].map(|(kind, s)| attribute(kind, format!("{s}\0").as_bytes()));
    let request = [&[family, 0, 0, 0], &names.concat()[..]].concat();
    let mut keys = Vec::new();
    for (_, message) in dump(netlink, GET_SET_ELEMENTS, &request).ok()? {
        for element in Attributes(&message).get(3).list() {
            let action = verdict(element.get(2).get(2));
            keys.push((element.value(1).to_vec(), element.number(3) & 1 == 0, action));
        }
    }
    keys.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
    // A set stores an interval as two keys: its first value, and the value after its last.
    let has_intervals = keys.iter().any(|(_, is_start, _)| !is_start);
    let starts = keys.iter().enumerate().filter(|(_, (_, is_start, _))| *is_start);
    let entries = starts.map(|(index, (first, _, action))| {
        let last = match keys.get(index + 1) {
            _ if !has_intervals => first.clone(),
            Some((end, ..)) => predecessor(end.clone()),
            None => vec![0xff; first.len()],
        };
        ([first.clone(), last], action.clone())
    });
    let (spans, verdicts) = entries.unzip();
    Some(Set { spans, verdicts })
}

fn predecessor(mut number: Vec<u8>) -> Vec<u8> {
    for byte in number.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    number
}
