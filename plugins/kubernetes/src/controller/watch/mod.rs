//! Keeps the cache up to date, from its two sources.

mod dra;
mod kubernetes;
mod service;

pub use kubernetes::watch_kubernetes;
pub use service::watch_service;
