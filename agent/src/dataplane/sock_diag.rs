//! Listing and aborting the sockets of the calling thread's network namespace.

use std::{io, os::fd::AsRawFd};

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};
use netlink_packet_core::NLA_F_NESTED;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use sluice_ebpf::{Addr, Endpoint, Peer, Port, Proto};

use super::Map;
use crate::host::netlink::{Netlink, attribute, find_attribute};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;

/// The kernel's TCP states, which it uses for UDP too.
pub mod state {
    pub const ESTABLISHED: u8 = 1;
    pub const SYN_SENT: u8 = 2;
    pub const FIN_WAIT_1: u8 = 4;
    pub const FIN_WAIT_2: u8 = 5;
    /// A UDP socket that is not connected.
    pub const CLOSE: u8 = 7;
    pub const CLOSE_WAIT: u8 = 8;
    pub const LISTEN: u8 = 10;
}

/// `struct inet_diag_sockid`. Its cookie makes it name one socket, never a successor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SocketId {
    sport: Port,
    dport: Port,
    src: [u32; 4],
    dst: [u32; 4],
    ifindex: u32,
    cookie: [u32; 2],
}

#[derive(Clone, Copy)]
pub struct Socket {
    family: u8,
    id: SocketId,
    proto: Proto,
    pub state: u8,
    /// It listens with `IPV6_V6ONLY`.
    pub is_v6_only: bool,
    /// Its value in the map that the listing asked for.
    pub stored: Option<Peer>,
}

impl Socket {
    pub fn local(&self) -> Endpoint {
        Endpoint::new(self.address(self.id.src), self.id.sport, self.proto)
    }

    pub fn remote(&self) -> Endpoint {
        Endpoint::new(self.address(self.id.dst), self.id.dport, self.proto)
    }

    pub fn with_stored(self, stored: Option<Peer>) -> Self {
        Self { stored, ..self }
    }

    pub fn cookie(&self) -> u64 {
        u64::from(self.id.cookie[1]) << 32 | u64::from(self.id.cookie[0])
    }

    fn address(&self, words: [u32; 4]) -> Addr {
        match i32::from(self.family) {
            libc::AF_INET => Addr::from_v4(words[0]),
            _ => Addr::from_words(words),
        }
    }

    /// From a `struct inet_diag_msg` and its attributes.
    fn parse(proto: Proto, body: &[u8]) -> Option<Self> {
        /// `INET_DIAG_SK_BPF_STORAGES`, `SK_DIAG_BPF_STORAGE` and `SK_DIAG_BPF_STORAGE_MAP_VALUE`.
        const STORED: [u16; 3] = [20, 1, 3];
        const V6_ONLY: u16 = 11;
        let (header, attributes) = body.split_first_chunk::<72>()?;
        let stored = STORED.into_iter().try_fold(attributes, find_attribute);
        Some(Self {
            family: header[0],
            state: header[1],
            is_v6_only: find_attribute(attributes, V6_ONLY) == Some(&[1]),
            id: try_pod_read_unaligned(&header[4..][..size_of::<SocketId>()]).ok()?,
            proto,
            stored: stored.and_then(|value| try_pod_read_unaligned(value).ok()),
        })
    }
}

pub struct SockDiag(Netlink);

impl SockDiag {
    pub fn open() -> io::Result<Self> {
        Netlink::open_protocol(NETLINK_SOCK_DIAG).map(Self)
    }

    /// Both families' sockets that are in one of `states`. The kernel reads `storage` only for TCP.
    pub fn list(
        &mut self,
        proto: Proto,
        states: &[u8],
        storage: Option<&Map<i32, Peer>>,
    ) -> io::Result<Vec<Socket>> {
        const REQ_SK_BPF_STORAGES: u16 = 2;
        const REQ_MAP_FD: u16 = 1;
        let wish = storage.map(|map| {
            let fd = attribute(REQ_MAP_FD, &map.raw().fd().as_raw_fd().to_ne_bytes());
            attribute(REQ_SK_BPF_STORAGES | NLA_F_NESTED, &fd)
        });
        let mut sockets = Vec::new();
        for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
            let mut dump = request(family, proto, states, SocketId::zeroed());
            dump.extend(wish.iter().flatten());
            self.0.dump(SOCK_DIAG_BY_FAMILY, &dump, |message| {
                sockets.extend(Socket::parse(proto, message.body));
            })?;
        }
        Ok(sockets)
    }

    /// False if it has closed already.
    pub fn abort(&mut self, socket: &Socket) -> io::Result<bool> {
        let body = request(socket.family, socket.proto, &[socket.state], socket.id);
        match self.0.change(SOCK_DESTROY, 0, &body) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                Ok(false)
            }
            aborted => aborted.map(|()| true),
        }
    }
}

fn request(family: u8, proto: Proto, states: &[u8], id: SocketId) -> Vec<u8> {
    let states = states.iter().fold(0_u32, |set, state| set | 1 << state);
    [&[family, proto.0, 0, 0], &states.to_ne_bytes(), bytes_of(&id)].concat()
}
