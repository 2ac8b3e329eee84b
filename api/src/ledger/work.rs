//! Works out what a node's agent should run.

use tightknit_client::shared::Capabilities;
use tightknit_client::{JobTask, Task, Work};
use tightknit_scheduler::cluster::{Allocation, AllocationId, NodeName, Refusal};
use tightknit_scheduler::jobs::{Job, Run, StopOrder};

use super::Ledger;
use crate::convert::allocation::{CliqueEndpoint, containers, revision};
use crate::store::LaunchRecord;

/// An agent's request for its work.
pub(crate) struct WorkQuery<'a> {
    pub node: &'a NodeName,
    /// The revision that the agent already has.
    pub known_revision: Option<&'a str>,
    /// What the agent that asks can do.
    pub capabilities: &'a Capabilities,
    /// The URL at which ranks reach the service.
    pub service_url: &'a str,
}

/// What runs on an allocation.
#[derive(Clone, Copy)]
enum Command<'a> {
    Job(&'a Job, &'a Run),
    Launch(&'a LaunchRecord),
}

impl Command<'_> {
    /// A task's `stop` and `kill_after_seconds`, which are all of it that can change.
    fn stop_order(self) -> (bool, Option<u32>) {
        match self {
            Self::Launch(record) => (record.stop, None),
            Self::Job(_, run) => match run.stop.as_ref().map(|stop| stop.order) {
                None => (false, None),
                Some(StopOrder::Notice(_)) => (true, None),
                Some(StopOrder::KillAfter(seconds)) => (true, Some(seconds)),
            },
        }
    }
}

impl Ledger {
    /// A node's work. If the agent has the current revision, the reply lists no tasks.
    pub fn work(&self, query: &WorkQuery) -> Result<Work, Refusal> {
        let node = self.node(query.node)?;
        let mut commands: Vec<(&AllocationId, Command)> = Vec::new();
        for holder in &node.holders {
            let id = holder.0;
            if let Some(command) = self.command_on(id, query.capabilities) {
                commands.push((id, command));
            }
        }
        commands.sort_by_key(|&(id, _)| id);

        let mut work = Work::default();
        work.endings = node.health.release_epoch;
        let orders =
            Vec::from_iter(commands.iter().map(|(id, command)| (id, command.stop_order())));
        work.revision = revision((work.endings, orders));
        // The environment of a large gang takes time to make, so it is not made again.
        if query.known_revision == Some(&work.revision) {
            return Ok(work);
        }
        for (id, command) in commands {
            work.tasks.push(self.task(self.allocation(id)?, command, query));
        }
        Ok(work)
    }

    fn command_on(&self, id: &AllocationId, capabilities: &Capabilities) -> Option<Command<'_>> {
        match self.jobs.job_on(id) {
            // An older agent that has replaced the job's own is another instance, so the job counts
            // its task as lost.
            Some(_) if !capabilities.runs_jobs() => None,
            Some(job) => Some(Command::Job(job, job.run()?)),
            None => self.launches.record(id).map(Command::Launch),
        }
    }

    fn task(&self, allocation: &Allocation, command: Command, query: &WorkQuery) -> Task {
        let mut task = Task::default();
        task.allocation = allocation.id.to_string();
        task.wants_exit = true;
        (task.stop, task.kill_after_seconds) = command.stop_order();
        let secret = Some(self.secret(allocation));
        let endpoint = CliqueEndpoint { url: query.service_url, secret };
        task.containers = containers(&self.cluster, allocation, Some(&endpoint), Some(query.node));
        match command {
            Command::Job(job, run) => self.add_job(&mut task, job, run, allocation, query.node),
            Command::Launch(record) => add_launch(&mut task, record, query),
        }
        task
    }

    fn add_job(
        &self,
        task: &mut Task,
        job: &Job,
        run: &Run,
        allocation: &Allocation,
        node: &NodeName,
    ) {
        let number = job.id.number;
        let Some(submission) = self.jobs.submission(number) else { return };
        let Some(command) = self.job_commands.get(number) else { return };
        let mut of_job = JobTask::default();
        of_job.id = job.id.to_string();
        of_job.name = submission.spec.name.clone();
        of_job.attempt = job.attempts.len();
        of_job.container_count = allocation.containers.len();
        for (index, container) in allocation.containers.iter().enumerate() {
            if container.node == *node {
                of_job.container_indices.push(index);
            }
        }
        of_job.options = command.options.clone();
        of_job.options.check_nodes = job.checks_nodes(&submission.spec);

        task.job = Some(of_job);
        task.launch = command.launch.clone();
        task.owner = command.owner.clone();
        task.instance = run.instances.get(node).cloned().unwrap_or_default();
        task.first_address = run.first_address.clone();
    }
}

fn add_launch(task: &mut Task, record: &LaunchRecord, query: &WorkQuery) {
    task.owner = record.owner.clone();
    task.instance = record.instances.get(query.node).cloned().unwrap_or_default();
    task.first_address = record.first_address.clone();
    if query.capabilities.missing_for(&record.launch).is_empty() {
        task.launch = record.launch.clone();
    } else {
        // An older agent has replaced the one that the launch was checked against, and might fail
        // to parse the whole reply. It gets no command, and reports the task as failed.
        task.stop = true;
    }
}
