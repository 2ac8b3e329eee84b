//! Collects the jobs of a trace, whatever its format, with notes on what was changed or left out.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::MAX_GPUS;

use super::fit::{Latitude, spread};
use super::table::{Column, Row};
use super::{Job, Jobs, TraceError};
use crate::cluster::{AllocationSpec, counted};

pub(super) const MAX_JOBS: usize = 5_000_000;
/// The years 2010 to 2060, as a spreadsheet counts days.
const SPREADSHEET_DAYS: Range<u64> = 40_179..58_441;

/// Something that applies to some of a trace's rows. The notes come in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remark {
    UnevenGpus,
    OverTimeLimit,
    FractionalGpus,
    MigInstances,
    SeveralModels,
    OpenEnded,
    DidNotRun,
    MissingTime,
    SharedGpu,
    NoGpu,
}

impl Remark {
    fn note(self, job_count: usize) -> String {
        let jobs = counted(job_count, "job");
        match self {
            Self::UnevenGpus => {
                format!("GPUs that are uneven over the nodes are rounded up on each, for {jobs}")
            }
            Self::OverTimeLimit => format!("cut short at the time limit: {jobs}"),
            Self::FractionalGpus => format!("fractions over one GPU are rounded up, for {jobs}"),
            Self::MigInstances => format!("MIG instances are taken as slices of a GPU, for {jobs}"),
            Self::SeveralModels => format!("any model will do for {jobs} that had several"),
            Self::OpenEnded => format!("run to the end of the trace: {jobs} without an end"),
            Self::MissingTime => format!("left out: {jobs} without a start or an end"),
            Self::SharedGpu => format!("left out: {jobs} with shards or MPS, of unknown size"),
            Self::DidNotRun => format!("left out: {jobs} that did not run"),
            Self::NoGpu => format!("left out: {jobs} without a GPU"),
        }
    }
}

#[derive(Default)]
pub(super) struct JobList {
    jobs: Vec<Job>,
    count: usize,
    /// Whether jobs are checked and counted, but not kept.
    only_counts: bool,
    /// How many rows each remark applies to.
    remarks: BTreeMap<Remark, usize>,
    /// Notes on the trace as a whole.
    pub notes: Vec<String>,
    pub latitude: Latitude,
    /// What to check if no job has a GPU.
    pub advice_if_empty: Option<&'static str>,
    garbled_name: Option<TraceError>,
    /// The position and the start of each job that runs to the end of the trace.
    open_ended: Vec<(usize, Duration)>,
}

impl JobList {
    /// A list that keeps no jobs.
    pub fn counting() -> Self {
        Self { only_counts: true, ..Self::default() }
    }

    pub fn remark(&mut self, remark: Remark) {
        *self.remarks.entry(remark).or_default() += 1;
    }

    /// Reads a user's or a queue's name, and remembers the first that was not UTF-8.
    pub fn read_name(&mut self, row: &Row, column: Column) -> Option<Arc<str>> {
        if self.garbled_name.is_none() {
            self.garbled_name = row.check_encoding(column).err();
        }
        row.text(column).map(Arc::from)
    }

    /// Turns a spec whose `gpus` and amounts are totals into one with a container on each node.
    pub fn spread_total(&mut self, spec: &mut AllocationSpec, nodes: usize) {
        let total = spec.gpus;
        spec.containers = 1;
        if spread(spec, total, nodes.max(total.div_ceil(MAX_GPUS))) {
            self.remark(Remark::UnevenGpus);
        }
    }

    /// Adds a job that runs from `start` to the end of the trace.
    pub fn add_open_ended(
        &mut self,
        submit: Duration,
        start: Duration,
        spec: AllocationSpec,
    ) -> Result<(), String> {
        let position = self.jobs.len();
        self.add(Job { submit, run: Some(Duration::ZERO), spec })?;
        if self.jobs.len() > position {
            self.open_ended.push((position, start));
            self.remark(Remark::OpenEnded);
        }
        Ok(())
    }

    pub fn add(&mut self, job: Job) -> Result<(), String> {
        if job.spec.gpus == 0 && job.spec.amounts.is_none() {
            self.remark(Remark::NoGpu);
            return Ok(());
        }
        if self.count == MAX_JOBS {
            return Err(format!(
                "there are over {MAX_JOBS} jobs, which is the limit; take a shorter period"
            ));
        }
        self.count += 1;
        job.spec.check().map_err(|refusal| refusal.to_string())?;
        if let Some(limit) = job.spec.max_run_seconds
            && let Some(run) = job.run
            && run > Duration::from_secs(limit.into())
        {
            self.remark(Remark::OverTimeLimit);
        }
        if !self.only_counts {
            self.jobs.push(job);
        }
        Ok(())
    }

    /// Sorts the jobs by submission, and starts the clock at the first.
    pub fn finish(self) -> Result<Jobs, TraceError> {
        let mut jobs = self.jobs;
        let ends = jobs.iter().map(|job| job.submit + job.run.unwrap_or_default());
        let end_of_trace = ends.max().unwrap_or_default();
        for (position, start) in self.open_ended {
            jobs[position].run = Some(end_of_trace.saturating_sub(start));
        }
        jobs.sort_by_key(|job| job.submit);
        let Some(first_submit) = jobs.first().map(|job| job.submit) else {
            let advice = self.advice_if_empty.map(|advice| format!("; {advice}"));
            let problem = format!("no job that ran has a GPU{}", advice.unwrap_or_default());
            return Err(TraceError::whole(problem));
        };

        let mut notes: Vec<String> =
            self.remarks.into_iter().map(|(remark, count)| remark.note(count)).collect();
        notes.extend(self.notes);
        if look_like_spreadsheet_days(&jobs) {
            let note = "the times are read as seconds, but look like a spreadsheet's day numbers; \
                        if so, save them as dates";
            notes.push(note.into());
        }

        for job in &mut jobs {
            job.submit -= first_submit;
        }
        let jobs = Jobs {
            jobs,
            notes,
            garbled_name: self.garbled_name,
            latitude: self.latitude,
            measured: 0..0,
        };
        Ok(if jobs.are_timed() { jobs } else { jobs.into_filling() })
    }
}

fn look_like_spreadsheet_days(jobs: &[Job]) -> bool {
    jobs.iter().all(|job| SPREADSHEET_DAYS.contains(&job.submit.as_secs()))
        && jobs.iter().any(|job| job.submit.subsec_nanos() > 0)
}

/// A time limit in whole seconds, rounded up. One of 0, or too long to hold, is no limit.
pub(super) fn max_run_seconds(limit: Option<Duration>) -> Option<u32> {
    let seconds = u32::try_from(limit?.as_millis().div_ceil(1000)).ok()?;
    if seconds == 0 { None } else { Some(seconds) }
}
