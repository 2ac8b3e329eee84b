//! A list of jobs with a column of GPUs: Alibaba's pods, or a plain CSV.

use std::sync::Arc;
use std::time::Duration;

use super::job_list::{JobList, Remark, max_run_seconds};
use super::table::{Column, ColumnFinder, Row, Table};
use super::{Job, TraceError, values};
use crate::cluster::{AllocationSpec, Conditions};

/// The names of the column by which such a list is known.
pub(super) const GPU_COLUMNS: &[&str] = &["gpus", "num_gpu", "gpu", "num_gpus", "gpu_count"];

struct Columns {
    gpus: Column,
    /// Alibaba's thousandths of a single GPU.
    gpu_milli: Column,
    containers: Column,
    submit: Column,
    duration: Column,
    start: Column,
    end: Column,
    time_limit: Column,
    priority: Column,
    queue: Column,
    user: Column,
    model: Column,
}

impl Columns {
    fn find(finder: &mut ColumnFinder) -> Self {
        // A job's name is expected though not used, so it gets no note.
        finder.find(&["name", "id", "job", "job_id"]);
        Self {
            gpus: finder.find(GPU_COLUMNS),
            gpu_milli: finder.find(&["gpu_milli"]),
            containers: finder.find(&["containers", "nodes"]),
            submit: finder.find(&[
                "submit",
                "submit_time",
                "submit_seconds",
                "arrival",
                "arrival_time",
                "creation_time",
            ]),
            duration: finder.find(&[
                "duration",
                "duration_seconds",
                "run_seconds",
                "runtime",
                "run_time",
                "elapsed",
            ]),
            start: finder.find(&["start", "start_time", "scheduled_time"]),
            end: finder.find(&["end", "end_time", "deletion_time"]),
            time_limit: finder.find(&["max_run_seconds", "time_limit"]),
            priority: finder.find(&["priority"]),
            queue: finder.find(&["queue"]),
            user: finder.find(&["user"]),
            model: finder.find(&["model"]),
        }
    }
}

pub(super) fn read(table: &Table, list: &mut JobList) -> Result<(), TraceError> {
    let mut finder = ColumnFinder::new(table);
    let columns = Columns::find(&mut finder);
    let has_beginning = columns.submit.is_some() || columns.start.is_some();
    let has_end = columns.duration.is_some() || columns.end.is_some();
    if has_beginning && !has_end {
        let problem = "jobs have a time of submission but no end; add a column `duration`";
        return Err(table.header_error(problem));
    }
    if let Some(note) = finder.note_on_unused() {
        list.notes.push(format!("of the jobs, {note}"));
    }
    table.read_rows(|row| read_row(row, &columns, list))
}

fn read_row(row: &Row, columns: &Columns, list: &mut JobList) -> Result<(), String> {
    let gpus = row.required(columns.gpus, values::number)?;
    if is_fractional(gpus, row, columns)? {
        list.remark(Remark::FractionalGpus);
    }
    let submit = match columns.submit.or(columns.start) {
        None => Duration::ZERO,
        column => row.required(column, values::time)?,
    };
    let run = run_time(row, columns, submit)?;
    let spec = AllocationSpec {
        containers: row.optional(columns.containers, values::count)?.unwrap_or(1),
        max_run_seconds: max_run_seconds(row.optional(columns.time_limit, values::duration)?),
        priority: row.optional(columns.priority, values::priority)?.unwrap_or(0),
        queue: list.read_name(row, columns.queue),
        user: list.read_name(row, columns.user),
        needs: row.checked_text(columns.model)?.map(requiring_model),
        ..AllocationSpec::new(gpus.ceil() as usize)
    };
    list.add(Job { submit, run, spec })
}

fn is_fractional(gpus: f64, row: &Row, columns: &Columns) -> Result<bool, String> {
    if gpus != 1.0 {
        return Ok(gpus.fract() > 0.0);
    }
    let milli = row.optional(columns.gpu_milli, values::number)?;
    Ok(milli.is_some_and(|milli| milli < 1000.0))
}

/// How long the job runs; `None` if the list has no times.
fn run_time(row: &Row, columns: &Columns, submit: Duration) -> Result<Option<Duration>, String> {
    if columns.duration.is_some() {
        return Ok(Some(row.required(columns.duration, values::duration)?));
    }
    if columns.end.is_none() {
        return Ok(None);
    }
    let end = row.required(columns.end, values::time)?;
    let start = row.optional(columns.start, values::time)?.unwrap_or(submit);
    let run = end.checked_sub(start).ok_or("the job ends before it starts")?;
    Ok(Some(run))
}

fn requiring_model(model: &str) -> Arc<Conditions> {
    Arc::new(Conditions { model: Some(model.into()), ..Conditions::default() })
}
