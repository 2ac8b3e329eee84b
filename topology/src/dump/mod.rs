//! A node for people and for other tools: tables, pictures and Slurm's `gres.conf`.

mod columns;
mod diagram;
mod dot;
mod gres;
mod svg;
mod table;

pub use columns::aligned;
pub(crate) use table::{SIMULATED_BANNER, withheld_in_table};
