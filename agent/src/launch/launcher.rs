//! What a run holds on this machine: its ranks, locks and guard, and the order of letting them go.

use std::io;
use std::process::{Command, Stdio};

use tightknit_client::env;
use tightknit_client::shared::random_token;

use super::cleanup::{Cleanup, Guard, ServiceAllocation};
use super::inbox::Inbox;
use super::process::{Process, explain_start_failure, set_grant_env};
use super::rank_env::RankSpec;
use super::relay::Relays;
use super::supervise::{Ending, RunningRank, StopRule, supervise};
use crate::error::AgentError;
use crate::gpu_locks::Lock;

/// The state of the process that starts and supervises a machine's ranks. It must be ended with
/// [`Self::finish`].
pub(super) struct Launcher {
    inbox: Inbox,
    /// What must be cleaned up so far. The guard is sent a copy after each change.
    cleanup: Cleanup,
    guard: Guard,
    ranks: Vec<RunningRank>,
    locks: Vec<Lock>,
    relays: Relays,
}

impl Launcher {
    /// Takes over this process's signals, and starts the guard.
    pub fn new(guard_command: Command) -> Result<Self, AgentError> {
        let run_id = random_token().map_err(AgentError::host("get random bytes"))?;
        let inbox = Inbox::open(&run_id).map_err(AgentError::host("catch signals"))?;
        let guard =
            Guard::start(guard_command).map_err(AgentError::host("start the job's guard"))?;
        let relays =
            Relays::new(Box::new(io::stdout()), Box::new(io::stderr()), true, inbox.stop_flag());
        let cleanup = Cleanup { run_id, ..Cleanup::default() };
        Ok(Self { inbox, cleanup, guard, ranks: Vec::new(), locks: Vec::new(), relays })
    }

    /// The random id of the run. It marks every process that the run starts.
    pub fn run_id(&self) -> &str {
        &self.cleanup.run_id
    }

    pub fn allocation(&self) -> Option<&ServiceAllocation> {
        self.cleanup.allocation.as_ref()
    }

    /// Records an allocation that must be released when the run ends.
    pub fn record_allocation(&mut self, allocation: ServiceAllocation) {
        self.cleanup.allocation = Some(allocation);
        self.guard.update(&self.cleanup);
    }

    /// Keeps GPU locks until the run ends.
    pub fn hold_locks(&mut self, locks: Vec<Lock>) {
        self.locks.extend(locks);
    }

    /// A signal that asks the run to stop, if one has come since the last call.
    pub fn take_stop_signal(&mut self) -> Option<i32> {
        self.inbox.take_stop_signal()
    }

    /// Starts a rank's process, and the relays of its output. Only rank 0 gets our standard input.
    pub fn start_rank(&mut self, spec: &RankSpec, mut command: Command) -> Result<(), AgentError> {
        set_grant_env(&mut command, &spec.env);
        let stdin = if spec.rank == 0 { Stdio::inherit() } else { Stdio::null() };
        command
            .env(env::RUN_ID, self.run_id())
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = Process::start(&mut command, spec.cpus)
            .map_err(|error| explain_start_failure(&command, &error))?;
        self.cleanup.process_groups.push(process.group());
        self.guard.update(&self.cleanup);

        let relayed = self.relays.start(spec.rank, &mut process.child);
        self.ranks.push(RunningRank { rank: spec.rank, gpu: spec.gpu, process });
        relayed.map_err(AgentError::host("start a thread"))
    }

    /// Returns when all ranks have ended, or have been told to stop and have had their grace.
    pub fn supervise(&mut self, rule: &StopRule) -> Result<Ending, AgentError> {
        let verdict = supervise(&self.ranks, &mut self.inbox, rule, || {});
        Ok(verdict.map_err(AgentError::host("watch the ranks"))?.ending)
    }

    /// Kills what is left of the run, frees its GPUs, and passes on the last output.
    ///
    /// A failed cleanup outranks the run's `outcome`, and that outranks a failure to write output.
    pub fn finish(self, outcome: Result<Ending, AgentError>) -> Result<Ending, AgentError> {
        let Self { mut inbox, cleanup, guard, ranks, locks, relays } = self;
        let cleaned_up = cleanup.run(|| inbox.take_stop_signal().is_some());
        drop(guard);
        drop(ranks);
        drop(locks);
        // The GPUs are free from here on, so a slow reader such as a pager may take its time.
        let relayed = relays.finish(|| inbox.take_stop_signal().is_some());

        cleaned_up?;
        let ending = outcome?;
        relayed.map_err(AgentError::host("write the ranks' output"))?;
        Ok(ending)
    }
}
