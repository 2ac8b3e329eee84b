//! The output of Slurm's `sacct`, parsable or in columns.

use std::time::Duration;

use super::job_list::{JobList, Remark, max_run_seconds};
use super::table::{Column, Row, Table};
use super::{Job, TraceError, values};
use crate::cluster::AllocationSpec;

/// The names of the columns by which such output is known.
pub(super) const TRES_COLUMNS: &[&str] = &["AllocTRES", "ReqTRES"];

/// How Slurm's words for a missing value start. In columns it may cut them short with a `+`.
const NO_VALUE: [&str; 5] = ["unknown", "none", "unlimited", "partition", "invalid"];

struct Columns {
    id: Column,
    submit: Column,
    elapsed: Column,
    start: Column,
    end: Column,
    time_limit: Column,
    time_limit_minutes: Column,
    nodes: Column,
    allocated_tres: Column,
    requested_tres: Column,
    user: Column,
    queue: Column,
}

pub(super) fn read(table: &Table, list: &mut JobList) -> Result<(), TraceError> {
    let columns = Columns {
        id: table.column(&["JobID", "JobIDRaw"]),
        submit: table.column(&["Submit", "Eligible", "Start"]),
        elapsed: table.column(&["Elapsed", "ElapsedRaw"]),
        start: table.column(&["Start"]),
        end: table.column(&["End"]),
        time_limit: table.column(&["Timelimit"]),
        time_limit_minutes: table.column(&["TimelimitRaw"]),
        nodes: table.column(&["NNodes", "AllocNodes"]),
        allocated_tres: table.column(&["AllocTRES"]),
        requested_tres: table.column(&["ReqTRES"]),
        user: table.column(&["User"]),
        queue: table.column(&["Account", "Partition"]),
    };
    let has_run_time =
        columns.elapsed.is_some() || (columns.start.is_some() && columns.end.is_some());
    if columns.submit.is_none() || !has_run_time {
        let problem = "the times are missing; add `Submit,Elapsed` to sacct's --format";
        return Err(table.header_error(problem));
    }
    table.read_rows(|row| read_row(row, &columns, list))
}

fn read_row(row: &Row, columns: &Columns, list: &mut JobList) -> Result<(), String> {
    // A step, such as `17.batch`, runs inside its job.
    if row.text(columns.id).is_some_and(|id| id.contains('.')) {
        return Ok(());
    }
    let run = run_time(row, columns)?;
    let mut tres = read_known(row, columns.allocated_tres, Tres::parse)?;
    if tres.is_none() {
        tres = read_known(row, columns.requested_tres, Tres::parse)?;
    }
    let Some(tres) = tres.filter(|_| !run.is_zero()) else {
        list.remark(Remark::DidNotRun);
        return Ok(());
    };

    let nodes = match tres.nodes {
        Some(nodes) => nodes,
        None => row.optional(columns.nodes, scaled_count)?.unwrap_or(1),
    };
    let containers = nodes.clamp(1, tres.gpus.max(1));
    if !tres.gpus.is_multiple_of(containers) {
        list.remark(Remark::UnevenGpus);
    }
    let spec = AllocationSpec {
        containers,
        max_run_seconds: max_run_seconds(time_limit(row, columns)?),
        user: list.read_name(row, columns.user),
        queue: list.read_name(row, columns.queue),
        ..AllocationSpec::new(tres.gpus.div_ceil(containers))
    };
    let submit = row.required(columns.submit, values::time)?;
    list.add(Job { submit, run: Some(run), spec })
}

/// How long the job ran; zero if the row does not say.
fn run_time(row: &Row, columns: &Columns) -> Result<Duration, String> {
    let elapsed = read_known(row, columns.elapsed, values::duration)?;
    let start = read_known(row, columns.start, values::time)?;
    let end = read_known(row, columns.end, values::time)?;
    if let Some(elapsed) = elapsed {
        return Ok(elapsed);
    }
    let (Some(start), Some(end)) = (start, end) else { return Ok(Duration::ZERO) };
    end.checked_sub(start).ok_or_else(|| "the job ends before it starts".into())
}

fn time_limit(row: &Row, columns: &Columns) -> Result<Option<Duration>, String> {
    let minutes = read_known(row, columns.time_limit_minutes, values::count)?;
    let from_minutes = minutes.map(|minutes| Duration::from_secs(60 * minutes as u64));
    Ok(read_known(row, columns.time_limit, values::duration)?.or(from_minutes))
}

/// Like [`Row::optional`], but Slurm's words for a missing value count as an empty cell.
fn read_known<T>(
    row: &Row,
    column: Column,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let text = row.text(column).unwrap_or_default().to_ascii_lowercase();
    if NO_VALUE.iter().any(|word| text.starts_with(word)) {
        return Ok(None);
    }
    row.optional(column, parse)
}

/// What counts of Slurm's trackable resources.
struct Tres {
    /// On all nodes together.
    gpus: usize,
    nodes: Option<usize>,
}

impl Tres {
    /// Reads a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,node=1`.
    fn parse(list: &str) -> Result<Self, String> {
        if list.ends_with('+') {
            return Err("sacct has cut it short, so run it with -P".into());
        }
        let mut all_gpus = None;
        let mut gpus_by_type = 0;
        let mut nodes = None;
        for item in list.split(',') {
            let (name, count) =
                item.split_once('=').ok_or("give a list such as `gres/gpu=2,node=1`")?;
            match name {
                "gres/gpu" => all_gpus = Some(scaled_count(count)?),
                "node" => nodes = Some(scaled_count(count)?),
                _ if name.starts_with("gres/gpu:") => gpus_by_type += scaled_count(count)?,
                _ => {}
            }
        }
        Ok(Self { gpus: all_gpus.unwrap_or(gpus_by_type), nodes })
    }
}

/// Reads a count. Slurm writes 2,048 as `2K`.
fn scaled_count(text: &str) -> Result<usize, String> {
    match text.strip_suffix('K') {
        Some(units) => Ok((values::number(units)? * 1024.0) as usize),
        None => values::count(text),
    }
}
