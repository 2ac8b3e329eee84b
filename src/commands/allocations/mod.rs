//! `allocate`, `release`, `list` and `explain`.

pub mod allocate;
pub mod explain;
pub mod list;
pub mod release;
pub(super) mod text;
