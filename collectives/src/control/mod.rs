//! The control plane: keyed messages, and everything that the ranks tell each other about failure.
//!
//! Each pair of ranks has a control link beside the data link that carries its tensors. An I/O
//! thread reads the control links all the time, so a rank answers even while its program computes.
//!
//! # How a failure is detected and blamed
//!
//! - **A rank exits.** Its links close. That is a failure only once another rank needs it, since a
//!   rank may exit while slower ones finish the last operation. The first rank that closed without
//!   a goodbye is blamed, because later ones may have left on account of it.
//! - **A rank stalls.** Every long wait has a [`Watchdog`]. At the deadline the watchdog asks all
//!   I/O threads what their ranks wait for, and `blame` follows those waits to a rank that does not
//!   answer or is in no call.
//! - **Ranks make different calls.** On host memory and for keyed messages, the call travels with
//!   the data and the receiver compares it with its own. NCCL compares nothing, so `audit` compares
//!   the GPU calls afterwards.
//! - **A rank fails by itself**, for instance in CUDA. It calls [`ControlPlane::fail`].
//!
//! The rank that detects a failure sends a [`Failure`] to all. Each rank adopts the first one that
//! it learns of and forwards it before leaving, so the ranks name one culprit and not each other.
//! From then on every call returns the same error.
//!
//! # Layers
//!
//! A module imports only from the rows above its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `timing`, `failure` | Time limits; what ends a clique |
//! | `frames` | What travels on a control link |
//! | `mailbox`, `call_matcher`, `blame` | Flow control; pairing calls; finding a culprit |
//! | `peer` | The link to one other rank, and what is known of that rank |
//! | `state` | All peers, and what each frame does |
//! | `plane` | [`ControlPlane`]: the state behind its lock, failing and leaving |
//! | `io_thread`, `watchdog` | Serving the links; the deadline of a wait |
//! | `messaging`, `audit` | Sending and receiving keyed messages; comparing GPU calls |

mod audit;
mod blame;
mod call_matcher;
mod failure;
mod frames;
mod io_thread;
mod mailbox;
mod messaging;
mod peer;
mod plane;
mod state;
mod timing;
mod watchdog;

pub(crate) use audit::GpuUpdate;
pub(crate) use failure::Failure;
pub(crate) use frames::{Key, PIECE_BYTES, Piece, Progress};
pub(crate) use io_thread::start;
pub(crate) use plane::ControlPlane;
pub(crate) use timing::{Stopwatch, TICK};
pub(crate) use watchdog::Watchdog;
