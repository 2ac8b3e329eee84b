//! How long the lists of a node's document may be.

use crate::device::{MAX_MIG_INSTANCES, MAX_NICS};
use crate::graph::MAX_GPUS;
use crate::size_limits::{FieldLimit, SizeLimits};

/// The largest node has about 100,000 values. The rest is room for a newer agent's fields.
pub(crate) const LIMITS: SizeLimits = SizeLimits {
    values: 200_000,
    fields: &[
        FieldLimit { path: "gpus", max: MAX_GPUS, entries: "GPUs", fix: ONE_NODE },
        FieldLimit { path: "nics", max: MAX_NICS, entries: "NICs", fix: ONE_NODE },
        FieldLimit {
            path: "gpus[].mig_instances",
            max: MAX_MIG_INSTANCES,
            entries: "MIG instances",
            fix: ONE_NODE,
        },
        rows("links", MAX_GPUS),
        cells("links[]", MAX_GPUS),
        rows("nic_links", MAX_NICS),
        cells("nic_links[]", MAX_NICS),
        rows("p2p", MAX_GPUS),
        cells("p2p[]", MAX_GPUS),
        rows("megabytes_per_second", MAX_GPUS),
        cells("megabytes_per_second[]", MAX_GPUS),
        rows("weights", MAX_GPUS),
        cells("weights[]", MAX_GPUS),
    ],
};

const ONE_NODE: &str = "describe one node";

const fn rows(path: &'static str, max_rows: usize) -> FieldLimit {
    FieldLimit { path, max: max_rows, entries: "rows", fix: ONE_NODE }
}

const fn cells(path: &'static str, max_rows: usize) -> FieldLimit {
    let fix = "describe one node, with a cell for each GPU in each row";
    FieldLimit { path, max: max_rows * MAX_GPUS, entries: "cells", fix }
}
