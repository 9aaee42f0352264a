//! A system call at a cgroup socket-address hook.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock, bpf_sock_addr},
    btf_maps::SkStorage,
    helpers,
    programs::{SockAddrContext, SockContext},
};
use bytemuck::Pod;
use sluice_ebpf::{Addr, Direction, Endpoint, Port, Proto, Tuple};

use super::{Shared, hints::opaque, map::raw};

/// `V6` is the hook's family. An IPv6 socket may well name an IPv4 address.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct SocketCall<const V6: bool>(*mut bpf_sock_addr);

impl<const V6: bool> SocketCall<V6> {
    #[inline(always)]
    pub fn new(ctx: &SockAddrContext) -> Self {
        Self(ctx.sock_addr)
    }

    /// The address that the caller passed in, or is about to be told.
    #[inline(always)]
    pub fn address(self) -> Endpoint {
        // SAFETY: the context outlives the program. The kernel rewrites these loads, so they must stay plain ones.
        unsafe {
            let word = |index: usize| ptr::read_volatile(&raw const (*self.0).user_ip6[index]);
            let addr = if V6 {
                Addr::from_words([word(0), word(1), word(2), word(3)])
            } else {
                Addr::from_v4(ptr::read_volatile(&raw const (*self.0).user_ip4))
            };
            let port = Port(ptr::read_volatile(&raw const (*self.0).user_port) as u16);
            // MPTCP's number, 262, ends in TCP's byte, which is how it should be treated.
            Endpoint::new(
                addr,
                port,
                Proto(ptr::read_volatile(&raw const (*self.0).protocol) as u8),
            )
        }
    }

    #[inline(always)]
    pub fn set_address(self, to: &Endpoint) {
        // SAFETY: as in `address`.
        unsafe {
            if V6 {
                let word = |index: usize| {
                    ptr::write_volatile(&raw mut (*self.0).user_ip6[index], to.addr.words()[index])
                };
                word(0);
                word(1);
                word(2);
                word(3);
            } else {
                ptr::write_volatile(&raw mut (*self.0).user_ip4, to.addr.v4());
            }
            ptr::write_volatile(&raw mut (*self.0).user_port, to.port.0.into());
        }
    }

    /// The address of the same family as `peer` that the socket is bound to, if any.
    #[inline(always)]
    pub fn bound_address(self, peer: &Addr) -> Option<Addr> {
        // SAFETY: as in `address`; the socket is never null at these hooks.
        let addr = unsafe {
            let socket = ptr::read_volatile(&raw const (*self.0).__bindgen_anon_1.sk);
            let word = |index: usize| ptr::read_volatile(&raw const (*socket).src_ip6[index]);
            let v4 = Addr::from_v4(ptr::read_volatile(&raw const (*socket).src_ip4));
            let v6 = Addr::from_words([word(0), word(1), word(2), word(3)]);
            if peer.is_v4() { v4 } else { v6 }
        };
        (addr != peer.wildcard()).then_some(addr)
    }

    /// Zero if the socket has none yet.
    #[inline(always)]
    pub fn bound_port(self) -> Port {
        // SAFETY: as in `bound_address`.
        unsafe {
            let socket = ptr::read_volatile(&raw const (*self.0).__bindgen_anon_1.sk);
            Port::new(ptr::read_volatile(&raw const (*socket).src_port) as u16)
        }
    }

    #[inline(always)]
    pub fn netns(self) -> u64 {
        // SAFETY: it takes no pointer but the context.
        unsafe { helpers::bpf_get_netns_cookie(self.0.cast()) }
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        // SAFETY: it takes no pointer but the context.
        unsafe { helpers::bpf_get_socket_cookie(self.0.cast()) }
    }

    #[inline(always)]
    pub fn is_mptcp(self) -> bool {
        const MPTCP: u32 = 262;
        // SAFETY: as in `address`.
        unsafe { ptr::read_volatile(&raw const (*self.0).protocol) == MPTCP }
    }

    /// Whether a socket in the caller's namespace would take a new flow to `at`.
    #[inline(never)]
    pub fn has_listener(self, at: &Endpoint) -> bool {
        let anybody = Endpoint::new(at.addr.wildcard(), Port(0), at.proto);
        self.with_socket(&Tuple::new(anybody, *at, Direction::INGRESS), |_| {})
    }

    /// Copies to an MPTCP socket the value that its first subflow has in `map`, if that is still open.
    #[inline(never)]
    pub fn copy_from_subflow<V: Pod>(self, map: &SkStorage<V>) {
        let peer = self.address();
        let port = self.bound_port();
        let own =
            Endpoint::new(self.bound_address(&peer.addr).unwrap_or_default(), port, peer.proto);
        self.with_socket(&Tuple::new(peer, own, Direction::INGRESS), |subflow| {
            // SAFETY: the subflow is held while this runs.
            let value = unsafe {
                Shared::<V>::new(
                    helpers::bpf_sk_storage_get(raw(map), subflow.cast(), ptr::null_mut(), 0)
                        .cast(),
                )
            };
            if let Some(value) = value
                && let Some(copy) = self.storage(map, true)
            {
                copy.set(value.get());
            }
        });
    }

    /// Lends `work` the socket in the caller's namespace that would take a packet with this tuple. False if none would.
    #[inline(always)]
    fn with_socket(self, tuple: &Tuple, work: impl FnOnce(*mut bpf_sock)) -> bool {
        const CURRENT_NETNS: u64 = u64::MAX;
        let v4 = [
            tuple.src.v4(),
            tuple.dst.v4(),
            u32::from(tuple.sport.0) | u32::from(tuple.dport.0) << 16,
        ];
        // As in `Skb::host_socket`.
        let size = opaque(if tuple.src.is_v4() { 12 } else { 36 });
        let (key, size) = (if size == 12 { raw(&v4) } else { raw(tuple) }.cast(), size as u32);
        // SAFETY: `key` points at `size` bytes, which the helpers only read. A socket that is found is released.
        unsafe {
            let socket = if tuple.proto == Proto::TCP {
                helpers::bpf_sk_lookup_tcp(self.0.cast(), key, size, CURRENT_NETNS, 0)
            } else {
                helpers::bpf_sk_lookup_udp(self.0.cast(), key, size, CURRENT_NETNS, 0)
            };
            if socket.is_null() {
                return false;
            }
            work(socket);
            helpers::bpf_sk_release(socket.cast());
        }
        true
    }

    /// The socket's own value in `map`, which goes when the socket does. With `create`, a zeroed one is made.
    #[inline(always)]
    pub fn storage<V>(self, map: &SkStorage<V>, create: bool) -> Option<Shared<V>> {
        let flags = if create { BPF_SK_STORAGE_GET_F_CREATE } else { 0 };
        // SAFETY: the socket is never null at these hooks, and the verifier checks each access to the value.
        unsafe {
            let socket = ptr::read_volatile(&raw const (*self.0).__bindgen_anon_1.sk);
            Shared::new(
                helpers::bpf_sk_storage_get(raw(map), socket.cast(), ptr::null_mut(), flags.into())
                    .cast(),
            )
        }
    }
}

/// The cookie of a socket that is being closed, if it is a UDP socket.
#[inline(always)]
pub fn udp_cookie(ctx: &SockContext) -> Option<u64> {
    // SAFETY: the context outlives the program, and the helper takes no other pointer.
    unsafe {
        let proto = Proto(ptr::read_volatile(&raw const (*ctx.sock).protocol) as u8);
        (proto == Proto::UDP).then(|| helpers::bpf_get_socket_cookie(ctx.sock.cast()))
    }
}
