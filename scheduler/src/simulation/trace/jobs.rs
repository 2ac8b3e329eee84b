//! A list of jobs: Alibaba's pods, or a plain CSV. `sacct` has a reader of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::table::{Column, Row, Table};
use super::{Job, Jobs, TraceError, sacct, values};
use crate::cluster::names::counted;
use crate::cluster::{Conditions, Demand};

const MAX_JOBS: usize = 5_000_000;
/// The years 2010 to 2060, as a spreadsheet counts.
const SPREADSHEET_DAYS: std::ops::Range<u64> = 40_179..58_441;
const GPUS: &[&str] = &["gpus", "num_gpu", "gpu", "num_gpus", "gpu_count"];

/// The jobs read so far, and how many rows each remark applies to.
#[derive(Default)]
pub(super) struct Reading {
    jobs: Vec<Job>,
    remarks: BTreeMap<&'static str, usize>,
    pub notes: Vec<String>,
    garbled_name: Option<TraceError>,
}

impl Reading {
    /// `remark` has `{}` for the number of jobs.
    pub fn remark(&mut self, remark: &'static str) {
        *self.remarks.entry(remark).or_default() += 1;
    }

    /// Reads a user's or a queue's name, and remembers the first that was not UTF-8.
    pub fn name(&mut self, row: &Row, column: Column) -> Option<Arc<str>> {
        if self.garbled_name.is_none() {
            self.garbled_name = row.check_encoding(column).err();
        }
        row.text(column).map(Into::into)
    }

    pub fn add(&mut self, job: Job) -> Result<(), String> {
        if job.demand.gpus == 0 {
            self.remark("left out: {} without a GPU");
        } else if self.jobs.len() == MAX_JOBS {
            return Err(format!("there are over {MAX_JOBS} jobs, which is the limit"));
        } else {
            job.demand.check().map_err(|refusal| refusal.to_string())?;
            if job
                .demand
                .max_run_seconds
                .zip(job.run)
                .is_some_and(|(limit, run)| run > Duration::from_secs(limit.into()))
            {
                self.remark("cut short at the time limit: {}");
            }
            self.jobs.push(job);
        }
        Ok(())
    }
}

impl Jobs {
    /// Reads a list of jobs. The format is detected.
    pub fn parse(input: &[u8]) -> Result<Self, TraceError> {
        let expected = "a list of jobs needs the columns `submit`, `duration` and `gpus`, or is the output of \
                        `sacct -X -P -o JobID,Submit,Elapsed,NNodes,AllocTRES,Timelimit,User,Account`";
        let table = Table::parse(input, &[GPUS, sacct::RESOURCES].concat(), expected)?;
        let mut reading = Reading::default();
        match table.column(GPUS) {
            Some(_) => read_plain(&table, &mut reading),
            None => sacct::read(&table, &mut reading),
        }?;
        let Reading { mut jobs, remarks, mut notes, garbled_name } = reading;
        notes.splice(
            ..0,
            remarks.into_iter().map(|(remark, count)| remark.replace("{}", &counted(count, "job"))),
        );
        jobs.sort_by_key(|job| job.submit);
        let first =
            jobs.first().ok_or_else(|| TraceError::whole("no job that ran has a GPU"))?.submit;
        let could_be_days = jobs.iter().all(|job| SPREADSHEET_DAYS.contains(&job.submit.as_secs()));
        if could_be_days && jobs.iter().any(|job| job.submit.subsec_nanos() > 0) {
            notes.push("the times are read as seconds, but look like a spreadsheet's day numbers; if so, save them as dates".into());
        }
        jobs.iter_mut().for_each(|job| job.submit -= first);
        let jobs = Self { jobs, notes, garbled_name };
        Ok(if jobs.are_timed() { jobs } else { jobs.into_filling() })
    }
}

/// The whole seconds that a limit allows.
pub(super) fn run_limit(limit: Option<Duration>) -> Option<u32> {
    limit
        .and_then(|limit| u32::try_from(limit.as_millis().div_ceil(1000)).ok())
        .filter(|&seconds| seconds > 0)
}

pub(super) fn of_model(model: Option<&str>) -> Option<Arc<Conditions>> {
    model.map(|model| Arc::new(Conditions { model: Some(model.into()), ..Conditions::default() }))
}

fn read_plain(table: &Table, reading: &mut Reading) -> Result<(), TraceError> {
    let columns = [
        GPUS,
        &["gpu_milli"],
        &["containers", "nodes"],
        &["submit", "submit_time", "submit_seconds", "arrival", "arrival_time", "creation_time"],
        &["duration", "duration_seconds", "run_seconds", "runtime", "run_time", "elapsed"],
        &["start", "start_time", "scheduled_time"],
        &["end", "end_time", "deletion_time"],
        &["max_run_seconds", "time_limit"],
        &["priority"],
        &["queue"],
        &["user"],
        &["model"],
        &["name", "id", "job", "job_id"],
    ]
    .map(|names| table.column(names));
    let [
        gpus,
        milli,
        containers,
        submit,
        duration,
        start,
        end,
        limit,
        priority,
        queue,
        user,
        model,
        _,
    ] = columns;
    if submit.or(start).is_some() && duration.or(end).is_none() {
        return Err(table
            .refuse_header("jobs have a time of submission but no end; add a column `duration`"));
    }
    reading.notes.extend(table.unread(&columns).map(|note| format!("of the jobs, {note}")));
    let times = |row: &Row| {
        let submit = submit
            .or(start)
            .map_or(Ok(Duration::ZERO), |column| row.need(Some(column), values::time))?;
        if duration.is_some() || end.is_none() {
            return Ok((
                submit,
                duration.map(|_| row.need(duration, values::duration)).transpose()?,
            ));
        }
        let run = row
            .need(end, values::time)?
            .checked_sub(row.get(start, values::time)?.unwrap_or(submit));
        run.map(|run| (submit, Some(run))).ok_or("the job ends before it starts".to_owned())
    };
    table.each_row(|row| {
        let asked = row.need(gpus, values::number)?;
        if asked.fract() > 0.0
            || (asked == 1.0 && row.get(milli, values::number)?.is_some_and(|milli| milli < 1000.0))
        {
            reading.remark("fractional GPUs are rounded up, for {}");
        }
        let (submit, run) = times(row)?;
        let demand = Demand {
            containers: row.get(containers, values::count)?.unwrap_or(1),
            max_run_seconds: run_limit(row.get(limit, values::duration)?),
            priority: row.get(priority, values::priority)?.unwrap_or(0),
            queue: reading.name(row, queue),
            user: reading.name(row, user),
            needs: of_model(row.get(model, values::text)?.as_deref()),
            ..Demand::new(asked.ceil() as usize)
        };
        reading.add(Job { submit, run, demand })
    })
}
