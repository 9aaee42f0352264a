//! Which flows take the tunnel, and which a node accepts from it.

use super::{Lookup, service};
use crate::{
    Addr, AddressRoles, Balancing, Config, Endpoint, Event, Frontend, FrontendFlags, Membership,
};

/// How an external client's flow gets to the backend that was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The backend is on this node.
    Local,
    Tunnel,
    /// By SNAT. The backend's node might be the client's own, and would not take its address from outside.
    ClientInCluster,
    /// By SNAT. The backend is on no Node, or its Node has no address of this family.
    NoNode,
    /// By SNAT.
    Unanswered,
}

/// For a frontend that has [`Balancing::FORWARD`]. Fills in the address of the backend's `node`.
#[inline(always)]
pub fn way(
    maps: impl Lookup,
    config: &Config,
    frontend: &Frontend,
    (client, backend): (&Addr, &Endpoint),
    node: &mut Addr,
) -> Way {
    if !maps.membership(frontend.port, backend).contains(Membership::REMOTE) {
        Way::Local
    } else if is_in_cluster(maps, config, client) {
        Way::ClientInCluster
    } else if !maps.backend_node(&backend.addr, node) {
        Way::NoNode
    } else if maps.peer_answers(node) == Some(true) {
        Way::Tunnel
    } else {
        Way::Unanswered
    }
}

#[inline(always)]
fn is_in_cluster(maps: impl Lookup, config: &Config, client: &Addr) -> bool {
    config.is_in_pod_range(client)
        || maps.peer_answers(client).is_some()
        || maps.roles(client).intersects(AddressRoles::HOST | AddressRoles::CLUSTER_IP)
}

/// Whether this node can serve a connection that another has been forwarding. Fills in the `frontend`.
#[inline(always)]
pub fn may_take_over(
    maps: impl Lookup,
    client: &Addr,
    dialled: &Endpoint,
    frontend: &mut Frontend,
) -> bool {
    !maps.roles(&dialled.addr).is_empty()
        && maps.frontend(dialled, frontend)
        && frontend.balancing.contains(Balancing::FORWARD | Balancing::MAGLEV)
        && frontend.external.len != 0
        && service::admits(maps, frontend, client)
}

/// Judges a new flow that has come in the tunnel, and fills in its `frontend`.
///
/// The Service need not ask for the tunnel here, since nodes learn of an annotation at different times.
#[inline(always)]
pub fn admit(
    maps: impl Lookup,
    config: &Config,
    (client, dialled): (&Addr, &Endpoint),
    backend: &Endpoint,
    frontend: &mut Frontend,
) -> Result<(), Event> {
    // A NodePort was dialled at an address of the first node, which this one cannot know.
    let is_served = (maps.frontend(dialled, frontend)
        || maps.frontend(
            &Endpoint::new(dialled.addr.wildcard(), dialled.port, dialled.proto),
            frontend,
        ))
        && !frontend.flags.contains(FrontendFlags::CLUSTER_IP)
        && maps.membership(frontend.port, backend) & (Membership::SERVING | Membership::REMOTE)
            == Membership::SERVING
        && !is_in_cluster(maps, config, client);
    if !is_served {
        return Err(Event::TunnelRefused);
    }
    service::admits(maps, frontend, client).then_some(()).ok_or(Event::SourceRange)
}
