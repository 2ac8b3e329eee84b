//! Conversions between the wire types of `tightknit-client` and the core's types.
//!
//! `request` converts what callers send into the core's types. The other modules convert the
//! core's state into replies. In this crate `wire::` names a wire type.

pub(crate) mod allocation;
pub(crate) mod capabilities;
pub(crate) mod job;
pub(crate) mod job_request;
pub(crate) mod measure;
pub(crate) mod node;
pub(crate) mod queue;
pub(crate) mod request;
pub(crate) mod resources;
pub(crate) mod tenure;
