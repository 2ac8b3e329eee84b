//! The column of GPUs in a list of jobs. What it counts depends on its name and its neighbours.

use super::table::{Column, ColumnFinder, Row};
use super::values;

/// Our own names, which count the GPUs of each container.
const OUR_NAMES: [&str; 2] = ["gpus", "gpu"];
/// The names of Philly's, Helios's and Acme's traces and their like, which count a whole job's.
const TOTAL_NAMES: [&str; 6] = ["num_gpu", "num_gpus", "gpu_num", "gpu_count", "ngpus", "n_gpus"];
const ALWAYS_TOTAL_NAMES: [&str; 1] = ["total_gpus"];
const ALWAYS_EACH_NAMES: [&str; 3] = ["gpus_per_node", "gpus_per_container", "gpu_request"];
/// Alibaba's trace of 2020 counts hundredths of a GPU.
const PERCENT_NAMES: [&str; 1] = ["plan_gpu"];

/// The copies of a job, beside which a count of GPUs is each copy's.
const CONTAINER_NAMES: &[&str] = &["containers", "inst_num", "num_inst", "worker_num", "replicas"];
const NODE_NAMES: &[&str] = &["nodes", "node_num", "num_nodes", "num_node", "nnodes", "node_count"];

/// All names of the column. Of several, the first counts.
pub(super) fn names() -> Vec<&'static str> {
    [&OUR_NAMES[..], &ALWAYS_EACH_NAMES, &ALWAYS_TOTAL_NAMES, &TOTAL_NAMES, &PERCENT_NAMES].concat()
}

pub(super) struct GpuColumn {
    gpus: Column,
    containers: Column,
    /// Whether it counts the GPUs of a whole job, and not those of each container.
    pub is_total: bool,
    is_percent: bool,
    /// How the column is read, where its name leaves that open.
    pub note: Option<String>,
}

impl GpuColumn {
    pub fn find(finder: &mut ColumnFinder) -> Self {
        let table = finder.table();
        let gpus = finder.find(&names());
        let is_named = |names: &[&str]| table.column(names) == gpus;
        let copies = finder.find(CONTAINER_NAMES);
        let nodes = if copies.is_none() { finder.find(NODE_NAMES) } else { None };
        // A row of Alibaba's trace of 2023 is one pod, which cannot span nodes.
        let is_of_pods = table.column(&["gpu_milli"]).is_some();
        let is_total = is_named(&ALWAYS_TOTAL_NAMES)
            || (is_named(&TOTAL_NAMES) && copies.is_none() && !is_of_pods);

        let heading = table.heading(gpus);
        let note = if nodes.is_some() && is_named(&OUR_NAMES) {
            Some(format!("`{heading}` is read as each node's; name a job's total `total_gpus`"))
        } else if nodes.is_some() && is_named(&TOTAL_NAMES) && is_total {
            Some(format!("`{heading}` is read as a job's total; name each node's `gpus_per_node`"))
        } else {
            None
        };
        Self {
            gpus,
            containers: copies.or(nodes),
            is_total,
            is_percent: is_named(&PERCENT_NAMES),
            note,
        }
    }

    /// The row's GPUs, of the whole job or of each container as [`Self::is_total`] says.
    pub fn gpus(&self, row: &Row) -> Result<f64, String> {
        if self.is_percent {
            // That trace leaves the cell empty for a task without a GPU.
            return Ok(row.optional(self.gpus, values::number)?.unwrap_or(0.0) / 100.0);
        }
        row.required(self.gpus, values::number)
    }

    pub fn containers(&self, row: &Row) -> Result<usize, String> {
        Ok(row.optional(self.containers, values::count)?.unwrap_or(1))
    }
}
