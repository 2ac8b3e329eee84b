//! The command loop: carries out a command, and then the steps that follow from it.

use std::time::Duration;

use super::attempt::{Overuse, Run, TaskExit};
use super::command::{Host, JobCommand, JobEvent, JobRefusal};
use super::id::JobId;
use super::model::{End, Job, Outcome, Phase};
use super::reconcile::Step;
use super::state::{Jobs, Subject};
use crate::cluster::{
    AllocationId, AllocationSpec, Cluster, Command, Event, NodeName, Refusal, millis,
};

/// The most steps that follow one command, so that no caller waits long. Ticks take the rest.
const MAX_STEPS: usize = 256;
/// The pause before a job asks again, after it found the pending queue full.
const FULL_QUEUE_PAUSE: Duration = Duration::from_secs(10);

impl Jobs {
    /// Carries out a command, and then lets the jobs follow. A refused command changes nothing.
    ///
    /// Once there are jobs, every command for `cluster` must come this way.
    pub fn handle(
        &mut self,
        command: JobCommand,
        cluster: &mut Cluster,
        now: Duration,
        host: &mut dyn Host,
    ) -> Result<(), JobRefusal> {
        let mut turn = Turn { jobs: self, cluster, host, now };
        match command {
            JobCommand::Cluster(command) => turn.send(command)?,
            JobCommand::Report(node, report, exits) => {
                turn.send(Command::Report(node.clone(), report))?;
                for (allocation, exit) in exits {
                    turn.jobs.note_exit(&allocation, &node, exit, now);
                }
            }
            JobCommand::Overuse(allocation, overuse) => turn.note_overuse(&allocation, overuse),
            JobCommand::Submit(spec) => turn.submit(turn.jobs.submit(spec, turn.cluster, now)?),
            JobCommand::Cancel(id) => {
                if let Some(event) = turn.jobs.cancel(id, now)? {
                    turn.emit(event);
                }
            }
            JobCommand::SetPriority(number, priority) => {
                turn.emit(turn.jobs.set_priority(number, priority, turn.cluster)?);
            }
            JobCommand::Tick => turn.tick(),
        }
        turn.catch_up();
        Ok(())
    }

    /// Notes the exit of a running attempt's task. Any other exit is a repeat, and is ignored.
    fn note_exit(
        &mut self,
        allocation: &AllocationId,
        node: &NodeName,
        exit: TaskExit,
        now: Duration,
    ) {
        let Some(job) = self.job_on(allocation) else { return };
        if !job.run().is_some_and(|run| run.instances.contains_key(node)) {
            return;
        }
        let id = job.id;
        let progress = self.progress.entry(id).or_default();
        if progress.exits.get(node) == Some(&exit) {
            return;
        }
        // A task that obeyed an order which has since been withdrawn leaves the others alone too.
        if exit.is_failure() || exit.was_stopped {
            progress.failure_seen_at.get_or_insert(now);
        }
        progress.exits.insert(node.clone(), exit);
        self.dirty.push(Subject::Job(id));
    }

