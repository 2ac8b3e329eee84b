//! The output of Slurm's `sacct`, parsable or in columns.

use std::time::Duration;

use super::fit::{Latitude, requiring_model};
use super::job_list::{JobList, Remark, max_run_seconds};
use super::table::{Column, Row, Table};
use super::tres::{Tres, mig_share, scaled_count};
use super::{Job, TraceError, values};
use crate::cluster::AllocationSpec;
use crate::resources::{Amounts, Slice};

/// The names of the columns by which such output is known.
pub(super) const TRES_COLUMNS: &[&str] = &["AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES"];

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
    allocated_gres: Column,
    requested_gres: Column,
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
        allocated_gres: table.column(&["AllocGRES"]),
        requested_gres: table.column(&["ReqGRES"]),
        user: table.column(&["User"]),
        queue: table.column(&["Account", "Partition"]),
    };
    if columns.submit.is_none() {
        return Err(table.header_error("`Submit` is missing; add it to sacct's --format"));
    }
    if columns.elapsed.is_none() && (columns.start.is_none() || columns.end.is_none()) {
        return Err(table.header_error("`Elapsed` is missing; add it to sacct's --format"));
    }
    if columns.submit == columns.start {
        list.notes.push("there is no column `Submit`, so each job comes when it started".into());
    }
    list.latitude = Latitude { may_spread: true, has_recorded_models: true };
    list.advice_if_empty = Some("Slurm records GPUs only if AccountingStorageTRES has gres/gpu");
    let comments = table.read_rows(|row| read_row(row, &columns, list))?;
    list.notes.extend(comments.note("jobs"));
    Ok(())
}

fn read_row(row: &Row, columns: &Columns, list: &mut JobList) -> Result<(), String> {
    // A step, such as `17.batch`, runs inside its job.
    if row.text(columns.id).is_some_and(|id| id.contains('.')) {
        return Ok(());
    }
    let run = run_time(row, columns)?;
    let Some(tres) = resources(row, columns)?.filter(|_| !run.is_zero()) else {
        list.remark(Remark::DidNotRun);
        return Ok(());
    };
    if tres.gpus == 0 && tres.has_shared_gpu {
        list.remark(Remark::SharedGpu);
        return Ok(());
    }

    let nodes = match tres.nodes {
        Some(nodes) => nodes,
        None => row.optional(columns.nodes, scaled_count)?.unwrap_or(1),
    };
    let total = if tres.is_per_node { tres.gpus.saturating_mul(nodes) } else { tres.gpus };
    let mut spec = AllocationSpec {
        // Slurm's jobs without a GPU mostly run on nodes without one, which a fleet leaves out.
        amounts: if total == 0 { Amounts::NONE } else { tres.amounts },
        max_run_seconds: max_run_seconds(time_limit(row, columns)?),
        user: list.read_name(row, columns.user),
        queue: list.read_name(row, columns.queue),
        ..AllocationSpec::new(total)
    };
    let mig_share = match &tres.types[..] {
        [gpu_type] => mig_share(gpu_type),
        _ => None,
    };
    if let Some(share) = mig_share {
        // A simulated GPU has no MIG instances, so each becomes a container with a fraction.
        list.spread_total(&mut spec, total);
        spec.slice = Slice::of_fraction(share);
        list.remark(Remark::MigInstances);
    } else {
        list.spread_total(&mut spec, nodes);
        match &tres.types[..] {
            [] => {}
            [model] => spec.needs = Some(requiring_model(model)),
            _ => list.remark(Remark::SeveralModels),
        }
    }
    let submit = row.required(columns.submit, values::time)?;
    list.add(Job { submit, run: Some(run), spec })
}

/// The job's resources; `None` if it has none. A site that does not track GPUs as TRES has them
/// only as GRES.
fn resources(row: &Row, columns: &Columns) -> Result<Option<Tres>, String> {
    let mut tres = read_known(row, columns.allocated_tres, Tres::parse)?;
    if tres.is_none() {
        tres = read_known(row, columns.requested_tres, Tres::parse)?;
    }
    if tres.as_ref().is_some_and(|tres| tres.gpus > 0) {
        return Ok(tres);
    }
    let mut gres = read_known(row, columns.allocated_gres, Tres::parse_allocated_gres)?;
    if gres.is_none() {
        gres = read_known(row, columns.requested_gres, Tres::parse_requested_gres)?;
    }
    let has_tres_column = columns.allocated_tres.or(columns.requested_tres).is_some();
    Ok(match (tres, gres) {
        (Some(mut tres), Some(gres)) => {
            tres.gpus = gres.gpus;
            tres.is_per_node = gres.is_per_node;
            tres.types = gres.types;
            Some(tres)
        }
        // Where GRES is the only column, an empty cell is a job without a GPU.
        (None, None) if !has_tres_column => Some(Tres::default()),
        (tres, gres) => tres.or(gres),
    })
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
