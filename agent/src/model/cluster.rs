//! The cluster as the watches have described it so far.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use indexmap::IndexMap;

use crate::model::{
    Family, Kind, Name, Node, NodeId, Object, Pod, Service, ServiceCidr, Slice, Update,
};

#[derive(Debug, Default)]
pub struct Cluster {
    pub services: IndexMap<Name, Service>,
    pub nodes: BTreeMap<Arc<str>, Node>,
    pub pods: HashMap<Name, Pod>,
    pub service_cidrs: BTreeMap<Arc<str>, ServiceCidr>,
    node_names: HashMap<NodeId, Arc<str>>,
    slices: IndexMap<Name, Slice>,
    /// Kept apart from `services`, because a slice can arrive before its Service and outlive it.
    slices_by_service: HashMap<Name, Vec<Name>>,
    /// For each list in progress, the objects that it has not mentioned yet.
    unconfirmed: HashMap<Kind, HashSet<Name>>,
    listed: BTreeSet<Kind>,
}

/// What has to be planned again.
#[derive(Debug, Default)]
pub struct Changes {
    pub services: HashSet<Name>,
    pub kinds: BTreeSet<Kind>,
    /// The `last-change-trigger-time` of each changed slice, for the programming latency metric.
    pub triggered: Vec<(Family, SystemTime)>,
}

impl Cluster {
    /// Whether a full list of this kind has ever been seen.
    pub fn has_listed(&self, kind: Kind) -> bool {
        self.listed.contains(&kind)
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(self.node_names.get(&id)?)
    }

    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> {
        self.slices_by_service
            .get(service)
            .into_iter()
            .flatten()
            .filter_map(|name| self.slices.get(name))
    }

    /// Returns the kind of object that changed, if one did.
    pub fn apply(&mut self, update: Update, changes: &mut Changes) -> Option<Kind> {
        let (kind, changed) = match update {
            Update::Apply(name, object) => {
                let kind = kind_of(&object);
                if let Some(unconfirmed) = self.unconfirmed.get_mut(&kind) {
                    unconfirmed.remove(&name);
                }
                (kind, self.put(name, object, changes))
            }
            Update::Delete(kind, name) => (kind, self.remove(kind, name, changes)),
            Update::ListStarted(kind) => {
                self.unconfirmed.insert(kind, self.names(kind));
                (kind, false)
            }
            Update::ListFinished(kind) => {
                let mut changed = self.listed.insert(kind);
                for name in self.unconfirmed.remove(&kind).unwrap_or_default() {
                    changed |= self.remove(kind, name, changes);
                }
                (kind, changed)
            }
        };
        changes.kinds.extend(changed.then_some(kind));
        changed.then_some(kind)
    }

    fn names(&self, kind: Kind) -> HashSet<Name> {
        match kind {
            Kind::Service => self.services.keys().cloned().collect(),
            Kind::EndpointSlice => self.slices.keys().cloned().collect(),
            Kind::Pod => self.pods.keys().cloned().collect(),
            Kind::Node => self.nodes.keys().map(|name| Name::new("", name)).collect(),
            Kind::ServiceCidr => {
                self.service_cidrs.keys().map(|name| Name::new("", name)).collect()
            }
        }
    }

    fn put(&mut self, name: Name, object: Object, changes: &mut Changes) -> bool {
        match object {
            Object::Service(service) if self.services.get(&name) != Some(&service) => {
                self.services.insert(name.clone(), service);
                changes.services.insert(name);
            }
            Object::Slice(slice) if self.slices.get(&name) != Some(&slice) => {
                self.remove(Kind::EndpointSlice, name.clone(), changes);
                let service = owner(&name, &slice);
                let siblings = self.slices_by_service.entry(service.clone());
                siblings.or_insert_with(|| Vec::with_capacity(1)).push(name.clone());
                changes.services.insert(service);
                changes.triggered.extend(slice.triggered.map(|time| (slice.family, time)));
                self.slices.insert(name, slice);
            }
            Object::Node(node) if self.nodes.get(&name.name) != Some(&node) => {
                self.node_names.insert(NodeId::of(&name.name), name.name.clone());
                self.nodes.insert(name.name, node);
            }
            Object::Pod(pod) if self.pods.get(&name) != Some(&pod) => {
                self.pods.insert(name, pod);
            }
            Object::ServiceCidr(cidr) if self.service_cidrs.get(&name.name) != Some(&cidr) => {
                self.service_cidrs.insert(name.name, cidr);
            }
            _ => return false,
        }
        true
    }

    fn remove(&mut self, kind: Kind, name: Name, changes: &mut Changes) -> bool {
        match kind {
            Kind::Service => {
                let existed = self.services.swap_remove(&name).is_some();
                changes.services.extend(existed.then_some(name));
                existed
            }
            Kind::EndpointSlice => {
                let Some(slice) = self.slices.swap_remove(&name) else { return false };
                let service = owner(&name, &slice);
                if let Some(siblings) = self.slices_by_service.get_mut(&service) {
                    siblings.retain(|sibling| *sibling != name);
                    if siblings.is_empty() {
                        self.slices_by_service.remove(&service);
                    }
                }
                changes.services.insert(service);
                true
            }
            Kind::Node => {
                self.node_names.remove(&NodeId::of(&name.name));
                self.nodes.remove(&name.name).is_some()
            }
            Kind::Pod => self.pods.remove(&name).is_some(),
            Kind::ServiceCidr => self.service_cidrs.remove(&name.name).is_some(),
        }
    }
}

fn owner(name: &Name, slice: &Slice) -> Name {
    Name { namespace: name.namespace.clone(), name: slice.service.clone() }
}

fn kind_of(object: &Object) -> Kind {
    match object {
        Object::Service(_) => Kind::Service,
        Object::Slice(_) => Kind::EndpointSlice,
        Object::Node(_) => Kind::Node,
        Object::Pod(_) => Kind::Pod,
        Object::ServiceCidr(_) => Kind::ServiceCidr,
    }
}
