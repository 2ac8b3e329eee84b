//! Lists of nodes and of jobs: the public traces, Slurm's `sacct`, or a plain CSV.

mod amounts;
mod filling;
mod fit;
mod gpu_column;
mod header;
mod job_list;
mod job_times;
mod jobs;
mod nodes;
mod sacct;
mod table;
mod tres;
mod values;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Domains, Topology};

use crate::cluster::{AllocationSpec, NodeName};
use crate::resources::{Amounts, MILLI, Slice};
pub(super) use fit::Latitude;
use job_list::{JobList, MAX_JOBS};
use table::Table;

/// The largest list of nodes or jobs.
pub const MAX_TRACE_BYTES: usize = 512 << 20;

/// Why a list could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
#[non_exhaustive]
pub struct TraceError {
    /// The line at fault, counted from 1, if one is.
    pub line: Option<usize>,
    /// What is wrong, and the fix.
    pub problem: String,
}

impl TraceError {
    fn at_line(line: usize, problem: impl Into<String>) -> Self {
        Self { line: Some(line), problem: problem.into() }
    }

    /// An error of the list as a whole.
    fn whole(problem: impl Into<String>) -> Self {
        Self { line: None, problem: problem.into() }
    }
}

/// The nodes of a simulated cluster.
#[derive(Debug, Clone)]
pub struct Fleet {
    pub(super) nodes: Vec<FleetNode>,
    pub(super) domains: Option<Arc<Domains>>,
    notes: Vec<String>,
}

#[derive(Debug, Clone)]
pub(super) struct FleetNode {
    pub name: NodeName,
    pub topology: Arc<Topology>,
    pub amounts: Amounts,
}

impl Fleet {
    /// How many nodes.
    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    /// How many GPUs.
    pub fn gpus(&self) -> usize {
        self.nodes.iter().map(|node| node.topology.gpu_count()).sum()
    }

    /// How many nodes none of these domains lists.
    pub fn nodes_outside(&self, domains: &Domains) -> usize {
        let listed: HashSet<&String> = domains.iter().flat_map(|domain| &domain.nodes).collect();
        self.nodes.iter().filter(|node| !listed.contains(&node.name.to_string())).count()
    }

    /// What was assumed or left out. Show it to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

/// The jobs of a simulation, in order of submission.
#[derive(Debug, Clone)]
pub struct Jobs {
    pub(super) jobs: Vec<Job>,
    pub(super) notes: Vec<String>,
    /// The refusal of the first user or queue name that was not UTF-8.
    pub(super) garbled_name: Option<TraceError>,
    pub(super) latitude: Latitude,
    /// Of jobs that fill the cluster: those after which the utilisation is measured. If there are
    /// none, it is measured after the last.
    pub(super) measured: Range<usize>,
}

#[derive(Debug, Clone)]
pub(super) struct Job {
    /// When the job is submitted, counted from the first submission.
    pub submit: Duration,
    /// How long the job runs. With `None` it never ends, and does not wait for GPUs either.
    pub run: Option<Duration>,
    pub spec: AllocationSpec,
}

impl Job {
    /// The GPUs asked for, in thousandths. A slice whose size depends on its GPU counts as whole.
    fn milligpus(&self) -> usize {
        self.milligpus_of_each_gpu().saturating_mul(self.spec.total_gpus())
    }

    fn milligpus_of_each_gpu(&self) -> usize {
        match self.spec.slice {
            Some(Slice::Thousandths(thousandths)) => thousandths.into(),
            _ => self.spec.gpus.min(1) * MILLI,
        }
    }
}

impl Jobs {
    /// Reads a list of jobs. The format is detected. Call [`Self::fit_to`] next.
    pub fn parse(input: &[u8]) -> Result<Self, TraceError> {
        let table = find_job_table(input)?;
        let has_gpu_column = table.column(&gpu_column::names()).is_some();
        let read = if has_gpu_column { jobs::read } else { sacct::read };
        // A job takes far more memory than its row. Not every row is a job, so a long table may
        // still be within the limit.
        if table.line_count() > MAX_JOBS {
            read(&table, &mut JobList::counting())?;
        }
        let mut list = JobList::default();
        read(&table, &mut list)?;
        list.finish()
    }

    /// How many jobs.
    pub fn count(&self) -> usize {
        self.jobs.len()
    }

