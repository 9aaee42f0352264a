//! Classic tc filters, for kernels without TCX. Devices are named by index, which a rename does not change.

use std::{
    collections::BTreeSet,
    fmt, io,
    os::fd::{AsRawFd, BorrowedFd},
};

use libc::{
    RTM_DELQDISC, RTM_DELTFILTER, RTM_GETQDISC, RTM_GETTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER,
    TCA_KIND, TCA_OPTIONS,
};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use sluice_ebpf::Direction;

use super::TcHook;
use crate::host::netlink::{Netlink, attribute, find_attribute};

const CLSACT_PARENT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const TCA_CHAIN: u16 = 11;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const DIRECT_ACTION: u32 = 1;
const ALL_PROTOCOLS: u16 = 0x0003_u16.to_be();

/// These mark a filter as ours. It changes from one to the other when it is moved.
const HANDLES: [u32; 2] = [0x51ce, 0x51cf];

/// `struct tcmsg`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Header {
    family: u32,
    ifindex: u32,
    handle: u32,
    parent: u32,
    /// A filter's priority and protocol.
    info: u32,
}

impl Header {
    fn qdisc(ifindex: u32) -> Self {
        Self { family: 0, ifindex, handle: CLSACT_HANDLE, parent: CLSACT_PARENT, info: 0 }
    }

    fn filter(ifindex: u32, direction: Direction, handle: u32, info: u32) -> Self {
        let parent = if direction == Direction::INGRESS { 0xffff_fff2 } else { 0xffff_fff3 };
        Self { family: 0, ifindex, handle, parent, info }
    }

    fn ours(hook: TcHook, handle: u32, priority: u16) -> Self {
        let info = u32::from(priority) << 16 | u32::from(ALL_PROTOCOLS);
        Self::filter(hook.ifindex, hook.direction, handle, info)
    }
}

pub struct Filter {
    kind: String,
    handle: u32,
    priority: u16,
    protocol: u16,
    program_id: Option<u32>,
}

impl Filter {
    /// `None` for the entry that heads each priority, and for a chain that runs only if a filter jumps to it.
    fn read(header: Header, attributes: &[u8]) -> Option<Self> {
        let number = |bytes: &[u8]| bytes.first_chunk().copied().map(u32::from_ne_bytes);
        let chain = find_attribute(attributes, TCA_CHAIN).and_then(number).unwrap_or(0);
        let kind = String::from_utf8_lossy(find_attribute(attributes, TCA_KIND)?);
        let kind = kind.trim_end_matches('\0').to_owned();
        let options = find_attribute(attributes, TCA_OPTIONS).filter(|_| kind == "bpf");
        (header.handle != 0 && chain == 0).then(|| Self {
            kind,
            handle: header.handle,
            priority: (header.info >> 16) as u16,
            protocol: header.info as u16,
            program_id: options.and_then(|options| number(find_attribute(options, TCA_BPF_ID)?)),
        })
    }

    pub fn is_ours(&self) -> bool {
        HANDLES.contains(&self.handle) && self.program_id.is_some()
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} filter with priority {}", self.kind, self.priority)
    }
}

pub const HAS_INGRESS_QDISC: &str =
    "the device has an ingress qdisc, which rules out clsact; remove it, or use Linux 6.6 or later";

pub struct Clsact(Netlink);

impl Clsact {
    pub fn open() -> io::Result<Self> {
        Netlink::open().map(Self)
    }

    fn change(
        &mut self,
        kind: u16,
        flags: u16,
        header: Header,
        attributes: &[Vec<u8>],
    ) -> io::Result<()> {
        let body = [bytemuck::bytes_of(&header), &attributes.concat()].concat();
        self.0.change(kind, flags, &body)
    }

    fn dump(
        &mut self,
        kind: u16,
        header: Header,
        mut visit: impl FnMut(Header, &[u8]),
    ) -> io::Result<()> {
        let dumped = self.0.dump(kind, bytemuck::bytes_of(&header), |message| {
            if let Some((header, attributes)) = message.body.split_at_checked(size_of::<Header>()) {
                visit(bytemuck::pod_read_unaligned(header), attributes);
            }
        });
        dumped.map(drop)
    }

