//! Why an allocation is where it is, waits, is refused, or has to leave.
//!
//! Each reason is first worked out as a typed value, and only then put into words. No logic reads
//! or edits those words, so they can change without changing a decision.
//!
//! | Question | Typed reason | Words |
//! |---|---|---|
//! | Why does a query not fit? | `diagnosis` | `diagnosis_text` |
//! | Why does an allocation wait, or why is it refused? | `wait` | `wait_text` |
//! | Why must an allocation leave? | `ending` | the same file |
//! | Why is a grant where it is? | the stored `PlacementInfo` | `placement` |
//! | How good is a grant, and what limits it? | `VersusIdeal` | `ideal` |

mod diagnosis;
mod diagnosis_text;
mod ending;
mod faults;
mod ideal;
mod placement;
mod terms;
mod wait;
mod wait_text;

pub(super) use ending::Ending;
pub(super) use faults::describe_faults;
pub(super) use placement::explain_placement;
pub use placement::{ExplainedRunnerUp, PlacementExplanation};
pub(super) use wait::{NeverFits, Rejection, WaitReason};
pub use wait_text::WaitExplanation;
