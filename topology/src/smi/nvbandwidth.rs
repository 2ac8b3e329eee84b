//! The output of NVIDIA's nvbandwidth, as text or JSON. `tightknit measure` prints the same matrix.

use serde::Deserialize;

use super::line::{self, Commas, Line};
use crate::device::Gpu;
use crate::error::{Error, excerpt};
use crate::graph::MAX_GPUS;
use crate::pci::Address;
use crate::peers::{MAX_MEGABYTES_PER_SECOND, NOT_MEASURED, P2pTest};

/// The tests that copy in one direction between each pair of GPUs. The first that ran counts.
const TEST_PREFIX: &str = "device_to_device_memcpy_";
const TEST_TITLES: [&str; 2] =
    ["GPU(row) -> GPU(column) bandwidth (GB/s)", "GPU(row) <- GPU(column) bandwidth (GB/s)"];
const BANNER: &str = "nvbandwidth Version";
/// What stands above the matrix of `tightknit measure`.
pub const MEASURED_TITLE: &str = "Measured between GPUs, in GB/s";
const NO_TEST: &str = "it has no result of a test between GPUs; run `nvbandwidth -t \
                       device_to_device_memcpy_read_ce` on GPUs that have P2P";

type Matrix = Vec<Vec<u32>>;

/// `None` if the text holds no such test.
pub(super) fn read(lines: &[Line]) -> Result<Option<P2pTest>, Error> {
    let Some(header) = find_header(lines) else { return Ok(None) };
    let speeds = read_matrix(&lines[header - 1], &lines[header..])?;
    let devices = lines[..header].iter().filter_map(|line| {
        let (_, device) = line.text.split_once("Device ")?;
        Some(device)
    });
    Ok(Some(in_order_of_address(&speeds, devices)))
}

/// For a text in which nothing was found: names the test to run, if it is nvbandwidth's.
pub(super) fn refuse_other_tests(lines: &[Line]) -> Result<(), Error> {
    let banner = lines.iter().find(|line| line.text.contains(BANNER));
    banner.map_or(Ok(()), |line| Err(line.error(1, NO_TEST)))
}

/// The index of the line that numbers the matrix's columns.
fn find_header(lines: &[Line]) -> Option<usize> {
    let is_title = |index: usize| {
        let text = &lines[index].text;
        // The tests between nodes have the same titles. A paste may begin below the test's name.
        let above = lines[..index].last().and_then(|line| line.text.split_once("Running "));
        let is_within_node = above.is_none_or(|(_, test)| test.starts_with(TEST_PREFIX));
        text.contains(MEASURED_TITLE)
            || is_within_node && TEST_TITLES.iter().any(|title| text.contains(title))
    };
    (0..lines.len()).find(|&index| is_title(index)).map(|title| title + 1)
}

fn read_matrix(title: &Line, lines: &[Line]) -> Result<Matrix, Error> {
    let cut_off = |line: &Line| {
        let problem = "the matrix is cut off or damaged here; paste all of the test unedited";
        line.error(line.width(), problem)
    };
    let (header, rows) = lines.split_first().ok_or_else(|| cut_off(title))?;
    // Words are counted from the end of a line, so any prefix falls away.
    let columns = line::row_words(header, Commas::JoinDigits)?;
    let last: Option<usize> = columns.last().and_then(|word| word.text.parse().ok());
    let count = last.filter(|&last| last < MAX_GPUS).ok_or_else(|| cut_off(header))? + 1;

    let mut matrix = Matrix::new();
    for gpu in 0..count {
        let line = rows.get(gpu).ok_or_else(|| cut_off(rows.last().unwrap_or(header)))?;
        let words = line::row_words(line, Commas::JoinDigits)?;
        let label = words.len().checked_sub(count + 1).ok_or_else(|| cut_off(line))?;
        if words[label].text.parse() != Ok(gpu) {
            return Err(cut_off(line));
        }
        let cells = words[label + 1..].iter();
        let row =
            cells.map(|cell| parse_speed(cell.text).map_err(|it| line.error(cell.column, it)));
        matrix.push(row.collect::<Result<_, _>>()?);
    }
    Ok(matrix)
}

