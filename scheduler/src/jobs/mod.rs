//! Jobs: the second pure state machine, above the allocations of [`Cluster`](crate::cluster).
//!
//! A *submission* is what one request made: a job, or an array of jobs. A *job* runs as one
//! *attempt* after another. Each attempt has an allocation of its own, and a *task* on each node of
//! that allocation. What a task runs is not known here; the service keeps that.
//!
//! ```text
//!              ┌─── preempted, GPU fault, node lost, or a retry ───┐
//!              ▼                                                   │
//! submitted ─▶ Due ─▶ Queued ─▶ Running ─▶ (its tasks are stopped) ┴─▶ Ended
//! ```
//!
//! The machine works as a Kubernetes controller does. A change only marks a job as *dirty*.
//! *Reconciling* the job then compares it with its allocation, its nodes and its tasks' exits as
//! they are now, and takes the one step that follows. So the order of events does not matter, and
//! recovery only has to apply the stored records, which marks their jobs as dirty.
//!
//! | Module | Its job |
//! |---|---|
//! | `handle` | The command loop, and carrying out steps |
//! | `requests` | Checks what users ask: to submit, to cancel, to change a priority |
//! | `admit` | When a submission's next job may ask for GPUs: dependencies, and an array's cap |
//! | `reconcile` | The next step of one job |
//! | `stop` | Why a running attempt must stop, and what its tasks are told |
//! | `blame` | Which task's failure caused the others |
//! | `status`, `explain` | What callers see, and its wording |
//! | `state`, `entry`, `retention` | The records in memory, and for how long they are kept |
//! | `model`, `attempt`, `array`, `id` | The data |

mod admit;
mod array;
mod attempt;
mod blame;
mod check;
mod command;
mod entry;
mod explain;
mod handle;
mod id;
mod model;
mod reconcile;
mod requests;
mod retention;
mod state;
mod status;
mod stop;

pub use array::Array;
pub use attempt::{Attempt, Blame, EndCause, Loss, Overuse, Run, Stop, StopOrder, TaskExit};
pub use check::SLOW_NODE_EXIT_CODE;
pub use command::{Host, JobCommand, JobEvent, JobRefusal};
pub use entry::JobCounts;
pub use id::JobId;
pub use model::{Cancellation, Dependency, End, Job, JobSpec, Outcome, Phase, Submission};
pub use state::Jobs;
pub use status::{JobState, JobStatus};
