//! A step in the life of a TCP socket, at the cgroup's `sock_ops` hook.

use core::ptr;

use aya_ebpf::{btf_maps::SkStorage, helpers, programs::SockOpsContext};

use super::{Shared, map::raw};

pub struct TcpEvent<'a>(pub &'a SockOpsContext);

impl TcpEvent<'_> {
    pub const ESTABLISHED: u32 = 1;
    pub const SYN_SENT: u32 = 2;
    pub const CLOSE: u32 = 7;

    /// Whether the socket is about to send its SYN.
    #[inline(always)]
    pub fn is_connect(&self) -> bool {
        self.0.op() == 3
    }

    /// Only a socket for which some program has asked has these.
    #[inline(always)]
    pub fn is_state_change(&self) -> bool {
        self.0.op() == 10
    }

    /// The old state and the new one.
    #[inline(always)]
    pub fn states(&self) -> (u32, u32) {
        // SAFETY: the context outlives the program. The kernel rewrites these loads, so they must stay two.
        let argument = |index: usize| unsafe {
            ptr::read_volatile(&raw const (*self.0.ops).__bindgen_anon_1.args[index])
        };
        (argument(0), argument(1))
    }

    /// Asks for the socket's changes of state, beside what other programs have asked for.
    #[inline(always)]
    pub fn follow_states(&self) -> bool {
        const STATE_CHANGES: u32 = 1 << 2;
        self.0.set_cb_flags((self.0.cb_flags() | STATE_CHANGES) as i32).is_ok()
    }

    #[inline(always)]
    pub fn storage<V>(&self, map: &SkStorage<V>) -> Option<Shared<V>> {
        // SAFETY: the socket is checked for null before the helper takes it.
        unsafe {
            let socket = ptr::read_volatile(&raw const (*self.0.ops).__bindgen_anon_2.sk);
            if socket.is_null() {
                return None;
            }
            Shared::new(
                helpers::bpf_sk_storage_get(raw(map), socket.cast(), ptr::null_mut(), 0).cast(),
            )
        }
    }
}
