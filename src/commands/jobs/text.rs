//! Describes jobs in words: a row for each in a list, and the whole story of one.

use std::fmt::Write;

use tightknit_client::{Allocation, ArrayStatus, Attempt, Job, JobState, Overuse};
use tightknit_scheduler::shared::listed;

use crate::args::{format_span, format_time, now_ms};
use crate::commands::allocations::text::{
    container, expected_start, gpu_amount, idleness, location, queue_and_user, slice_size,
    utilization,
};
use crate::facts::Facts;
use crate::output::{self, counted, json_name, optional_cell};

const HEADINGS: [&str; 8] = ["ID", "NAME", "STATE", "USER", "QUEUE", "GPUS", "TIME", "DETAIL"];
/// A list cuts longer names short.
const MAX_NAME_CHARS: usize = 24;

pub(super) fn table(jobs: &[Job]) -> String {
    output::table(HEADINGS, jobs.iter().map(row))
}

fn row(job: &Job) -> [String; 8] {
    [
        job.id.clone(),
        console::truncate_str(&job.name, MAX_NAME_CHARS, "…").into(),
        json_name(job.state),
        optional_cell(job.user.as_ref()),
        job.queue.clone(),
        gpu_count(job),
        duration(job.started_ms.unwrap_or(job.submitted_ms), job.ended_ms),
        detail(job),
    ]
}

fn gpu_count(job: &Job) -> String {
    let is_simulated = job.attempts.last().is_some_and(|attempt| attempt.simulated);
    let slice = slice_size(job.gpu_fraction, job.gpu_memory_mib, job.mig.as_deref());
    gpu_amount(job.total_gpus, slice, is_simulated)
}

/// What matters most about a job in its state, in a few words. `jobs ID` has the rest.
fn detail(job: &Job) -> String {
    if let Some(array) = &job.array {
        return array_counts(array);
    }
    let last = job.attempts.last();
    match (job.state, &job.allocation) {
        (JobState::Running, _) if job.reason.is_some() => "stopping".into(),
        (JobState::Queued | JobState::Running, Some(allocation)) => whereabouts(allocation),
        (JobState::Failed, _) if last.is_some() => last.map(short_ending).unwrap_or_default(),
        (JobState::Succeeded, _) if job.attempts.len() > 1 => {
            counted(job.attempts.len(), "attempt")
        }
        (JobState::Cancelled, _) if job.after.is_empty() => String::new(),
        _ => job.reason.clone().unwrap_or_default(),
    }
}

fn whereabouts(allocation: &Allocation) -> String {
    let start_ms = allocation.expected_start_ms;
    let start =
        start_ms.map(|start_ms| format!("starts in {}", duration(now_ms(), Some(start_ms))));
    match start.or_else(|| idleness(allocation)) {
        Some(remark) => format!("{}, {remark}", location(allocation)),
        None => location(allocation),
    }
}

fn short_ending(attempt: &Attempt) -> String {
    let mut text = attempt.ended.map(json_name).unwrap_or_else(|| "running".into());
    if let Some(code) = attempt.exit_code {
        let _ = write!(text, ", code {code}");
    }
    text
}

fn array_counts(array: &ArrayStatus) -> String {
    let counts = [
        (array.queued, "queued"),
        (array.running, "running"),
        (array.succeeded, "succeeded"),
        (array.failed, "failed"),
        (array.cancelled, "cancelled"),
    ];
    let present = counts.into_iter().filter(|&(count, _)| count > 0);
    Vec::from_iter(present.map(|(count, state)| format!("{count} {state}"))).join(", ")
}

/// The facts of a job, and then each of its attempts.
pub(super) fn story(job: &Job) -> String {
    let mut facts = Facts::default();
    facts.add("Job", format!("{} ({})", job.id, job.name));
    facts.add("State", json_name(job.state));
    facts.add_if_known("Reason", job.reason.as_ref());
    facts.add_if_known("Exit code", job.exit_code.map(|code| code.to_string()));
    if let Some(array) = &job.array {
        facts.add("Array", format!("{}: {}", array.indices, array_counts(array)));
    }
    facts.add("Queue", queue_and_user(&job.queue, job.priority, job.user.as_deref()));
    facts.add("GPUs", gpu_count(job));
    if let Some(allocation) = &job.allocation {
        facts.add_list("Where", &allocation.containers, container);
        facts.add_if_known("In line", allocation.position.map(|place| format!("number {place}")));
        facts.add_if_known("Expected start", allocation.expected_start_ms.map(expected_start));
        facts.add_if_known("Utilization", utilization(allocation));
    }
    if !job.after.is_empty() {
        facts.add("After", listed(&job.after));
    }
    if !job.command.is_empty() {
        facts.add("Command", Vec::from_iter(job.command.iter().map(|word| quoted(word))).join(" "));
    }
    facts.add_if_known("Folder", job.directory.as_deref().map(quoted));
    facts.add("Submitted", format_time(job.submitted_ms));
    facts.add_if_known("Ended", job.ended_ms.map(format_time));
    for (number, attempt) in job.attempts.iter().enumerate() {
        let start = format_time(attempt.started_ms);
        let length = duration(attempt.started_ms, attempt.ended_ms);
        facts.add(
            &format!("Attempt {number}"),
            format!("{start} for {length} on {}", listed(&attempt.nodes)),
        );
        if let Some((ended, reason)) = attempt.ended.zip(attempt.reason.as_ref()) {
            facts.add("", format!("{}: {reason}", json_name(ended)));
        }
        if let Some(Overuse { node, gpu, used_mib, booked_mib, .. }) = &attempt.overuse {
            let share = format!("its share is {booked_mib} MiB");
            facts.add("", format!("overuse: {used_mib} MiB of GPU {gpu} on {node}; {share}"));
        }
    }
    facts.to_string()
}

/// A word of a command, in quotes unless it is plain. No control character reaches the terminal.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,+@%…".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) { word.into() } else { format!("{word:?}") }
}

/// The time from one moment to another, or to now.
fn duration(from_ms: u64, until_ms: Option<u64>) -> String {
    format_span(until_ms.unwrap_or_else(now_ms).saturating_sub(from_ms))
}
