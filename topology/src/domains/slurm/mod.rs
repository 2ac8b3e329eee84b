//! Slurm's trees and blocks, from `topology.conf`, `scontrol show topology` or `topology.yaml`.

pub(super) mod conf;
pub(super) mod yaml;

use super::{DOMAIN_LIMIT, Definition, Level, hostlist};
use crate::error::excerpt;
use crate::warning::Warning;

/// One topology of Slurm, in whatever form it was written.
#[derive(Default)]
struct SlurmTopology {
    definitions: Vec<Definition>,
    /// How many of the definitions are blocks, not switches.
    block_count: usize,
    /// The block sizes, smallest first, and where they stand in the file.
    block_sizes: Vec<u32>,
    block_sizes_location: String,
}

/// A switch or a block, with its host lists.
struct Unit<'a> {
    name: &'a str,
    is_block: bool,
    nodes: Option<&'a str>,
    switches: Option<&'a str>,
}

impl SlurmTopology {
    fn add(&mut self, unit: &Unit, location: String) -> Result<(), String> {
        hostlist::check_name(unit.name)?;
        if unit.is_block {
            self.block_count += 1;
        } else if unit.nodes.is_none() && unit.switches.is_none() {
            let name = excerpt(unit.name);
            return Err(format!(
                "the switch `{name}` needs Nodes or Switches; is the file cut off?"
            ));
        }

        if self.definitions.len() == DOMAIN_LIMIT.max {
            return Err(DOMAIN_LIMIT.problem());
        }
        self.definitions.push(Definition {
            location,
            name: unit.name.to_owned(),
            level: if unit.switches.is_some() { Level::Spine } else { Level::Rack },
            nodes: unit.nodes.into_iter().map(str::to_owned).collect(),
            domains: unit.switches.into_iter().map(str::to_owned).collect(),
        });
        if self.block_count > 0 && self.block_count < self.definitions.len() {
            return Err("the file has both switches and blocks; Slurm takes one kind".into());
        }
        Ok(())
    }

    fn set_block_sizes(&mut self, sizes: Vec<u32>, location: String) -> Result<(), String> {
        let is_valid_step = |&[smaller, larger]: &[u32; 2]| {
            larger > smaller
                && larger.is_multiple_of(smaller)
                && (larger / smaller).is_power_of_two()
        };
        if sizes.contains(&0) || !sizes.array_windows().all(is_valid_step) {
            return Err(BAD_BLOCK_SIZES.into());
        }
        self.block_sizes = sizes;
        self.block_sizes_location = location;
        Ok(())
    }

    fn finish(mut self, warnings: &mut Vec<Warning>) -> Vec<Definition> {
        if self.block_count > 0 {
            warnings.push(Warning::new(
                "Slurm does not say what joins a block, so blocks are taken as racks; \
                 if they are NVLink domains, dump them as YAML and set `level: nvlink`",
            ));
            self.group_blocks();
        }
        self.definitions
    }

    /// Adds domains for each further block size, which joins neighbours of the size before it.
    fn group_blocks(&mut self) {
        let mut names: Vec<String> =
            self.definitions.iter().map(|block| block.name.clone()).collect();
        for &[smaller, larger] in self.block_sizes.array_windows() {
            let mut group_names = Vec::new();
            for (index, members) in names.chunks((larger / smaller) as usize).enumerate() {
                let name = format!("blocks-of-{larger}.{index}");
                group_names.push(name.clone());
                self.definitions.push(Definition {
                    location: self.block_sizes_location.clone(),
                    name,
                    level: Level::Spine,
                    nodes: Vec::new(),
                    domains: members.to_vec(),
                });
            }
            names = group_names;
        }
    }
}

const BAD_BLOCK_SIZES: &str =
    "each block size must be a power of two times the one before, like 18,36,144";
