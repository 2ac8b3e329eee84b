//! The commands for jobs. `attached`, `ending`, `output` and `text` are what they share.

pub(super) mod attached;
pub mod cancel;
mod ending;
pub mod list;
pub mod logs;
mod output;
pub mod shell;
pub mod submit;
mod text;
pub mod wait;
