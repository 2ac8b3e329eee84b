//! Topologies for nodes of which a trace gives only the model and the number of GPUs.

use std::collections::BTreeMap;

use tightknit_topology::{LinkType, Topology};

use crate::cluster::Conditions;

/// Which topology each model has: one that was given, or else the built-in one most like it.
#[derive(Debug, Clone, Default)]
pub struct Machines {
    /// By model, in lower case.
    given: BTreeMap<String, Given>,
}

#[derive(Debug, Clone)]
enum Given {
    BuiltIn(BuiltIn),
    Own(Box<Topology>),
}

/// A kind of machine, with any number of GPUs.
#[derive(Debug, Clone, Copy)]
enum BuiltIn {
    /// Boards of eight GPUs in the simulated NVLink mesh.
    Mesh,
    /// Pairs with an NVLink bridge, and four GPUs to a socket.
    Pairs,
    /// All GPUs on one NVSwitch.
    Switch,
    /// Pairs under a PCIe switch, and four GPUs to a socket.
    Pcie,
}

/// The built-in machine for the models that have some words in their name, in any order. The first
/// match counts.
const MACHINES_OF_MODELS: [(BuiltIn, &[&str]); 4] = [
    (BuiltIn::Pairs, &["A40", "A6000", "NVL", "A100 PCIE", "A800 PCIE", "H100 PCIE", "H800 PCIE"]),
    (BuiltIn::Pcie, &["PCIE"]),
    (
        BuiltIn::Switch,
        &["A100", "A800", "H100", "H200", "H800", "H20", "B200", "B300", "GB200", "GB300"],
    ),
    (BuiltIn::Mesh, &["V100", "V100M16", "V100M32", "P100 SXM2"]),
];

impl Machines {
    /// Gives a model the topology named `mesh`, `pairs`, `switch` or `pcie`. Returns false if the
    /// name is none of those.
    pub fn set_built_in(&mut self, model: &str, name: &str) -> bool {
        let Some(built_in) = BuiltIn::named(name) else { return false };
        self.given.insert(model.to_lowercase(), Given::BuiltIn(built_in));
        true
    }

    /// Gives a model a topology of its own. A node with fewer GPUs has the first of them.
    pub fn set(&mut self, model: &str, topology: Topology) {
        self.given.insert(model.to_lowercase(), Given::Own(Box::new(topology)));
    }

    pub(super) fn given_models(&self) -> impl Iterator<Item = &String> {
        self.given.keys()
    }

    /// A node's topology, and what to call it. `requested` is the built-in topology that the
    /// node's row names; what was given for the node's model overrides it.
    pub(super) fn topology(
        &self,
        model: &str,
        requested: Option<&str>,
        gpus: usize,
    ) -> Result<(Topology, &'static str), String> {
        let built_in = match (self.given.get(&model.to_lowercase()), requested) {
            (Some(Given::Own(own)), _) => return Ok((first_gpus_of(own, gpus)?, "own")),
            (Some(Given::BuiltIn(built_in)), _) => *built_in,
            (None, Some(name)) => BuiltIn::named(name).ok_or_else(|| {
                let names = BuiltIn::ALL.map(BuiltIn::name).join(", ");
                format!("the topology must be one of {names}")
            })?,
            (None, None) => BuiltIn::most_like(model),
        };
        Ok((built_in.topology(gpus)?, built_in.name()))
    }
}

/// The part of a topology that has its first GPUs.
fn first_gpus_of(topology: &Topology, gpus: usize) -> Result<Topology, String> {
    let given = topology.gpu_count();
    if given < gpus {
        return Err(format!(
            "the node has {gpus} GPUs, and the topology given for it only {given}"
        ));
    }
    if given == gpus {
        return Ok(topology.clone());
    }
    let link = |a, b| topology.link(a, b).map_or(LinkType::CrossSocket, |link| link.path());
    Topology::from_links(gpus, link).map_err(|error| error.to_string())
}

impl BuiltIn {
    const ALL: [Self; 4] = [Self::Mesh, Self::Pairs, Self::Switch, Self::Pcie];

    fn name(self) -> &'static str {
        match self {
            Self::Mesh => "mesh",
            Self::Pairs => "pairs",
            Self::Switch => "switch",
            Self::Pcie => "pcie",
        }
    }

    fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|built_in| built_in.name().eq_ignore_ascii_case(name))
    }

    fn most_like(model: &str) -> Self {
        let has_word = |word: &str| {
            let wanted = Conditions { model: Some(word.into()), ..Conditions::default() };
            wanted.admits_model(Some(model))
        };
        let has_words = |words: &&str| words.split(' ').all(has_word);
        for (built_in, names) in MACHINES_OF_MODELS {
            if names.iter().any(has_words) {
                return built_in;
            }
        }
        Self::named(model).unwrap_or(Self::Pcie)
    }

    fn topology(self, gpus: usize) -> Result<Topology, String> {
        let mesh = Topology::simulated_mesh();
        let nvlink = |count| LinkType::nvlink(count).unwrap_or(LinkType::CrossSocket);
        let link = |a: usize, b: usize| {
            let in_one_group_of = |size: usize| a / size == b / size;
            match self {
                Self::Switch => nvlink(12),
                Self::Mesh if in_one_group_of(8) => {
                    mesh.link(a % 8, b % 8).map_or(LinkType::CrossSocket, |link| link.kind())
                }
                Self::Pairs if in_one_group_of(2) => nvlink(4),
                Self::Pcie if in_one_group_of(2) => LinkType::SingleSwitch,
                Self::Pairs | Self::Pcie if in_one_group_of(4) => LinkType::SameSocket,
                _ => LinkType::CrossSocket,
            }
        };
        Topology::from_links(gpus, link).map_err(|error| error.to_string())
    }
}