/// Reads GB/s as MB/s. Old versions write 0 where new ones write `N/A`.
fn parse_speed(cell: &str) -> Result<u32, String> {
    if cell == "N/A" {
        return Ok(NOT_MEASURED);
    }
    let megabytes =
        cell.replace(',', ".").parse().map(|gigabytes: f64| (1000.0 * gigabytes).round());
    match megabytes {
        Ok(speed) if (0.0..=f64::from(MAX_MEGABYTES_PER_SECOND)).contains(&speed) => {
            Ok(speed as u32)
        }
        _ => Err(format!("`{}` is not a speed in GB/s", excerpt(cell))),
    }
}

/// Puts the GPUs in `nvidia-smi`'s order. `devices` are as in `0: Tesla T4 (00000000:3b:00)`.
/// If they are incomplete, or have no addresses as in old versions, CUDA's order stands.
fn in_order_of_address<'a>(speeds: &Matrix, devices: impl Iterator<Item = &'a str>) -> P2pTest {
    let count = speeds.len();
    let addresses: Vec<Address> = devices.filter_map(address_of).take(count + 1).collect();
    let mut order: Vec<usize> = (0..count).collect();
    if addresses.len() == count {
        order.sort_by_key(|&ordinal| addresses[ordinal]);
    }
    let row = |&from: &usize| order.iter().map(|&to| speeds[from][to]).collect();
    P2pTest {
        gpus: vec![Gpu::default(); count],
        megabytes_per_second: order.iter().map(row).collect(),
        ..P2pTest::default()
    }
}

fn address_of(device: &str) -> Option<Address> {
    let mut in_brackets = device.split('(').skip(1).filter_map(|rest| rest.split_once(')'));
    in_brackets.find_map(|(slot, _)| Address::parse(&format!("{slot}.0")))
}

#[derive(Deserialize)]
struct Json {
    nvbandwidth: JsonRun,
}

#[derive(Deserialize)]
struct JsonRun {
    #[serde(default, rename = "GPU Device list")]
    devices: Vec<String>,
    #[serde(default)]
    testcases: Vec<JsonTest>,
}

#[derive(Deserialize)]
struct JsonTest {
    name: String,
    #[serde(default)]
    bandwidth_matrix: Vec<Vec<String>>,
}

/// Reads the output of `nvbandwidth --json`. `None` if the text is not that.
pub(super) fn read_json(text: &str) -> Result<Option<P2pTest>, Error> {
    /// Many times what all tests on the largest node take.
    const MAX_BYTES: usize = 1 << 20;
    let after_brace = text.trim_start().strip_prefix('{').unwrap_or_default();
    if !after_brace.trim_start().starts_with("\"nvbandwidth\"") {
        return Ok(None);
    }
    let invalid = |problem: String| Error::invalid("the output of nvbandwidth", problem);
    if text.len() > MAX_BYTES {
        return Err(invalid("it is over 1 MiB; run only one test".into()));
    }
    let Json { nvbandwidth: run } = serde_json::from_str(text)
        .map_err(|error| invalid(format!("{}; pass it unedited", excerpt(&error.to_string()))))?;
    let has_run = |test: &&JsonTest| !test.bandwidth_matrix.is_empty();
    let test = run.testcases.iter().filter(has_run).find(|test| test.name.starts_with(TEST_PREFIX));
    let cells = &test.ok_or_else(|| invalid(NO_TEST.into()))?.bandwidth_matrix;
    if cells.len() > MAX_GPUS || cells.iter().any(|row| row.len() != cells.len()) {
        return Err(invalid(format!("its matrix must be square, of at most {MAX_GPUS} GPUs")));
    }
    let parse_row = |row: &Vec<String>| row.iter().map(|cell| parse_speed(cell)).collect();
    let speeds: Matrix =
        cells.iter().map(parse_row).collect::<Result<_, String>>().map_err(invalid)?;
    Ok(Some(in_order_of_address(&speeds, run.devices.iter().map(String::as_str))))
}
