//! The output of CUDA's p2pBandwidthLatencyTest.

use super::line::{self, Commas, Line, Word};
use crate::device::Gpu;
use crate::error::{Error, excerpt};
use crate::graph::MAX_GPUS;
use crate::observation::Observation;
use crate::pci::Address;
use crate::peers::{MAX_MEGABYTES_PER_SECOND, P2pTest};

const BANNER: &str = "gpu bandwidth latency test";
const ACCESS_TITLE: &str = "p2p connectivity matrix";
/// The title of the speeds that count. With P2P enabled, pairs that lack it are measured through
/// host memory, as a job would go.
const SPEED_TITLE: &str = "unidirectional p2p=enabled bandwidth";
/// With `--p2p_read`, a second matrix of speeds has this in its title.
const READS_MARK: &str = "p2p reads";
const NO_P2P_SPEED_TITLE: &str = "unidirectional p2p=disabled bandwidth";
const OTHER_GPUS: &str = "this matrix and the speeds cover different GPUs; paste one run unedited";
const SPEED: &str = "a speed above 0 in GB/s";

/// `None` if the text holds no such test.
pub(super) fn read(lines: &[Line]) -> Result<Option<P2pTest>, Error> {
    let titles = Titles::find(lines)?;
    let Some(speed_title) = titles.writes.or(titles.reads) else {
        let Some(start) = titles.banner.or(titles.access) else { return Ok(None) };
        let problem = "this P2P test is cut off before its `Unidirectional P2P=Enabled` matrix; \
                       paste all of it";
        return Err(lines[start].error(1, problem));
    };
    let speeds = read_matrix(&lines[speed_title..], SPEED, parse_speed)?;

    let mut access = Vec::new();
    if let Some(access_title) = titles.access {
        access = read_matrix(&lines[access_title..], "0 or 1", parse_access)?;
        if access.len() != speeds.len() {
            return Err(lines[access_title].error(1, OTHER_GPUS));
        }
    }

    let devices = devices_by_address(&lines[..speed_title], speeds.len());
    let access = reordered(&access, &devices);
    let megabytes_per_second = reordered(&speeds, &devices);
    let mut observations = Vec::new();
    if let Some(title) = titles.without_p2p {
        let without_p2p = read_matrix(&lines[title..], SPEED, parse_speed)?;
        if without_p2p.len() != speeds.len() {
            return Err(lines[title].error(1, OTHER_GPUS));
        }
        observations = slower_with_p2p(&megabytes_per_second, &reordered(&without_p2p, &devices));
    }
    let gpus = devices.into_iter().map(|device| Gpu { model: device.model, ..Gpu::default() });
    Ok(Some(P2pTest { gpus: gpus.collect(), access, megabytes_per_second, observations }))
}

/// The pairs that P2P slows to under half, each by its slower direction. Healthy pairs across
/// sockets lose up to a fifth.
fn slower_with_p2p(with: &[Vec<u32>], without: &[Vec<u32>]) -> Vec<Observation> {
    let mut slower = Vec::new();
    for a in 0..with.len() {
        for b in a + 1..with.len() {
            let with_p2p = with[a][b].min(with[b][a]);
            let without_p2p = without[a][b].min(without[b][a]);
            if with_p2p < without_p2p / 2 {
                slower.push(Observation::SlowerWithP2p { gpus: [a, b], with_p2p, without_p2p });
            }
        }
    }
    slower
}

/// The index of the first line with each title.
#[derive(Default)]
struct Titles {
    banner: Option<usize>,
    access: Option<usize>,
    without_p2p: Option<usize>,
    writes: Option<usize>,
    reads: Option<usize>,
}

impl Titles {
    fn find(lines: &[Line]) -> Result<Self, Error> {
        let mut titles = Self::default();
        for (index, line) in lines.iter().enumerate() {
            if !line.text.contains("P2P") && !line.text.contains("p2p") {
                continue;
            }
            let text = with_single_spaces(&line.text).to_ascii_lowercase();
            if titles.banner.is_none() && text.contains(BANNER) {
                titles.banner = Some(index);
            }
            if titles.access.is_none() && text.contains(ACCESS_TITLE) {
                titles.access = Some(index);
            }
            if titles.without_p2p.is_none() && text.contains(NO_P2P_SPEED_TITLE) {
                titles.without_p2p = Some(index);
            }
            if text.contains(SPEED_TITLE) {
                let is_reads = text.contains(READS_MARK);
                let title = if is_reads { &mut titles.reads } else { &mut titles.writes };
                if title.is_some() {
                    let problem = "this is a second run of the P2P test; pass only one";
                    return Err(line.error(1, problem));
                }
                *title = Some(index);
            }
        }
        Ok(titles)
    }
}

fn with_single_spaces(text: &str) -> String {
    let mut spaced = String::new();
    for word in text.split_whitespace() {
        if !spaced.is_empty() {
            spaced.push(' ');
        }
        spaced.push_str(word);
    }
    spaced
}

