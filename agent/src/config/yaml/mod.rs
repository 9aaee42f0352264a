//! Reads the YAML and JSON files that people write into derived structs.

mod fields;
mod file;
mod mapping;

pub use fields::{List, Scalar};
pub use file::{CONFIG_MIB, parse, read};
pub use mapping::{Entry, Mapping};
