//! The maps' keys as text. What `dump` prints, `lookup` reads.

use bytemuck::Pod;
use sluice_ebpf::*;

use crate::{cli::output::word, config::parse};

pub trait Key: Pod {
    /// How to write one.
    const FORM: &str;

    fn text(&self) -> String;

    fn parse(text: &str) -> Option<Self>;
}

macro_rules! keys {
    ($($type:ty: $form:literal, |$key:ident| $show:expr, |$text:ident| $parse:expr;)*) => {$(
        impl Key for $type {
            const FORM: &str = $form;

            fn text(&self) -> String {
                let $key = self;
                $show
            }

            fn parse($text: &str) -> Option<Self> {
                $parse
            }
        }
    )*};
}

keys! {
    u32: "a number", |key| key.to_string(), |text| text.parse().ok();
    i32: "a number", |key| key.to_string(), |text| text.parse().ok();
    u64: "a number", |key| key.to_string(), |text| text.parse().ok();
    Port: "a port number", |key| key.number().to_string(), |text| text.parse().ok().map(Self::new);
    PortId: "16 hex digits", |key| format!("{:016x}", key.0), |text| hex(text).map(Self);
    (): "nothing", |_key| String::new(), |_text| None;
    FlowKey: "16 hex digits", |key| format!("{:016x}", key.0), |text| hex(text).map(Self);
    LoadKey: "16 hex digits", |key| format!("{:016x}", key.0), |text| hex(text).map(Self);
    SetId: "16 hex digits", |key| format!("{:016x}", key.0), |text| hex(text).map(Self);
    Addr: "an IP address", |key| key.ip().to_string(), |text| parse::ip(text).ok().map(Self::from);
    RangeKey: "an IP address or a CIDR", |key| format!("{key:?}"), |text| {
        let range = parse::ip(text).map(Into::into).or_else(|_| parse::cidr(text)).ok()?;
        Some(Self::new((range.network(), range.prefix_len())))
    };
    Endpoint: "IP:PORT/PROTOCOL, as in 10.96.0.10:53/UDP", |key| format!("{key:?}"), |text| {
        let (socket, protocol) = text.split_once('/').unwrap_or((text, "TCP"));
        Some(Self::from_socket_addr(socket.parse().ok()?, choice(Proto, protocol)?))
    };
    BackendKey: "SET,SLOT", |key| format!("{},{}", key.set.text(), key.slot), |text| {
        two(text).map(|(set, slot)| Self { set, slot })
    };
    MaglevKey: "SET,PAGE", |key| format!("{},{}", key.set.text(), key.page), |text| {
        two(text).map(|(set, page)| Self { set, page })
    };
    MemberKey: "PORT-ID,IP:PORT/PROTOCOL", |key| format!("{},{:?}", key.port.text(), key.backend), |text| {
        two(text).map(|(port, backend)| Self { port, backend })
    };
    SourceKey: "SET,IP or SET,CIDR", |key| format!("{},{:?}", key.set.text(), key.range()), |text| {
        two(text).map(|(set, range)| Self::new(set, range))
    };
    AffinityKey: "PORT-ID,IP", |key| format!("{},{:?}", key.port.text(), key.client), |text| {
        two(text).map(|(port, client)| Self { port, client })
    };
    Tuple: "SIDE,IP:PORT,IP:PORT/PROTOCOL, where SIDE is arriving or leaving",
        |key| format!("{},{},{:?}", word(key.direction), key.source().socket_addr(), key.destination()),
        |text| {
            let (direction, ends) = text.split_once(',')?;
            let (from, to) = two(ends)?;
            Some(Self::new(from, to, choice(Direction, direction)?))
        };
    FragmentKey: "SIDE,IP,IP,PROTOCOL,ID",
        |key| format!("{},{:?},{:?},{:?},{}", word(key.direction), key.src, key.dst, key.proto, key.id),
        |text| {
            let [direction, src, dst, proto, id] = text.split(',').collect::<Vec<_>>()[..] else { return None };
            let (src, dst, id) = (Addr::parse(src)?, Addr::parse(dst)?, id.parse().ok()?);
            Some(Self { src, dst, id, proto: choice(Proto, proto)?, direction: choice(Direction, direction)?, padding: 0 })
        };
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

fn two<A: Key, B: Key>(text: &str) -> Option<(A, B)> {
    let (first, second) = text.split_once(',')?;
    Some((A::parse(first)?, B::parse(second)?))
}

/// The one-byte choice that has this name.
fn choice<T: std::fmt::Debug>(new: fn(u8) -> T, name: &str) -> Option<T> {
    (0..=u8::MAX).map(new).find(|choice| word(choice).eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn survives<K: Key>(text: &str) {
        assert_eq!(K::parse(text).map(|key| key.text()).as_deref(), Some(text));
        assert!(["", ",", "x,y", "/"].into_iter().all(|bad| K::parse(bad).is_none()));
    }

    #[test]
    fn what_is_printed_can_be_read() {
        survives::<Endpoint>("[fd00::1]:53/UDP");
        survives::<RangeKey>("10.0.0.0/8");
        survives::<BackendKey>("00000000000000ff,2");
        survives::<MemberKey>("00000000000000ff,10.0.0.1:80/TCP");
        survives::<SourceKey>("00000000000000ff,fd00::/64");
        survives::<AffinityKey>("00000000000000ff,::");
        survives::<Tuple>("leaving,10.0.0.1:1,10.0.0.2:2/47");
        survives::<FragmentKey>("arriving,10.0.0.1,10.0.0.2,UDP,7");
    }
}