/// Reads GB/s, with a decimal point or comma, as MB/s.
fn parse_speed(cell: &str) -> Option<u32> {
    let gigabytes: f64 = cell.replace(',', ".").parse().ok()?;
    let megabytes = (1000.0 * gigabytes).round();
    let is_in_range = (1.0..=f64::from(MAX_MEGABYTES_PER_SECOND)).contains(&megabytes);
    is_in_range.then_some(megabytes as u32)
}

/// Reads a cell of [`P2pTest::access`], which this test never leaves unknown.
fn parse_access(cell: &str) -> Option<Option<bool>> {
    match cell {
        "0" => Some(Some(false)),
        "1" => Some(Some(true)),
        _ => None,
    }
}

/// A GPU as the test lists it.
struct Device {
    /// CUDA's number for the GPU, by which the test's matrices go.
    ordinal: usize,
    model: Option<String>,
    address: Option<Address>,
}

/// The test's GPUs in the order of `nvidia-smi`, by PCI address; CUDA puts the fastest first.
/// If the list of devices is incomplete, CUDA's order stands.
fn devices_by_address(lines: &[Line], count: usize) -> Vec<Device> {
    let mut devices: Vec<Device> = lines.iter().filter_map(parse_device).take(count + 1).collect();
    let is_complete = devices.iter().map(|device| device.ordinal).eq(0..count);
    if !is_complete {
        return (0..count).map(|ordinal| Device { ordinal, model: None, address: None }).collect();
    }
    devices.sort_by_key(|device| device.address);
    devices
}

/// Reads `Device: 0, Tesla M60, pciBusID: 6, pciDeviceID: 0, pciDomainID:0`.
fn parse_device(line: &Line) -> Option<Device> {
    let start = line.text.to_ascii_lowercase().find("device:")? + "device:".len();
    let mut fields = line.text[start..].split(',').map(str::trim);
    let ordinal = fields.next()?.parse().ok()?;
    let model = with_single_spaces(fields.next()?);
    let bus = parse_hex_field(fields.next()?)?;
    let device = parse_hex_field(fields.next()?)?;
    let domain = parse_hex_field(fields.next()?)?;
    Some(Device { ordinal, model: Some(model), address: Some(Address { domain, bus, device }) })
}

/// Reads the number of `pciBusID: 3b`.
fn parse_hex_field(field: &str) -> Option<u32> {
    let (_name, value) = field.split_once(':')?;
    u32::from_str_radix(value.trim(), 16).ok()
}

/// Puts a matrix that goes by ordinals into the order of `devices`. An empty one stays empty.
fn reordered<T: Copy>(matrix: &[Vec<T>], devices: &[Device]) -> Vec<Vec<T>> {
    if matrix.is_empty() {
        return Vec::new();
    }
    let row = |from: &Device| devices.iter().map(|to| matrix[from.ordinal][to.ordinal]).collect();
    devices.iter().map(row).collect()
}

/// Reads the matrix under the title in `lines[0]`. `expected` describes what `parse_cell` accepts.
fn read_matrix<T>(
    lines: &[Line],
    expected: &str,
    parse_cell: impl Fn(&str) -> Option<T>,
) -> Result<Vec<Vec<T>>, Error> {
    let line_at = |index: usize| lines.get(index).ok_or_else(|| cut_off(&lines[lines.len() - 1]));
    let gpu_count = read_header(line_at(1)?)?;
    let mut matrix = Vec::new();
    for gpu in 0..gpu_count {
        let line = line_at(2 + gpu)?;
        let mut row = Vec::new();
        for cell in row_cells(line, gpu, gpu_count)? {
            let Some(value) = parse_cell(cell.text) else {
                let problem = format!("`{}` is not {expected}", excerpt(cell.text));
                return Err(line.error(cell.column, problem));
            };
            row.push(value);
        }
        matrix.push(row);
    }
    Ok(matrix)
}

/// Checks a header such as `D\D 0 1 2`, and returns its number of GPUs.
fn read_header(line: &Line) -> Result<usize, Error> {
    let words = line::row_words(line, Commas::JoinDigits)?;
    let Some(corner) = words.iter().rposition(|word| word.text.eq_ignore_ascii_case("D")) else {
        return Err(cut_off(line));
    };
    let columns = &words[corner + 1..];
    if columns.len() > MAX_GPUS {
        return Err(line.error(1, format!("a node may have at most {MAX_GPUS} GPUs")));
    }
    let counts_up = columns.iter().enumerate().all(|(gpu, word)| word.text.parse() == Ok(gpu));
    if columns.is_empty() || !counts_up {
        return Err(cut_off(line));
    }
    Ok(columns.len())
}

/// The cells of a GPU's row. They are counted from the end of the line, so any prefix falls away.
fn row_cells<'a>(line: &'a Line, gpu: usize, gpu_count: usize) -> Result<Vec<Word<'a>>, Error> {
    let mut words = line::row_words(line, Commas::JoinDigits)?;
    match words.len().checked_sub(gpu_count + 1) {
        Some(label) if words[label].text.parse() == Ok(gpu) => Ok(words.split_off(label + 1)),
        _ => Err(cut_off(line)),
    }
}

fn cut_off(line: &Line) -> Error {
    let problem = "the matrix is cut off or damaged here; paste all of the test unedited";
    line.error(line.width(), problem)
}
