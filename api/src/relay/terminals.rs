//! Hands a user's keys to the agent of a job's terminal.
//!
//! One input is on its way at a time. The user's call returns only when the agent has asked for the
//! next, so no key is lost with the service.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tightknit_client::TerminalInput;
use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tokio::sync::watch;
use tokio::time::timeout;

use super::lock;
use crate::problem::Problem;

/// How long either side waits for the other.
const WAIT_TIME: Duration = Duration::from_secs(15);

/// The terminals that a user's or an agent's call is waiting on.
#[derive(Default)]
pub(crate) struct Terminals {
    by_allocation: Mutex<BTreeMap<AllocationId, Weak<Terminal>>>,
}

impl Terminals {
    pub fn get(&self, id: &AllocationId) -> Option<Arc<Terminal>> {
        lock(&self.by_allocation).get(id)?.upgrade()
    }

    pub fn get_or_insert(&self, id: AllocationId, terminal: Terminal) -> Arc<Terminal> {
        let mut by_allocation = lock(&self.by_allocation);
        if let Some(known) = by_allocation.get(&id).and_then(Weak::upgrade) {
            return known;
        }
        by_allocation.retain(|_, terminal| terminal.strong_count() > 0);
        let terminal = Arc::new(terminal);
        by_allocation.insert(id, Arc::downgrade(&terminal));
        terminal
    }
}

pub(crate) struct Terminal {
    /// The user of the job.
    pub user: Option<Arc<str>>,
    pub node: NodeName,
    /// The latest input.
    input: watch::Sender<TerminalInput>,
    /// The sequence number of the last input that the agent has confirmed.
    confirmed: watch::Sender<u64>,
}

impl Terminal {
    pub fn new(user: Option<Arc<str>>, node: NodeName) -> Self {
        Self { user, node, input: watch::Sender::default(), confirmed: watch::Sender::default() }
    }

    /// Returns once the agent has confirmed the input.
    pub async fn type_keys(&self, input: TerminalInput) -> Result<(), Problem> {
        let sequence = input.sequence;
        self.input.send_replace(input);
        let mut confirmed = self.confirmed.subscribe();
        match timeout(WAIT_TIME, confirmed.wait_for(|&last| last >= sequence)).await {
            Ok(_) => Ok(()),
            Err(_elapsed) => Err(Problem::busy("the terminal has not taken the input yet")),
        }
    }

    /// Confirms the input up to the number `after`, and returns the next, or an empty one.
    pub async fn next_input(&self, after: u64) -> TerminalInput {
        self.confirmed.send_replace(after);
        let mut inputs = self.input.subscribe();
        match timeout(WAIT_TIME, inputs.wait_for(|input| input.sequence > after)).await {
            Ok(Ok(input)) => input.clone(),
            _ => TerminalInput::default(),
        }
    }
}
