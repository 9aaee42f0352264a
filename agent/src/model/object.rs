//! Objects of any kind: their names, the updates that a watch delivers, and their problems.

use std::{fmt, sync::Arc};

use super::{
    node::{Node, Pod, ServiceCidr},
    service::{Service, Slice},
};

/// An object's namespace and name. The namespace is empty for cluster-scoped objects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace)?;
        }
        f.write_str(&self.name)
    }
}

/// The kinds of object that sluice watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    Pod,
    ServiceCidr,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Service, Self::EndpointSlice, Self::Node, Self::Pod, Self::ServiceCidr];

    /// The name that the Kubernetes API uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Node => "Node",
            Self::Pod => "Pod",
            Self::ServiceCidr => "ServiceCIDR",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Service(Service),
    Slice(Slice),
    Node(Node),
    Pod(Pod),
    ServiceCidr(ServiceCidr),
}

/// One step of a watch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Apply(Name, Object),
    /// The object is gone, or is now one that sluice ignores.
    Delete(Kind, Name),
    /// A full list begins. It may begin again before it ends.
    ListStarted(Kind),
    /// The list is complete: whatever was not applied since `ListStarted` is gone.
    ListFinished(Kind),
}

/// Something wrong with an object that its owner should hear about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub kind: Kind,
    pub name: Name,
    /// Empty when unknown. `kubectl describe` needs it to show the event.
    pub uid: Arc<str>,
    /// An UpperCamelCase word: the event's reason and the counter's label.
    pub reason: &'static str,
    /// What is wrong and how to fix it.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.kind.as_str(), self.name, self.message)
    }
}
