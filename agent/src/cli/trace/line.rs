//! One trace record, as text and as JSON.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use sluice_ebpf::{Event, EventClass, Hook, TraceRecord, policy::socket::is_known};

use crate::{
    cli::{
        flows::Ends,
        output::{cells, or_dash, rewritten, word},
        state::{ServiceName, State},
    },
    dataplane::flows::monotonic,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    unix_microseconds: u64,
    hook: String,
    link: Option<String>,
    class: String,
    event: String,
    protocol: String,
    /// A socket has none yet.
    source: Option<SocketAddr>,
    /// The address of the pod whose socket it is.
    client: Option<IpAddr>,
    destination: SocketAddr,
    new_source: Option<SocketAddr>,
    pub new_destination: Option<SocketAddr>,
    #[serde(flatten)]
    name: ServiceName,
}

/// The time since the epoch at which the programs' clock was zero.
pub fn boot_time() -> io::Result<Duration> {
    Ok(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(monotonic()?))
}

impl Line {
    pub const TITLES: [&str; 9] =
        ["TIME", "HOOK", "LINK", "EVENT", "PROTO", "SOURCE", "DESTINATION", "REWRITTEN", "SERVICE"];

    pub fn new(state: &State, record: &TraceRecord, boot: Duration) -> Option<Self> {
        let (event, class) = match record.event {
            TraceRecord::PASSED => ("passed", EventClass::Notice),
            index => Event::ALL.get(usize::from(index)).map(|it| (it.name(), it.class()))?,
        };
        let before = Ends::of(&record.before);
        let is_changed = matches!(class, EventClass::Translation | EventClass::Flow);
        let after = if is_changed { Ends::of(&record.after) } else { before };
        let is_packet = record.hook != Hook::SOCKET;
        Some(Self {
            unix_microseconds: (boot + Duration::from_nanos(record.time)).as_micros() as u64,
            hook: word(record.hook),
            link: is_packet.then(|| link_name(record.ifindex)),
            class: word(class),
            event: event.into(),
            protocol: format!("{:?}", record.before.proto),
            source: is_packet.then_some(before.source),
            client: (!is_packet && is_known(&record.before.src)).then(|| before.source.ip()),
            destination: before.destination,
            new_source: Some(after.source).filter(|&source| source != before.source),
            new_destination: Some(after.destination).filter(|&to| to != before.destination),
            name: state.name(record.port),
        })
    }

    pub fn cells(&self) -> Vec<String> {
        let (seconds, micros) =
            (self.unix_microseconds / 1_000_000, self.unix_microseconds % 1_000_000);
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let verb = match self.class.as_str() {
            "drop" => "drop ",
            "flow" => "open ",
            _ => "",
        };
        cells![
            format!("{hour:02}:{minute:02}:{second:02}.{micros:06}"),
            self.hook,
            or_dash(self.link.as_ref()),
            format!("{verb}{}", self.event),
            self.protocol,
            self.source.map_or_else(|| or_dash(self.client), |source| source.to_string()),
            self.destination,
            rewritten(self.new_source, self.new_destination),
            self.name,
        ]
    }
}

fn link_name(index: u32) -> String {
    let name = nix::net::if_::if_indextoname(index).ok().and_then(|name| name.into_string().ok());
    name.filter(|name| !name.is_empty()).unwrap_or_else(|| format!("#{index}"))
}
