//! A node for people and for other tools: tables, pictures and Slurm's `gres.conf`.

mod dot;
mod gres;
mod outline;
mod svg;
mod table;

pub use table::aligned;
pub(crate) use table::{SIMULATED_BANNER, withheld_in_table};