    /// The jobs on which an event of the cluster bears.
    fn concerned_by(&self, event: &Event, cluster: &Cluster) -> Vec<JobId> {
        let job_on = |allocation| self.job_on(allocation).map(|job| job.id);
        match event {
            Event::Allocation(allocation) => Vec::from_iter(job_on(&allocation.id)),
            Event::Health(name, after) => {
                let is_unchanged = cluster.health(name).is_some_and(|before| {
                    before.silent == after.silent
                        && before.agent == after.agent
                        && before.faults == after.faults
                        && before.mig.faults == after.mig.faults
                });
                if is_unchanged || self.running_jobs() == 0 {
                    return Vec::new();
                }
                let Some(node) = cluster.node(name) else { return Vec::new() };
                node.holders.iter().filter_map(|holder| job_on(holder.0)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// All that the steps after one command work on.
struct Turn<'a> {
    jobs: &'a mut Jobs,
    cluster: &'a mut Cluster,
    host: &'a mut dyn Host,
    now: Duration,
}

impl Turn<'_> {
    fn emit(&mut self, event: JobEvent) {
        self.host.observe_jobs(self.jobs, &event);
        self.jobs.apply(event);
    }

    /// Sends the cluster a command, and marks the jobs that it concerns.
    fn send(&mut self, command: Command) -> Result<(), Refusal> {
        self.cluster.handle(command, self.now, |cluster, event| {
            self.host.observe_cluster(self.jobs, cluster, event);
            for id in self.jobs.concerned_by(event, cluster) {
                self.jobs.dirty.push(Subject::Job(id));
            }
        })
    }

    /// A new job asks for its GPUs before any other step, while the cluster is still as it was
    /// when the request was checked.
    fn submit(&mut self, event: JobEvent) {
        let number = self.jobs.next_number();
        self.emit(event);
        self.follow_submission(number);
        self.follow_job(JobId::whole(number));
    }

    /// Keeps the largest overuse of a running attempt.
    fn note_overuse(&mut self, allocation: &AllocationId, overuse: Overuse) {
        let Some(job) = self.jobs.job_on(allocation) else { return };
        let Some(run) = job.run().filter(|run| run.instances.contains_key(&overuse.node)) else {
            return;
        };
        let id = job.id;
        if run.overuse.as_ref().is_none_or(|known| known.used_mib < overuse.used_mib) {
            let run = Run { overuse: Some(Box::new(overuse)), ..run.clone() };
            self.emit(JobEvent::Job(job.with_phase(Phase::Running(Box::new(run)))));
        }
        // Agents repeat an overuse, so a later change of the queue's `stop_overuse` takes effect.
        self.jobs.dirty.push(Subject::Job(id));
    }

    fn tick(&mut self) {
        while let Some(&(deadline, id)) = self.jobs.timers.first()
            && deadline <= self.now
        {
            self.jobs.timers.pop_first();
            self.jobs.dirty.push(Subject::Job(id));
        }
        for _ in 0..MAX_STEPS {
            let Some(event) = self.jobs.next_to_forget(self.now) else { break };
            self.emit(event);
        }
    }

    fn catch_up(&mut self) {
        for _ in 0..MAX_STEPS {
            match self.jobs.dirty.pop() {
                Some(Subject::Submission(number)) => self.follow_submission(number),
                Some(Subject::Job(id)) => self.follow_job(id),
                None => return,
            }
        }
    }

    fn follow_submission(&mut self, number: u64) {
        let Some(entry) = self.jobs.entries.get(&number) else { return };
        if entry.ended_ms().is_none() {
            if let Some(event) = self.jobs.admit(entry, self.now) {
                self.emit(event);
            }
            return;
        }
        self.host.observe_end(self.jobs, number);
        // A job of an array that was cancelled before it had a record has ended without an event.
        let of_submission = JobId::whole(number)..JobId::whole(number + 1);
        let awaited = self.jobs.dependents.range(of_submission).map(|(&id, _)| id);
        for id in Vec::from_iter(awaited) {
            self.jobs.wake_dependents_of(id);
        }
    }

    fn follow_job(&mut self, id: JobId) {
        if self.jobs.job(id).and_then(Job::run).is_some_and(|run| run.stop.is_some()) {
            self.jobs.progress.entry(id).or_default().ordered_at.get_or_insert(self.now);
        }
        match self.jobs.next_step(id, self.cluster, self.now) {
            Step::Allocate(spec) => self.allocate(id, spec),
            Step::Update(job, command) => {
                if let Some(progress) = self.jobs.progress.get_mut(&id) {
                    progress.ordered_at = None;
                }
                self.emit(JobEvent::Job(job));
                if let Some(release) = command {
                    self.send(release).expect("the release of a live allocation is never refused");
                }
            }
            Step::Send(command) => {
                // A priority that the queue has since come to refuse is left as it is.
                let _ = self.send(command);
            }
            Step::Wait(until) => self.jobs.timers.extend(until.map(|time| (time, id))),
        }
    }

    fn allocate(&mut self, id: JobId, spec: AllocationSpec) {
        let allocation = self.host.new_allocation_id(id);
        let outcome = self.send(Command::Allocate(allocation.clone(), spec));
        if outcome.is_err() {
            self.host.return_allocation_id(&allocation);
        }
        let phase = match outcome {
            Ok(()) => Phase::Queued(allocation),
            Err(Refusal::TooManyWaiting) => {
                self.jobs.timers.insert((self.now + FULL_QUEUE_PAUSE, id));
                return;
            }
            Err(refusal) => Phase::Ended(End {
                outcome: Outcome::Failed,
                at_ms: millis(self.now),
                refusal: Some(refusal.to_string()),
            }),
        };
        if let Some(job) = self.jobs.job(id) {
            self.emit(JobEvent::Job(job.with_phase(phase)));
        }
    }
}
