//! The CPU and NUMA affinities that follow a row's links.
//!
//! These cells are all digits, so when one is empty or glued to the next, spelling cannot say
//! which is which. A doubtful value becomes unknown, with a warning.

use super::cell::UNKNOWN;
use super::header::{Header, Title};
use super::line::starts_with_digit;
use super::row::Row;
use crate::device::Gpu;
use crate::error::excerpt;
use crate::id_list;
use crate::warning::Warning;

/// A GPU for each row, with the affinities that can be read.
pub(super) fn read(header: &Header, rows: &[Row], warnings: &mut Vec<Warning>) -> Vec<Gpu> {
    let cells_by_row: Vec<Cells> = rows.iter().map(Cells::new).collect();
    let columns = Columns::new(header, &cells_by_row);
    let mut gpus = Vec::new();
    for (index, cells) in cells_by_row.iter().enumerate() {
        if let Some(gpu) = columns.read_plain(cells) {
            gpus.push(gpu);
            continue;
        }
        let gpu = columns.read_glued(cells).unwrap_or_default();
        warnings.push(warn_of_doubt(index, &rows[index], &gpu));
        gpus.push(gpu);
    }
    gpus
}

fn warn_of_doubt(index: usize, row: &Row, gpu: &Gpu) -> Warning {
    let outcome = match (&gpu.cpu_affinity, &gpu.numa) {
        (Some(cpus), Some(numa)) => {
            format!("read as CPUs {cpus} and NUMA node {numa}, since other GPUs have as many CPUs")
        }
        _ => "left unknown; paste the output unedited to keep them".into(),
    };
    Warning::new(format!(
        "line {}, column {}: the affinities of GPU{index}, `{}`, are cut off or ambiguous: \
         {outcome}",
        row.line_number,
        row.other_words_column,
        excerpt(&row.other_words.join(" "))
    ))
}

/// The affinity cells of one row.
struct Cells {
    values: Vec<String>,
    /// Whether `N/A` was stuck to a number, a sign that other separators were lost too.
    has_glued_unknown: bool,
}

impl Cells {
    fn new(row: &Row) -> Self {
        let mut values = Vec::new();
        let mut has_glued_unknown = false;
        for word in &row.other_words {
            let spaced = word.to_ascii_uppercase().replace(UNKNOWN, " N/A ");
            if spaced.split_whitespace().count() > 1 {
                has_glued_unknown = true;
            }
            values.extend(spaced.split_whitespace().map(str::to_owned));
        }
        // Drop the words after the cells, such as a log's own fields.
        let is_cell = |value: &String| value == UNKNOWN || starts_with_digit(value);
        if let Some(end) = values.iter().position(|value| !is_cell(value)) {
            values.truncate(end);
        }
        Self { values, has_glued_unknown }
    }
}

/// What the header and all the rows together say about the affinity columns.
struct Columns {
    titles: Vec<Title>,
    /// How many of the titles the longest row has a value for.
    filled: usize,
    /// The number of CPUs in the first complete row.
    cpus_per_gpu: Option<u32>,
}

impl Columns {
    fn new(header: &Header, rows: &[Cells]) -> Self {
        let titles = [header.leading_titles.as_slice(), &header.trailing_titles].concat();
        let longest_row = rows.iter().map(|row| row.values.len()).max().unwrap_or(0);
        let mut cpus_per_gpu = None;
        if titles.first() == Some(&Title::CpuAffinity) {
            let mut complete_rows = rows.iter().filter(|row| row.values.len() == titles.len());
            cpus_per_gpu = complete_rows.find_map(|row| id_list::count(&row.values[0]));
        }
        Self { filled: longest_row.min(titles.len()), titles, cpus_per_gpu }
    }

    /// Reads a row whose values leave no doubt.
    fn read_plain(&self, cells: &Cells) -> Option<Gpu> {
        let values = &cells.values;
        let all_unknown = !values.is_empty() && values.iter().all(|value| value == UNKNOWN);
        if self.filled == 0 || all_unknown {
            return Some(Gpu::default());
        }
        let is_complete = values.len() == self.titles.len();
        // Every row may lack the same last values, if this one starts with what can only be CPUs.
        let lacks_only_last_values = values.len() == self.filled
            && !cells.has_glued_unknown
            && values[0].contains(['-', ',']);
        if is_complete || lacks_only_last_values { self.assign(values) } else { None }
    }

    /// Splits `168-2231` into CPUs `168-223` and NUMA node `1`, if that gives the usual CPU count.
    fn read_glued(&self, cells: &Cells) -> Option<Gpu> {
        let usual_count = self.cpus_per_gpu?;
        let (glued, later_values) = cells.values.split_first()?;
        let lacks_one_value = cells.values.len() + 1 == self.titles.len();
        if !lacks_one_value || id_list::count(glued) == Some(usual_count) {
            return None;
        }
        for numa_digits in 1..=2 {
            if let Some(split) = glued.len().checked_sub(numa_digits)
                && let Some((cpus, numa)) = glued.split_at_checked(split)
                && id_list::count(cpus) == Some(usual_count)
            {
                let mut values = vec![cpus.to_owned(), numa.to_owned()];
                values.extend_from_slice(later_values);
                return self.assign(&values);
            }
        }
        None
    }

    /// Gives each title its value; `None` if a value is not a list of numbers.
    fn assign(&self, values: &[String]) -> Option<Gpu> {
        let mut gpu = Gpu::default();
        for (title, value) in self.titles.iter().zip(values) {
            if value == UNKNOWN {
                continue;
            }
            let field = match title {
                Title::CpuAffinity => &mut gpu.cpu_affinity,
                Title::NumaAffinity => &mut gpu.numa,
                Title::GpuNumaId => continue,
            };
            id_list::count(value)?;
            *field = Some(value.clone());
        }
        Some(gpu)
    }
}
