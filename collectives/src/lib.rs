//! Cliques of ranks, and the collectives that they run.
//!
//! Start a process for each GPU with `tightknit run`. The same program then runs on NCCL where
//! there are GPUs, and over shared memory or TCP where not:
//!
//! ```no_run
//! use tightknit_collectives::{Clique, JoinOptions, ReduceOp};
//!
//! let mut clique = Clique::join(&JoinOptions::from_env()?)?;
//! let mut gradient = clique.buffer(&[clique.rank() as f32; 1024])?;
//! clique.allreduce(&mut gradient, ReduceOp::Average)?;
//! let average = clique.read(&gradient)?;
//! let all = clique.context("setup").allgather("first values", &average[..2])?;
//! # Ok::<(), tightknit_collectives::Error>(())
//! ```
//!
//! Choosing the GPUs and starting the processes are left to others.

mod clique;
mod element;
mod error;
mod frame;
mod host;
mod join;
mod keyed;
mod link;
mod nccl;
mod options;
mod post;
mod reduce;
mod rendezvous;
mod tensor;
mod tree;

pub use clique::Clique;
pub use element::{DataType, Element, ReduceOp};
pub use error::Error;
pub use half::{bf16, f16};
pub use keyed::{Batch, BatchPlan, Commands, Context, Route, Source};
#[doc(hidden)]
pub use nccl::Nccl;
pub use nccl::NcclId;
pub use options::{JoinOptions, Transport};
#[doc(hidden)]
pub use rendezvous::{Generation, JoinRefusal, Rendezvous};
pub use tensor::{Buffer, Collective, Location, RawTensor, Tensor};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7450);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
