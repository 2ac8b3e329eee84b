//! Long reads. A scan reads one short portion in each call of the writer, so that other calls get
//! their turn in between. What a scan returns is durable, but it is not of one instant.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tightknit_scheduler::cluster::{NodeName, NodeStatus};

use super::{CALL_DEADLINE, Writer};
use crate::ledger::Ledger;
use crate::problem::Problem;

/// How many portions may wait for the writer, and so be ahead of any other call.
pub(super) const MAX_QUEUED_PORTIONS: usize = 2;
const PORTION_TIME: Duration = Duration::from_millis(1);

/// The time that one call of a scan may take.
pub(crate) struct Portion {
    end: Instant,
    has_begun: bool,
}

impl Portion {
    pub fn lasting(time: Duration) -> Self {
        Self { end: Instant::now() + time, has_begun: false }
    }

    /// Whether the scan must stop before its next item. Every portion has room for one item.
    pub fn is_over(&mut self) -> bool {
        let is_over = self.has_begun && Instant::now() >= self.end;
        self.has_begun = true;
        is_over
    }
}

/// How far a scan has come after a portion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Unfinished,
    Finished,
}

impl Writer {
    /// Calls `read_portion` on the writer until it has finished, and returns its `state`.
    pub async fn scan<S: Send + 'static>(
        &self,
        mut state: S,
        read_portion: impl Fn(&mut S, &Ledger, &mut Portion) -> Progress + Copy + Send + 'static,
    ) -> Result<S, Problem> {
        loop {
            let turn = Arc::clone(&self.portion_permits).acquire_owned();
            let Ok(Ok(permit)) = tokio::time::timeout(CALL_DEADLINE, turn).await else {
                return Err(Problem::unavailable("the store did not answer in time"));
            };
            let call = move |ledger: &mut Ledger| {
                let mut portion = Portion::lasting(PORTION_TIME);
                let progress = read_portion(&mut state, ledger, &mut portion);
                drop(permit);
                Ok((state, progress))
            };
            let progress;
            (state, progress) = self.call(call).await?;
            if progress == Progress::Finished {
                return Ok(state);
            }
        }
    }

    /// Calls `visit` with each node in order of name, from `first` on, until `visit` breaks.
    pub async fn scan_nodes<S: Send + 'static>(
        &self,
        first: Option<NodeName>,
        state: S,
        visit: fn(&mut S, &NodeStatus) -> ControlFlow<()>,
    ) -> Result<S, Problem> {
        let scan = self.scan((first, state), move |(next, state), ledger, portion| {
            let start = next.take();
            for node in ledger.cluster.nodes_from(start.as_ref()) {
                if portion.is_over() {
                    *next = Some(node.name.clone());
                    return Progress::Unfinished;
                }
                if visit(state, &node).is_break() {
                    break;
                }
            }
            Progress::Finished
        });
        let (_, state) = scan.await?;
        Ok(state)
    }
}
