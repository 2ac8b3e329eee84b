//! Slurm's lists of resources: TRES, and the GRES of releases before 20.11.

use super::values;
use crate::resources::Amounts;

/// Old releases print the id of the GPU plugin in place of its name.
const GPU_NAMES: [&str; 2] = ["gpu", "7696487"];

/// What counts of a job's resources.
#[derive(Default)]
pub(super) struct Tres {
    /// On all nodes together, unless `is_per_node`.
    pub gpus: usize,
    pub is_per_node: bool,
    /// The types that the GPUs have, such as `a100` or `1g.10gb`.
    pub types: Vec<String>,
    /// On all nodes together.
    pub amounts: Amounts,
    pub nodes: Option<usize>,
    /// Whether the job has shards or MPS, whose size only the node's gres.conf gives.
    pub has_shared_gpu: bool,
}

impl Tres {
    /// Reads a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,node=1`.
    pub fn parse(list: &str) -> Result<Self, String> {
        check_is_whole(list)?;
        let mut tres = Self::default();
        let mut all_gpus = None;
        for item in list.split(',') {
            let (name, count) =
                item.split_once('=').ok_or("give a list such as `gres/gpu=2,node=1`")?;
            match name {
                "gres/gpu" => all_gpus = Some(scaled_count(count)?),
                "node" => tres.nodes = Some(scaled_count(count)?),
                "cpu" => tres.amounts.millicpus = 1000 * scaled_count(count)? as u64,
                "mem" => tres.amounts.host_memory_mib = mebibytes(count)?,
                "gres/shard" | "gres/mps" => tres.has_shared_gpu = true,
                _ => {
                    if let Some(gpu_type) = name.strip_prefix("gres/gpu:") {
                        tres.add_gpus(Some(gpu_type), scaled_count(count)?);
                    }
                }
            }
        }
        tres.gpus = all_gpus.unwrap_or(tres.gpus);
        Ok(tres)
    }

    /// Reads `AllocGRES`, such as `gpu:2` or `gpu:v100:4,mic:1`, which counts all nodes.
    pub fn parse_allocated_gres(list: &str) -> Result<Self, String> {
        check_is_whole(list)?;
        let mut tres = Self::default();
        for item in list.split(',') {
            let item = item.split('(').next().unwrap_or_default();
            let mut fields = item.split([':', '=']).skip_while(|field| field.starts_with("PER_"));
            if !fields.next().is_some_and(|name| GPU_NAMES.contains(&name)) {
                continue;
            }
            match (fields.next(), fields.next()) {
                (None, _) => tres.add_gpus(None, 1),
                (gpu_type, Some(count)) => tres.add_gpus(gpu_type, scaled_count(count)?),
                (Some(count_or_type), None) => match scaled_count(count_or_type) {
                    Ok(count) => tres.add_gpus(None, count),
                    Err(_) => tres.add_gpus(Some(count_or_type), 1),
                },
            }
        }
        Ok(tres)
    }

    /// Reads `ReqGRES`, which counts each node's GPUs as `--gres` does, unless it says `PER_JOB`.
    pub fn parse_requested_gres(list: &str) -> Result<Self, String> {
        let is_per_node = !list.contains("PER_JOB");
        Ok(Self { is_per_node, ..Self::parse_allocated_gres(list)? })
    }

    fn add_gpus(&mut self, gpu_type: Option<&str>, count: usize) {
        self.gpus = self.gpus.saturating_add(count);
        if count > 0 {
            self.types.extend(gpu_type.map(str::to_owned));
        }
    }
}

fn check_is_whole(list: &str) -> Result<(), String> {
    if list.ends_with('+') {
        return Err("sacct has cut it short, so run it with -P".into());
    }
    Ok(())
}

/// Reads a count. Slurm writes 2,048 as `2K`.
pub(super) fn scaled_count(text: &str) -> Result<usize, String> {
    match text.strip_suffix('K') {
        Some(units) => Ok((values::number(units)? * 1024.0) as usize),
        None => values::count(text),
    }
}

/// Reads an amount of memory such as `62.50G`. One without a unit is in MiB.
fn mebibytes(text: &str) -> Result<u64, String> {
    for (unit, power) in [('K', -1), ('M', 0), ('G', 1), ('T', 2), ('P', 3)] {
        if let Some(units) = text.strip_suffix(unit) {
            return Ok((values::number(units)? * 1024_f64.powi(power)) as u64);
        }
    }
    Ok(values::number(text)? as u64)
}

/// The share of a GPU that a type names, if it is a MIG profile such as `3g.40gb` or
/// `a100_3g.40gb`. Most GPUs have seven compute slices; an A30, with its 24 GB, has four.
pub(super) fn mig_share(gpu_type: &str) -> Option<f64> {
    let (before, after) = gpu_type.split_once("g.")?;
    let slices =
        before.chars().next_back()?.to_digit(10).filter(|slices| (1..=7).contains(slices))?;
    let gigabytes: u32 = after.split_once("gb")?.0.parse().ok()?;
    let is_a30 = gigabytes == 6 * slices && slices <= 4;
    Some(f64::from(slices) / if is_a30 { 4.0 } else { 7.0 })
}
