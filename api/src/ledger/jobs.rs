//! The ledger's calls for jobs.

use tightknit_client as wire;

use tightknit_scheduler::cluster::{Allocation, AllocationId, NodeName, Report};
use tightknit_scheduler::jobs::{
    Job, JobCommand, JobEvent, JobId, JobRefusal, JobSpec, JobStatus, Jobs, Overuse, Submission,
};

use super::Ledger;
use super::job_commands::JobCommands;
use crate::convert;
use crate::convert::allocation::revision;
use crate::problem::Problem;
use crate::store::{JobCommandRecord, LogTailRecord, StoreError};

/// Rebuilds the jobs from what is stored.
pub(super) fn recover(
    mut submissions: Vec<Submission>,
    records: Vec<Job>,
    commands: &JobCommands,
) -> Result<Jobs, StoreError> {
    let mut jobs = Jobs::default();
    // The store has them in the order of their keys, in which 10 comes before 9.
    submissions.sort_by_key(|submission| submission.number);
    for submission in submissions {
        let number = submission.number;
        if commands.get(number).is_none() {
            return Err(StoreError::Damaged(format!("job {number} has no command")));
        }
        jobs.apply(JobEvent::Submission(Box::new(submission)));
    }
    for job in records {
        jobs.apply(JobEvent::Job(job));
    }
    Ok(jobs)
}

impl Ledger {
    /// Submits a job or an array, or finds the one that an earlier request with the same key made.
    pub fn submit(&mut self, spec: JobSpec, command: JobCommandRecord) -> Result<JobId, Problem> {
        if let Some(earlier) = self.job_commands.find_repeated(&command)? {
            return Ok(JobId::whole(earlier));
        }
        self.job_commands.check_room_for(&command)?;
        let exposed = self.exposed_to_tests(&spec.allocation);
        // The command goes in first, because the recorder stores it with the submission.
        let number = self.jobs.next_number();
        self.job_commands.insert(number, command);
        if let Err(refusal) = self.handle(JobCommand::Submit(spec)) {
            self.job_commands.remove(number);
            if let JobRefusal::Cluster(cause) = &refusal
                && self.make_way(exposed, cause)
            {
                return Err(Problem::making_way());
            }
            return Err(refusal.into());
        }
        Ok(JobId::whole(number))
    }

    /// Takes an agent's report, with the exits of its tasks.
    pub fn take_report(
        &mut self,
        node: NodeName,
        report: Report,
        exits: Vec<wire::TaskExit>,
    ) -> Result<(), Problem> {
        let mut exits_of_jobs = Vec::new();
        for exit in exits {
            let id = AllocationId::from(exit.allocation.clone());
            let run = self.jobs.job_on(&id).and_then(Job::run);
            if !run.is_some_and(|run| run.instances.contains_key(&node)) {
                self.launches.note_exit(&id, &node, exit.code, &mut self.outbox);
                continue;
            }
            if !exit.tail.is_empty() {
                self.tails.offer(&id, &node, &exit.tail);
            }
            let are_gpus_idle = self.is_idle_on(&id, &node, &report);
            exits_of_jobs.push((id, convert::job_request::task_exit(exit, are_gpus_idle)));
        }
        Ok(self.handle(JobCommand::Report(node, report, exits_of_jobs))?)
    }

    /// Takes an agent's word on the tasks that have used more GPU memory than their share.
    pub fn take_overuses(
        &mut self,
        node: &NodeName,
        overuses: Vec<wire::TaskOveruse>,
    ) -> Result<(), Problem> {
        for wire::TaskOveruse { allocation, gpu, used_mib, booked_mib, .. } in overuses {
            let overuse = Overuse { node: node.clone(), gpu, used_mib, booked_mib };
            self.handle(JobCommand::Overuse(allocation.into(), overuse))?;
        }
        Ok(())
    }

    /// Whether a node's report shows no process on an allocation's GPUs or MIG instances.
    fn is_idle_on(&self, id: &AllocationId, node: &NodeName, report: &Report) -> bool {
        let containers = self.cluster.allocation(id).map_or(&[][..], |held| &held.containers);
        containers.iter().filter(|container| container.node == *node).all(|container| {
            match container.slice.as_ref().and_then(|slice| slice.mig_uuid.as_ref()) {
                Some(uuid) => !report.mig.busy.contains(uuid),
                None => (container.gpus & report.busy).is_empty(),
            }
        })
    }

    /// A job or a whole array as it stands.
    pub fn job(&self, id: JobId) -> Result<JobStatus<'_>, JobRefusal> {
        self.jobs.status(id).ok_or(JobRefusal::UnknownJob(id))
    }

    /// What the jobs of a submission run.
    pub fn job_command(&self, number: u64) -> Option<&JobCommandRecord> {
        self.job_commands.get(number)
    }

    /// The last output of the attempt on this allocation, if it failed.
    pub fn log_tail(&self, id: &AllocationId) -> Option<&LogTailRecord> {
        self.tails.get(id)
    }

    /// Adds to the view of an allocation what runs on it.
    pub fn with_command(
        &self,
        allocation: &Allocation,
        mut view: wire::Allocation,
    ) -> wire::Allocation {
        if let Some(job) = self.jobs.job_on(&allocation.id) {
            view.job = Some(job.id.to_string());
            view.job_name = self.jobs.submission(job.id.number).map(|of| of.spec.name.clone());
        }
        view.exit_code = self.launches.record(&allocation.id).and_then(|launch| launch.exit_code);
        if let Some(code) = view.exit_code {
            view.revision = revision((&view.revision, code));
        }
        view
    }
}
