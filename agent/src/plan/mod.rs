//! From the model to the rows that the maps should hold. Everything here is pure.
//!
//! Ids are digests of what they name, so only the order of a set's slots depends on history, and that is read from the
//! maps. A restart arrives at the rows that it finds, and writes nothing.

pub mod balancer;
mod claims;
pub mod endpoints;
pub mod engine;
pub mod fast_path;
mod frontends;
mod keys;
mod maglev;
pub mod masquerade;
pub mod node;
pub mod notes;
mod ports;
mod rows;
mod service;
mod slots;
mod sources;
mod surroundings;

pub use claims::Claims;
pub use keys::proto;
pub use rows::ServiceRows;
pub use service::{ServicePlan, Status, port_ids, service};
pub use slots::keep_slots;
pub use surroundings::Surroundings;
