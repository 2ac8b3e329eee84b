//! A list of jobs with a column of GPUs: a plain CSV, or a trace of Philly, Helios, Acme or Alibaba.

use super::amounts::AmountColumns;
use super::fit::{Latitude, requiring_model};
use super::gpu_column::GpuColumn;
use super::job_list::{JobList, Remark, max_run_seconds};
use super::job_times::{Run, TimeColumns};
use super::table::{Column, ColumnFinder, Row, Table};
use super::{Job, TraceError, values};
use crate::cluster::AllocationSpec;
use crate::resources::Slice;

struct Columns {
    gpus: GpuColumn,
    /// Alibaba's thousandths of a single GPU.
    gpu_milli: Column,
    gpu_fraction: Column,
    gpu_memory_mib: Column,
    mig: Column,
    amounts: AmountColumns,
    times: TimeColumns,
    time_limit: Column,
    priority: Column,
    queue: Column,
    user: Column,
    model: Column,
    /// The model that the job ran on, if no `model` says which it needs.
    recorded_model: Column,
}

impl Columns {
    fn find(finder: &mut ColumnFinder) -> Self {
        // A job's name is expected though not used, so it gets no note.
        finder.find(&["name", "id", "job", "job_id", "job_name", "instance_sn"]);
        // In the traces of Helios and Acme, `queue` is how long the job waited.
        let has_column = |name| finder.table().column(&[name]).is_some();
        let is_queue_a_wait = has_column("gpu_num") && has_column("state");
        let queue_names = ["queue", "vc", "account", "partition"];
        let model = finder.find(&["model", "gpu_spec"]);
        Self {
            gpus: GpuColumn::find(finder),
            gpu_milli: finder.find(&["gpu_milli"]),
            gpu_fraction: finder.find(&["gpu_fraction"]),
            gpu_memory_mib: finder.find(&["gpu_memory_mib"]),
            mig: finder.find(&["mig"]),
            amounts: AmountColumns::find(finder),
            times: TimeColumns::find(finder),
            time_limit: finder.find(&["max_run_seconds", "time_limit"]),
            priority: finder.find(&["priority"]),
            queue: finder.find(if is_queue_a_wait { &queue_names[1..] } else { &queue_names }),
            user: finder.find(&["user"]),
            model,
            recorded_model: if model.is_none() {
                finder.find(&["gpu_type", "gpu_model"])
            } else {
                None
            },
        }
    }
}

pub(super) fn read(table: &Table, list: &mut JobList) -> Result<(), TraceError> {
    let mut finder = ColumnFinder::new(table);
    let columns = Columns::find(&mut finder);
    let note_on_times = columns.times.check().map_err(|problem| table.header_error(problem))?;
    list.notes.extend(note_on_times.map(String::from));
    list.notes.extend(columns.gpus.note.clone());
    list.latitude = Latitude {
        may_spread: columns.gpus.is_total,
        has_recorded_models: columns.recorded_model.is_some(),
    };
    if let Some(note) = finder.note_on_unused() {
        list.notes.push(format!("of the jobs, {note}"));
    }
    let comments = table.read_rows(|row| read_row(row, &columns, list))?;
    list.notes.extend(comments.note("jobs"));
    Ok(())
}

fn read_row(row: &Row, columns: &Columns, list: &mut JobList) -> Result<(), String> {
    let gpus = columns.gpus.gpus(row)?;
    let Some((submit, run)) = columns.times.read(row)? else {
        list.remark(Remark::MissingTime);
        return Ok(());
    };
    if gpus > 1.0 && gpus.fract() > 0.0 {
        list.remark(Remark::FractionalGpus);
    }
    let containers = columns.gpus.containers(row)?;
    let mut spec = AllocationSpec {
        containers,
        max_run_seconds: max_run_seconds(row.optional(columns.time_limit, values::duration)?),
        priority: row.optional(columns.priority, values::priority)?.unwrap_or(0),
        queue: list.read_name(row, columns.queue),
        user: list.read_name(row, columns.user),
        needs: row.checked_text(columns.model.or(columns.recorded_model))?.map(requiring_model),
        slice: slice(gpus, row, columns)?,
        amounts: columns.amounts.read(row)?,
        ..AllocationSpec::new(gpus.ceil() as usize)
    };
    if columns.gpus.is_total {
        list.spread_total(&mut spec, containers);
    }
    match run {
        Run::Forever => list.add(Job { submit, run: None, spec }),
        Run::For(run) => list.add(Job { submit, run: Some(run), spec }),
        Run::From(start) => list.add_open_ended(submit, start, spec),
    }
}

/// The part of one GPU that the job asks for, if it does.
fn slice(gpus: f64, row: &Row, columns: &Columns) -> Result<Option<Slice>, String> {
    let memory = |text: &str| {
        u32::try_from(values::count(text)?).map_err(|_| "give a whole number of 32 bits".to_owned())
    };
    let fraction = |text: &str| {
        let fix = || "give a number over 0 and under 1".to_owned();
        Slice::of_fraction(values::number(text)?).ok_or_else(fix)
    };
    let gpu_milli = row.optional(columns.gpu_milli, values::number)?.filter(|_| gpus == 1.0);
    let slices = [
        Slice::of_fraction(gpus),
        gpu_milli.and_then(|milli| Slice::of_fraction(milli / 1000.0)),
        row.optional(columns.gpu_fraction, fraction)?,
        row.optional(columns.gpu_memory_mib, memory)?.map(Slice::MemoryMib),
        row.checked_text(columns.mig)?.map(|profile| Slice::Mig(profile.into())),
    ];
    let mut given = slices.into_iter().flatten();
    match (given.next(), given.next()) {
        (slice, None) => Ok(slice),
        _ => Err("give only one of a fraction, `gpu_memory_mib` and `mig`".into()),
    }
}
