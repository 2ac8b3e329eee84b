//! Turns each event of the jobs into records for the store, events for the journal, and wake-ups.

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use tightknit_client::Event as JournalEvent;
use tightknit_client::shared::EventKind;
use tightknit_scheduler::cluster::{AllocationId, Cluster, Event};
use tightknit_scheduler::jobs::{Host, Job, JobEvent, JobId, Jobs, Outcome, Phase, Submission};
use tightknit_scheduler::shared::listed;

use super::keys::AllocationKeys;
use super::recorder::Recorder;
use super::watchers::Topic;
use crate::store::Change;

const SECRET_BYTES: usize = 16;

impl Host for Recorder<'_> {
    fn new_allocation_id(&mut self, job: JobId) -> AllocationId {
        let id = self.keys.unused_id(self.stamp.now);
        let command = self.job_commands.get(job.number).expect("every submission has its command");
        let key = hmac::Key::new(HMAC_SHA256, command.secret.as_bytes());
        let tag = hmac::sign(&key, id.to_string().as_bytes());
        let secret = hex::encode(&tag.as_ref()[..SECRET_BYTES]);
        self.keys.insert(id.clone(), AllocationKeys { secret, idempotency_key: None });
        id
    }

    fn return_allocation_id(&mut self, id: &AllocationId) {
        self.keys.remove(id);
    }

    fn observe_cluster(&mut self, _: &Jobs, cluster: &Cluster, event: &Event) {
        self.record(cluster, event);
    }

    fn observe_jobs(&mut self, jobs: &Jobs, event: &JobEvent) {
        match event {
            JobEvent::Submission(submission) => {
                self.record_submission(jobs.submission(submission.number), submission);
            }
            JobEvent::Job(job) => self.record_job(jobs.job(job.id), job),
            JobEvent::SubmissionForgotten(number) => {
                self.job_commands.remove(*number);
                self.outbox.store(Change::submission(*number, None));
                self.outbox.store(Change::job_command(*number, None));
            }
            JobEvent::JobForgotten(id) => self.outbox.store(Change::job(*id, None)),
        }
    }

    fn observe_end(&mut self, _: &Jobs, number: u64) {
        self.job_commands.retire(number, self.outbox);
    }
}

impl Recorder<'_> {
    fn record_submission(&mut self, before: Option<&Submission>, after: &Submission) {
        let number = after.number;
        let id = JobId::whole(number);
        self.outbox.store(Change::submission(number, Some(after)));
        self.outbox.watchers.wake_submission(number);

        let Some(before) = before else {
            self.outbox.store(Change::job_command(number, self.job_commands.get(number)));
            self.job_event(EventKind::JobSubmitted, id).detail = Some(after.spec.name.clone());
            return;
        };
        let detail = match after.cancellation.filter(|_| before.cancellation.is_none()) {
            None => format!("priority {}", after.spec.allocation.priority),
            Some(cancellation) => match cancellation.failed_dependency {
                Some(failed) => format!("cancelled, since job {failed} did not succeed"),
                None => "cancelled".into(),
            },
        };
        self.job_event(EventKind::JobChanged, id).detail = Some(detail);
    }

    fn record_job(&mut self, before: Option<&Job>, after: &Job) {
        // A new job that is due needs no record: after a restart it would become due again.
        if before.is_none() && !after.is_cancelled {
            return;
        }
        let id = after.id;
        self.outbox.store(Change::job(id, Some(after)));
        self.outbox.wake(Topic::Job(id));
        self.outbox.wake(Topic::Job(JobId::whole(id.number)));

        let run_before = before.and_then(Job::run);
        for node in after.run().or(run_before).iter().flat_map(|run| run.instances.keys()) {
            self.outbox.wake(Topic::Work(node.clone()));
        }
        match (run_before, after.run()) {
            (None, Some(run)) => {
                let nodes = listed(run.instances.keys());
                let event = self.job_event(EventKind::JobStarted, id);
                event.allocation = Some(run.allocation.to_string());
                event.detail = Some(format!("attempt {} on {nodes}", after.attempts.len()));
            }
            (Some(_), None) => self.record_end_of_attempt(after),
            (None, None) => {
                if let Some(outcome) = outcome_name(after) {
                    self.job_event(EventKind::JobEnded, id).detail = Some(outcome.into());
                }
            }
            (Some(earlier), Some(run)) => {
                if let Some(overuse) = run.overuse.as_ref().filter(|_| earlier.overuse.is_none()) {
                    let event = self.job_event(EventKind::JobOveruse, id);
                    event.allocation = Some(run.allocation.to_string());
                    event.node = Some(overuse.node.to_string());
                    event.detail = Some(overuse.to_string());
                }
            }
        }
    }

    fn record_end_of_attempt(&mut self, job: &Job) {
        let Some(attempt) = job.attempts.last() else { return };
        self.tails.settle(attempt, self.outbox);
        self.note_blame(job.id, attempt);
        let (kind, detail) = match outcome_name(job) {
            Some(outcome) => (EventKind::JobEnded, format!("{outcome}: {attempt}")),
            None => (EventKind::JobRequeued, attempt.to_string()),
        };
        let event = self.job_event(kind, job.id);
        event.allocation = Some(attempt.allocation.to_string());
        event.detail = Some(detail);
    }

    fn job_event(&mut self, kind: EventKind, id: JobId) -> &mut JournalEvent {
        let event = self.outbox.event(kind, self.stamp);
        event.job = Some(id.to_string());
        event
    }
}

/// `None` unless the job has ended.
fn outcome_name(job: &Job) -> Option<&'static str> {
    let Phase::Ended(end) = &job.phase else { return None };
    Some(match end.outcome {
        Outcome::Succeeded => "succeeded",
        Outcome::Failed => "failed",
        Outcome::Cancelled => "cancelled",
    })
}
