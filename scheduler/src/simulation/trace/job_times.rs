//! The columns of times in a list of jobs, and what an empty cell in them means.

use std::time::Duration;

use super::table::{Column, ColumnFinder, Row};
use super::values;

pub(super) const SUBMIT_NAMES: &[&str] = &[
    "submit",
    "submit_time",
    "submit_seconds",
    "submitted_time",
    "submission_time",
    "arrival",
    "arrival_time",
    "creation_time",
    "timestamp",
];
pub(super) const DURATION_NAMES: &[&str] =
    &["duration", "duration_seconds", "run_seconds", "runtime", "run_time", "elapsed"];
pub(super) const START_NAMES: &[&str] = &["start", "start_time", "scheduled_time"];
pub(super) const END_NAMES: &[&str] = &["end", "end_time", "deletion_time"];

/// What a missing time means.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gaps {
    /// It is a slip, as in a list that somebody wrote.
    Refused,
    /// The job never started or has no recorded end, as in the logs of Helios, Acme and Alibaba's
    /// trace of 2020.
    LeftOut,
    /// The job began before the trace or outlasts it, as in Alibaba's trace of 2025.
    OutsideTrace,
}

/// How long a job runs.
pub(super) enum Run {
    /// The list has no times.
    Forever,
    For(Duration),
    /// From this time to the end of the trace.
    From(Duration),
}

pub(super) struct TimeColumns {
    submit: Column,
    duration: Column,
    start: Column,
    end: Column,
    gaps: Gaps,
}

impl TimeColumns {
    pub fn find(finder: &mut ColumnFinder) -> Self {
        let table = finder.table();
        let gaps = if table.column(&["instance_sn"]).is_some() {
            Gaps::OutsideTrace
        } else if table.column(&["state", "status"]).is_some() {
            Gaps::LeftOut
        } else {
            Gaps::Refused
        };
        Self {
            submit: finder.find(SUBMIT_NAMES),
            duration: finder.find(DURATION_NAMES),
            start: finder.find(START_NAMES),
            end: finder.find(END_NAMES),
            gaps,
        }
    }

    /// Refuses jobs that begin and do not end. Gives a note if they end and do not begin.
    pub fn check(&self) -> Result<Option<&'static str>, &'static str> {
        let has_beginning = self.submit.or(self.start).is_some();
        let has_end = self.duration.or(self.end).is_some();
        match (has_beginning, has_end) {
            (true, false) => {
                Err("jobs have a time of submission but no end; add a column `duration`")
            }
            (false, true) => Ok(Some("there is no column `submit`, so all jobs come at once")),
            _ => Ok(None),
        }
    }

    /// When the job is submitted and how long it runs; `None` if it is left out for lack of a time.
    pub fn read(&self, row: &Row) -> Result<Option<(Duration, Run)>, String> {
        let submit = match self.submit.or(self.start) {
            None => Some(Duration::ZERO),
            column => self.cell(row, column, values::time)?,
        };
        let submit = match submit {
            Some(submit) => submit,
            None if self.gaps == Gaps::OutsideTrace => Duration::ZERO,
            None => return Ok(None),
        };
        Ok(self.run(row, submit)?.map(|run| (submit, run)))
    }

    fn run(&self, row: &Row, submit: Duration) -> Result<Option<Run>, String> {
        if self.duration.is_some() {
            return Ok(self.cell(row, self.duration, values::duration)?.map(Run::For));
        }
        if self.end.is_none() {
            return Ok(Some(Run::Forever));
        }
        let start = if is_missing(row, self.start) {
            submit
        } else {
            row.required(self.start, values::time)?
        };
        let Some(end) = self.cell(row, self.end, values::time)? else {
            return Ok((self.gaps == Gaps::OutsideTrace).then_some(Run::From(start)));
        };
        let run = end.checked_sub(start).ok_or("the job ends before it starts")?;
        Ok(Some(Run::For(run)))
    }

    /// Reads a time; `None` if it is missing from a list that may have gaps.
    fn cell(
        &self,
        row: &Row,
        column: Column,
        parse: fn(&str) -> Result<Duration, String>,
    ) -> Result<Option<Duration>, String> {
        if self.gaps != Gaps::Refused && is_missing(row, column) {
            return Ok(None);
        }
        row.required(column, parse).map(Some)
    }
}

/// Whether a cell is empty, or has what pandas, Python or Slurm write for a missing time.
fn is_missing(row: &Row, column: Column) -> bool {
    const WORDS: [&str; 5] = ["nan", "nat", "none", "null", "unknown"];
    row.text(column).is_none_or(|text| WORDS.iter().any(|word| text.eq_ignore_ascii_case(word)))
}
