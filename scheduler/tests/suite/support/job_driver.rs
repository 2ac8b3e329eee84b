//! The jobs and their cluster on a fake clock, with agents that report what a test tells them to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_scheduler::cluster::{
    Agent, AllocationId, AllocationSpec, Cluster, Command, Event, NodeAdmission, NodeName,
    NodeSettings, Report,
};
use tightknit_scheduler::jobs::{
    EndCause, Host, Job, JobCommand, JobEvent, JobId, JobRefusal, JobSpec, JobState, Jobs, Phase,
    Run, StopOrder, Submission, TaskExit,
};

use super::pairs_on_two_sockets;

/// Stands in for the service's store.
#[derive(Default)]
pub struct Store {
    allocations_made: usize,
    submissions: BTreeMap<u64, Submission>,
    pub jobs: BTreeMap<JobId, Job>,
}

impl Host for Store {
    fn new_allocation_id(&mut self, _: JobId) -> AllocationId {
        self.allocations_made += 1;
        self.allocations_made.to_string().into()
    }

    fn return_allocation_id(&mut self, _: &AllocationId) {}

    fn observe_cluster(&mut self, _: &Jobs, _: &Cluster, _: &Event) {}

    fn observe_jobs(&mut self, _: &Jobs, event: &JobEvent) {
        match event {
            JobEvent::Submission(submission) => {
                self.submissions.insert(submission.number, through_json(&**submission));
            }
            JobEvent::Job(job) => {
                let before = self.jobs.insert(job.id, through_json(job));
                let had_ended =
                    before.is_some_and(|before| matches!(before.phase, Phase::Ended(_)));
                assert!(!had_ended, "job {} changes after its end", job.id);
            }
            JobEvent::SubmissionForgotten(number) => drop(self.submissions.remove(number)),
            JobEvent::JobForgotten(id) => drop(self.jobs.remove(id)),
        }
    }

    fn observe_end(&mut self, _: &Jobs, _: u64) {}
}

fn through_json<T: serde::Serialize + serde::de::DeserializeOwned>(record: &T) -> T {
    serde_json::from_value(serde_json::to_value(record).unwrap()).unwrap()
}

#[derive(Default)]
pub struct JobDriver {
    pub cluster: Cluster,
    pub jobs: Jobs,
    pub store: Store,
    pub now: Duration,
    /// What each node's agent reports. A silent node has no entry.
    pub reports: BTreeMap<NodeName, Report>,
}

pub fn node(name: &str) -> NodeName {
    NodeName::new(name).unwrap()
}

pub fn job_id(text: &str) -> JobId {
    text.parse().unwrap()
}

pub fn job_spec(gpus: usize, change: impl FnOnce(&mut JobSpec)) -> JobSpec {
    let mut spec = JobSpec::new("job", AllocationSpec::new(gpus));
    change(&mut spec);
    spec
}

/// The exit of a task that ended by itself.
pub fn exited(code: u8) -> TaskExit {
    TaskExit { code, are_gpus_idle: true, ..TaskExit::default() }
}

/// The exit of a task that heeded its order to stop.
pub fn stopped(code: u8) -> TaskExit {
    TaskExit { was_stopped: true, ..exited(code) }
}

impl JobDriver {
    /// With nodes of these names, each with eight GPUs and an agent.
    pub fn with(names: &str) -> Self {
        let mut driver = Self::default();
        for name in names.split(' ') {
            driver.command(Command::Register(node(name), Arc::new(pairs_on_two_sockets())));
            driver.start_agent(name, "first");
        }
        driver
    }

    pub fn start_agent(&mut self, name: &str, instance: &str) {
        let agent = Agent {
            instance: instance.into(),
            launch_address: Some(name.into()),
            capabilities: Some(["jobs".into()].into()),
            no_limits: None,
        };
        self.reports.insert(node(name), Report { agent, ..Report::default() });
        self.report(name, Vec::new());
    }

    /// Handles a command, and then all that is due.
    pub fn send(&mut self, command: JobCommand) -> Result<(), JobRefusal> {
        self.jobs.handle(command, &mut self.cluster, self.now, &mut self.store)?;
        for _ in 0..10_000 {
            if self.jobs.poll_deadline().is_none_or(|deadline| deadline > self.now) {
                self.cluster.check().unwrap();
                return Ok(());
            }
            self.jobs.handle(JobCommand::Tick, &mut self.cluster, self.now, &mut self.store)?;
        }
        panic!("the jobs do not come to rest");
    }

    pub fn command(&mut self, command: Command) {
        self.send(JobCommand::Cluster(command)).unwrap();
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        let id = JobId::whole(self.jobs.next_number());
        self.send(JobCommand::Submit(spec)).unwrap();
        id
    }

    pub fn report(&mut self, name: &str, exits: Vec<(AllocationId, TaskExit)>) {
        let name = node(name);
        let release_epoch = self.cluster.health(&name).unwrap().release_epoch;
        let report = Report { release_epoch, ..self.reports[&name].clone() };
        self.send(JobCommand::Report(name, report, exits)).unwrap();
    }

    pub fn exit(&mut self, id: JobId, name: &str, exit: TaskExit) {
        let allocation = self.run(id).allocation.clone();
        self.report(name, vec![(allocation, exit)]);
    }

    pub fn admit(&mut self, name: &str, admission: NodeAdmission) {
        self.command(Command::Configure(
            node(name),
            NodeSettings { admission, ..NodeSettings::default() },
        ));
    }

    /// Lets time pass, in which the agents that are not silent keep reporting.
    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for name in Vec::from_iter(self.reports.keys().map(ToString::to_string)) {
                self.report(&name, Vec::new());
            }
            self.command(Command::Tick);
        }
    }

    /// Replaces the jobs by what the store has.
    pub fn restart(&mut self) {
        self.jobs = Jobs::default();
        for submission in self.store.submissions.values() {
            self.jobs.apply(JobEvent::Submission(Box::new(submission.clone())));
        }
        for job in self.store.jobs.values() {
            self.jobs.apply(JobEvent::Job(job.clone()));
        }
        self.send(JobCommand::Tick).unwrap();
    }

    pub fn state(&self, id: JobId) -> JobState {
        self.jobs.status(id).unwrap().state
    }

    #[track_caller]
    pub fn run(&self, id: JobId) -> &Run {
        self.jobs.job(id).and_then(Job::run).expect("the job runs")
    }

    pub fn nodes_of(&self, id: JobId) -> String {
        self.run(id).instances.keys().map(ToString::to_string).collect()
    }

    pub fn order(&self, id: JobId) -> Option<StopOrder> {
        Some(self.run(id).stop.as_ref()?.order)
    }

    pub fn causes(&self, id: JobId) -> Vec<EndCause> {
        self.jobs.job(id).unwrap().attempts.iter().map(|attempt| attempt.cause.clone()).collect()
    }

    pub fn reason(&self, id: JobId) -> String {
        self.jobs.explain(&self.jobs.status(id).unwrap()).unwrap_or_default()
    }
}
