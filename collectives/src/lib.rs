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

// The modules in layers, from the top. Each imports only from itself and the layers below.
//
// clique     the public handle, which owns the rest
// bootstrap  rendezvous and connecting      keyed  objects, commands and batches
// host       collectives on host memory     nccl   collectives on GPU memory
// control    keyed messages, detection of failures and blame
// link       bytes to one other rank, over shared memory or TCP
// and the plain types and helpers: options, tensor, tree, reduce, framing, element, error.
mod bootstrap;
mod clique;
mod control;
mod element;
mod error;
mod framing;
mod host;
mod keyed;
mod link;
mod nccl;
mod options;
mod reduce;
mod tensor;
mod tree;

#[doc(hidden)]
pub use bootstrap::{Generation, JoinRefusal, Rendezvous};
pub use clique::{Buffer, Clique};
pub use element::{DataType, Element, ReduceOp};
pub use error::Error;
pub use half::{bf16, f16};
pub use keyed::{Batch, BatchPlan, Commands, Context, Route, Source};
#[doc(hidden)]
pub use nccl::Nccl;
pub use nccl::NcclId;
pub use options::{JoinOptions, Transport};
pub use tensor::{Collective, Location, RawTensor, Tensor};

/// The settings of this crate's property tests, which run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7450);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
