//! Topologies for nodes of which a trace gives only the model and the number of GPUs.

use std::collections::BTreeMap;

use tightknit_topology::{LinkType, Topology};

use crate::cluster::Conditions;

pub(super) const BUILT_IN: [&str; 4] = ["mesh", "pairs", "switch", "pcie"];

/// Which topology each model has: one that was given, or else the built-in one most like it.
#[derive(Debug, Clone, Default)]
pub struct Machines {
    /// By model, in lower case.
    given: BTreeMap<String, Given>,
}

#[derive(Debug, Clone)]
enum Given {
    BuiltIn(&'static str),
    Own(Box<Topology>),
}

impl Machines {
    /// Gives a model one of `mesh`, `pairs`, `switch` and `pcie`. False if it is none of them.
    pub fn set_built_in(&mut self, model: &str, shape: &str) -> bool {
        built_in_named(shape)
            .map(|shape| self.given.insert(model.to_lowercase(), Given::BuiltIn(shape)))
            .is_some()
    }

    /// Gives a model a topology of its own. A node with fewer GPUs has the first of them.
    pub fn set(&mut self, model: &str, topology: Topology) {
        self.given.insert(model.to_lowercase(), Given::Own(Box::new(topology)));
    }

    pub(super) fn given_models(&self) -> impl Iterator<Item = &String> {
        self.given.keys()
    }

    /// A node's topology and what to call it. `shape` is what its row asks for.
    pub(super) fn topology(
        &self,
        model: &str,
        shape: Option<&str>,
        gpus: usize,
    ) -> Result<(Topology, &'static str), String> {
        let shape = match (self.given.get(&model.to_lowercase()), shape) {
            (Some(Given::Own(own)), _) if own.gpu_count() < gpus => {
                return Err(format!(
                    "the node has {gpus} GPUs, and the topology given for it only {}",
                    own.gpu_count()
                ));
            }
            (Some(Given::Own(own)), _) if own.gpu_count() == gpus => {
                return Ok((Topology::clone(own), "own"));
            }
            (Some(Given::Own(own)), _) => {
                let link = |a, b| own.link(a, b).map_or(LinkType::CrossSocket, |link| link.path());
                return Ok((
                    Topology::from_links(gpus, link).map_err(|error| error.to_string())?,
                    "own",
                ));
            }
            (Some(&Given::BuiltIn(shape)), _) => shape,
            (None, Some(shape)) => built_in_named(shape)
                .ok_or(format!("the topology must be one of {}", BUILT_IN.join(", ")))?,
            (None, None) => most_like(model),
        };
        let mesh = Topology::simulated_mesh();
        let nvlink = |count| LinkType::nvlink(count).unwrap_or(LinkType::CrossSocket);
        let link = |a: usize, b: usize| match shape {
            "switch" => nvlink(12),
            "mesh" if a / 8 == b / 8 => {
                mesh.link(a % 8, b % 8).map_or(LinkType::CrossSocket, |link| link.kind())
            }
            "pairs" if a / 2 == b / 2 => nvlink(4),
            "pcie" if a / 2 == b / 2 => LinkType::SingleSwitch,
            "pairs" | "pcie" if a / 4 == b / 4 => LinkType::SameSocket,
            _ => LinkType::CrossSocket,
        };
        Ok((Topology::from_links(gpus, link).map_err(|error| error.to_string())?, shape))
    }
}

fn built_in_named(shape: &str) -> Option<&'static str> {
    BUILT_IN.into_iter().find(|name| name.eq_ignore_ascii_case(shape))
}

fn most_like(model: &str) -> &'static str {
    let is_any = |names: &[&str]| {
        names.iter().any(|&name| {
            Conditions { model: Some(name.into()), ..Conditions::default() }
                .admits_model(Some(model))
        })
    };
    if is_any(&["A40", "A6000", "NVL", "A100 PCIE", "H100 PCIE"]) {
        "pairs"
    } else if is_any(&["PCIE"]) {
        "pcie"
    } else if is_any(&[
        "A100", "A800", "H100", "H200", "H800", "H20", "B200", "B300", "GB200", "GB300",
    ]) {
        "switch"
    } else if is_any(&["V100", "V100M16", "V100M32", "P100 SXM2"]) {
        "mesh"
    } else {
        built_in_named(model).unwrap_or("pcie")
    }
}
