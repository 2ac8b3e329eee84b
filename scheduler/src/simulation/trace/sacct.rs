//! The output of Slurm's `sacct`, parsable or in columns.

use std::time::Duration;

use super::jobs::{Reading, run_limit};
use super::table::Table;
use super::{Job, TraceError, values};
use crate::cluster::Demand;

pub(super) const RESOURCES: &[&str] = &["AllocTRES", "ReqTRES"];

pub(super) fn read(table: &Table, reading: &mut Reading) -> Result<(), TraceError> {
    let column = |name| table.column(&[name]);
    let (id, submit) =
        (table.column(&["JobID", "JobIDRaw"]), table.column(&["Submit", "Eligible", "Start"]));
    let (elapsed, nodes) =
        (table.column(&["Elapsed", "ElapsedRaw"]), table.column(&["NNodes", "AllocNodes"]));
    let (start, end, limit, limit_minutes) =
        (column("Start"), column("End"), column("Timelimit"), column("TimelimitRaw"));
    let (allocated, requested, user, queue) = (
        column("AllocTRES"),
        column("ReqTRES"),
        column("User"),
        table.column(&["Account", "Partition"]),
    );
    if submit.is_none() || elapsed.or(start.and(end)).is_none() {
        return Err(
            table.refuse_header("the times are missing; add `Submit,Elapsed` to sacct's --format")
        );
    }
    table.each_row(|row| {
        // A step, such as `17.batch`, runs inside its job.
        if row.text(id).is_some_and(|id| id.contains('.')) {
            return Ok(());
        }
        let known = |column| {
            row.text(column).and(column).filter(|_| !row.text(column).is_some_and(is_unknown))
        };
        let run = match (
            row.get(known(elapsed), values::duration)?,
            row.get(known(start), values::time)?,
            row.get(known(end), values::time)?,
        ) {
            (Some(elapsed), ..) => Some(elapsed),
            (None, Some(start), Some(end)) => {
                Some(end.checked_sub(start).ok_or("the job ends before it starts")?)
            }
            _ => None,
        };
        let resources = row.get(known(allocated).or(known(requested)), resources)?;
        let (Some(run), Some((gpus, listed_nodes))) = (run.filter(|run| !run.is_zero()), resources)
        else {
            reading.remark("left out: {} that did not run");
            return Ok(());
        };
        let nodes = listed_nodes
            .map_or_else(|| row.get(nodes, scaled), |nodes| Ok(Some(nodes)))?
            .unwrap_or(1);
        let containers = nodes.clamp(1, gpus.max(1));
        if gpus % containers > 0 {
            reading.remark("GPUs that are uneven over the nodes are rounded up on each, for {}");
        }
        let minutes = row
            .get(known(limit_minutes), values::count)?
            .map(|minutes| Duration::from_secs(60 * minutes as u64));
        let demand = Demand {
            containers,
            max_run_seconds: run_limit(row.get(known(limit), values::duration)?.or(minutes)),
            user: reading.name(row, user),
            queue: reading.name(row, queue),
            ..Demand::new(gpus.div_ceil(containers))
        };
        reading.add(Job { submit: row.need(submit, values::time)?, run: Some(run), demand })
    })
}

/// Slurm's words for a value that there is not. In columns it may cut them short with a `+`.
fn is_unknown(text: &str) -> bool {
    ["unknown", "none", "unlimited", "partition", "invalid"]
        .iter()
        .any(|word| text.to_ascii_lowercase().starts_with(word))
}

/// The GPUs and nodes in a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,node=1`.
fn resources(list: &str) -> Result<(usize, Option<usize>), String> {
    if list.ends_with('+') {
        return Err("sacct has cut it short, so run it with -P".into());
    }
    let (mut all, mut typed, mut nodes) = (None, 0, None);
    for item in list.split(',') {
        match item.split_once('=').ok_or("give a list such as `gres/gpu=2,node=1`")? {
            ("gres/gpu", count) => all = Some(scaled(count)?),
            (name, count) if name.starts_with("gres/gpu:") => typed += scaled(count)?,
            ("node", count) => nodes = Some(scaled(count)?),
            _ => {}
        }
    }
    Ok((all.unwrap_or(typed), nodes))
}

/// Slurm writes 2,048 as `2K`.
fn scaled(count: &str) -> Result<usize, String> {
    count.strip_suffix('K').map_or_else(
        || values::count(count),
        |units| Ok((values::number(units)? * 1024.0) as usize),
    )
}