    /// What was assumed or left out. Show it to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Refuses user and queue names that were not UTF-8, since two of them could look alike.
    /// Those names count only in a simulation with queues.
    pub fn check_names_for_queues(&self) -> Result<(), TraceError> {
        match &self.garbled_name {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Whether the jobs end. If not, they fill the cluster.
    pub fn are_timed(&self) -> bool {
        self.jobs.first().is_some_and(|job| job.run.is_some())
    }

    /// What each job asks for, to be changed.
    pub fn specs_mut(&mut self) -> impl Iterator<Item = &mut AllocationSpec> {
        self.jobs.iter_mut().map(|job| &mut job.spec)
    }

    /// Stretches the time between submissions, so that the jobs ask for a share `load` of the
    /// fleet's GPU time up to the last one. Jobs that never end, or all come at once, are left alone.
    pub fn stretch_to_load(&mut self, fleet: &Fleet, load: f64) {
        let gpus = |job: &Job| job.milligpus() as f64 / MILLI as f64;
        let gpu_seconds = |job: &Job| Some(job.run?.as_secs_f64() * gpus(job));
        let Some(asked) = self.jobs.iter().map(gpu_seconds).sum::<Option<f64>>() else { return };
        let span_seconds = self.jobs.last().map_or(0.0, |job| job.submit.as_secs_f64());
        let factor = asked / (load * fleet.gpus() as f64 * span_seconds);
        for job in &mut self.jobs {
            let stretched = Duration::try_from_secs_f64(factor * job.submit.as_secs_f64());
            job.submit = stretched.unwrap_or(job.submit);
        }
    }
}

/// Finds a table of jobs by its column of GPUs. If there is only one without, it names the column.
fn find_job_table(input: &[u8]) -> Result<Table<'_>, TraceError> {
    let expected = "a list of jobs needs the columns `submit`, `duration` and `gpus`, or is the \
                    output of `sacct -X -P -o JobID,Submit,Elapsed,NNodes,AllocTRES,Timelimit,\
                    User,Account`";
    let gpu_columns = [&gpu_column::names(), sacct::TRES_COLUMNS].concat();
    let error = match Table::parse(input, &gpu_columns, expected) {
        Err(error) if error.line.is_none() => error,
        found_or_damaged => return found_or_damaged,
    };
    if input.trim_ascii_start().starts_with(b"[") || input.trim_ascii_start().starts_with(b"{") {
        return Err(TraceError::whole(format!("JSON is not read; {expected}")));
    }
    let other_columns = [
        &["JobID", "JobIDRaw"],
        job_times::SUBMIT_NAMES,
        job_times::DURATION_NAMES,
        job_times::START_NAMES,
        job_times::END_NAMES,
    ];
    let Ok(table) = Table::parse(input, &other_columns.concat(), expected) else {
        return Err(error);
    };
    let is_sacct = ["JobID", "JobIDRaw", "NNodes", "Elapsed"]
        .into_iter()
        .any(|name| table.heading(table.column(&[name])) == name);
    Err(table.header_error(if is_sacct {
        "`AllocTRES` is missing, which has each job's GPUs; add it to sacct's --format"
    } else {
        "the column of GPUs is missing; name it `gpus` for each container's, or `total_gpus`"
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretching_sets_the_load() {
        let fleet = Fleet::uniform("mesh", 1, &crate::simulation::Machines::default()).unwrap();
        let mut jobs = Jobs::parse(b"submit,duration,gpus\n0,50,4\n1,50,2\n4,50,2\n").unwrap();
        jobs.stretch_to_load(&fleet, 0.5);
        let submissions: Vec<u64> = jobs.jobs.iter().map(|job| job.submit.as_secs()).collect();
        assert_eq!(submissions, [0, 25, 100]);
    }

    #[test]
    fn a_byte_that_is_not_utf8_is_refused_only_where_it_counts() {
        let in_a_job_name = Jobs::parse(b"name,gpus,user\ncaf\xE9,1,ann\n").unwrap();
        assert_eq!(in_a_job_name.check_names_for_queues(), Ok(()));

        let in_a_user = Jobs::parse(b"gpus,user\n1,ann\n2,Jos\xE9\n").unwrap();
        assert_eq!(in_a_user.count(), 2);
        assert_eq!(
            in_a_user.check_names_for_queues().unwrap_err().to_string(),
            "line 3: `user` has a byte that is not UTF-8; save the file as UTF-8"
        );

        let in_a_model = Jobs::parse(b"gpus,model\n1,Tesla\xAE\n").unwrap_err();
        assert!(in_a_model.to_string().starts_with("line 2: `model` has a byte"), "{in_a_model}");
    }
}
