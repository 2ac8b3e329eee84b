//! A built-in node, for examples and for machines without GPUs.

use crate::graph::Topology;
use crate::link::LinkType;

impl Topology {
    /// A simulated hybrid cube mesh: 8 GPUs of 6 NVLinks each, in two fully linked quads on two
    /// sockets, each GPU also linked to its twin in the other quad.
    pub fn simulated_mesh() -> Self {
        let link = |a: usize, b: usize| {
            // The bits in which two indices differ: 1 to 3 within a quad, 4 between twins.
            let nvlinks = match a ^ b {
                1 | 2 => 1,
                3 | 4 => 2,
                _ => 0,
            };
            LinkType::nvlink(nvlinks).unwrap_or(LinkType::CrossSocket)
        };
        Self::from_links(8, link).expect("8 GPUs are within the limit").into_simulated()
    }
}