    /// True if the device had none.
    pub fn add_qdisc(&mut self, ifindex: u32) -> io::Result<bool> {
        let kind = attribute(TCA_KIND, b"clsact\0");
        match self.change(RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, Header::qdisc(ifindex), &[kind])
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => return added.map(|()| true),
        }
        if self.devices_with_ingress_qdisc()?.contains(&ifindex) {
            return Err(io::Error::other(HAS_INGRESS_QDISC));
        }
        Ok(false)
    }

    /// Such a qdisc would accept our egress filter too, and run it at ingress.
    pub fn devices_with_ingress_qdisc(&mut self) -> io::Result<BTreeSet<u32>> {
        let mut devices = BTreeSet::new();
        self.dump(RTM_GETQDISC, bytemuck::Zeroable::zeroed(), |qdisc, attributes| {
            if find_attribute(attributes, TCA_KIND) == Some(b"ingress\0") {
                devices.insert(qdisc.ifindex);
            }
        })?;
        Ok(devices)
    }

    /// The devices whose packets wait in a qdisc on their way out.
    pub fn queueing_devices(&mut self) -> io::Result<BTreeSet<u32>> {
        let mut devices = BTreeSet::new();
        self.dump(RTM_GETQDISC, bytemuck::Zeroable::zeroed(), |qdisc, attributes| {
            if qdisc.parent != CLSACT_PARENT
                && find_attribute(attributes, TCA_KIND) != Some(b"noqueue\0")
            {
                devices.insert(qdisc.ifindex);
            }
        })?;
        Ok(devices)
    }

    pub fn remove_unused_qdisc(&mut self, ifindex: u32) -> io::Result<()> {
        if self.filters(ifindex, Direction::INGRESS)?.is_empty()
            && self.filters(ifindex, Direction::EGRESS)?.is_empty()
        {
            let kind = attribute(TCA_KIND, b"clsact\0");
            unless_gone(self.change(RTM_DELQDISC, 0, Header::qdisc(ifindex), &[kind]))?;
        }
        Ok(())
    }

    /// The filters at one hook, in the order in which they run.
    pub fn filters(&mut self, ifindex: u32, direction: Direction) -> io::Result<Vec<Filter>> {
        let mut filters = Vec::new();
        self.dump(
            RTM_GETTFILTER,
            Header::filter(ifindex, direction, 0, 0),
            |header, attributes| {
                filters.extend(Filter::read(header, attributes));
            },
        )?;
        Ok(filters)
    }

    pub fn program_id(&mut self, hook: TcHook) -> io::Result<Option<u32>> {
        let filters = self.filters(hook.ifindex, hook.direction)?;
        Ok(filters.iter().find(|filter| filter.is_ours()).and_then(|filter| filter.program_id))
    }

    /// Adds our filter, or replaces its program in one step.
    pub fn set_filter(&mut self, hook: TcHook, program: BorrowedFd<'_>) -> io::Result<()> {
        let filters = self.filters(hook.ifindex, hook.direction)?;
        match filters.iter().find(|filter| filter.is_ours()) {
            Some(ours) => self.write(hook, ours.handle, ours.priority, program),
            None => self.write(hook, HANDLES[0], earliest_priority(&filters), program),
        }
    }

    /// Whether somebody's filter runs before ours, and [`Self::move_forward`] would change that.
    pub fn is_overtaken(&mut self, hook: TcHook) -> io::Result<bool> {
        let filters = self.filters(hook.ifindex, hook.direction)?;
        let earliest = earliest_priority(&filters);
        let ours = filters.iter().filter(|filter| filter.is_ours()).count();
        let mut before_ours = filters.iter().take_while(|filter| !filter.is_ours());
        // An agent that was killed while it moved a filter leaves two.
        Ok(ours > 1 || (ours == 1 && before_ours.any(|filter| filter.priority >= earliest)))
    }

    /// Of the bpf filters that share a priority, the newest runs first, so ours is added again. The old one goes
    /// afterwards: a packet that missed both would reset its connection.
    pub fn move_forward(&mut self, hook: TcHook, program: BorrowedFd<'_>) -> io::Result<()> {
        let filters = self.filters(hook.ifindex, hook.direction)?;
        let mut ours = filters.iter().filter(|filter| filter.is_ours());
        let Some(current) = ours.next() else { return Ok(()) };
        ours.try_for_each(|extra| self.remove(hook, extra))?;
        let handle = HANDLES[usize::from(current.handle == HANDLES[0])];
        self.write(hook, handle, earliest_priority(&filters), program)?;
        self.remove(hook, current)
    }

    pub fn remove_filter(&mut self, hook: TcHook) -> io::Result<()> {
        let filters = self.filters(hook.ifindex, hook.direction)?;
        filters
            .iter()
            .filter(|filter| filter.is_ours())
            .try_for_each(|ours| self.remove(hook, ours))
    }

    fn write(
        &mut self,
        hook: TcHook,
        handle: u32,
        priority: u16,
        program: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let options = [
            attribute(TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes()),
            attribute(TCA_BPF_NAME, format!("sluice_{}\0", hook.program()).as_bytes()),
            attribute(TCA_BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes()),
        ];
        let attributes = [attribute(TCA_KIND, b"bpf\0"), attribute(TCA_OPTIONS, &options.concat())];
        let header = Header::ours(hook, handle, priority);
        self.change(RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, header, &attributes)
    }

    fn remove(&mut self, hook: TcHook, filter: &Filter) -> io::Result<()> {
        let header = Header::ours(hook, filter.handle, filter.priority);
        unless_gone(self.change(RTM_DELTFILTER, 0, header, &[attribute(TCA_KIND, b"bpf\0")]))
    }
}

/// Filters can share a priority only if they have the same kind and protocol.
fn earliest_priority(filters: &[Filter]) -> u16 {
    let is_open = |&priority: &u16| {
        let mut there = filters.iter().filter(|filter| filter.priority == priority);
        there.all(|filter| filter.kind == "bpf" && filter.protocol == ALL_PROTOCOLS)
    };
    (1..u16::MAX).find(is_open).unwrap_or(u16::MAX)
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENOENT | libc::EINVAL)) =>
        {
            Ok(())
        }
        other => other,
    }
}
