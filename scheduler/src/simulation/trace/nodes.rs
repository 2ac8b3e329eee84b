//! A list of nodes: Alibaba's, or one with `name`, `gpus`, `model`, `topology`, `count` and `rack`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tightknit_topology::shared::excerpt;
use tightknit_topology::{Domains, MAX_GPUS, Topology};

use super::table::Table;
use super::{Fleet, TraceError, values};
use crate::cluster::names::counted;
use crate::cluster::{MAX_MODELS, MAX_NODES, NodeName};
use crate::simulation::Machines;
use crate::simulation::baselines::MAX_PEER_GPUS;

const GPUS: &[&str] = &["gpus", "gpu", "num_gpu", "num_gpus", "gpu_count"];

impl Fleet {
    /// Nodes of 8 GPUs with a built-in topology: `mesh`, `pairs`, `switch` or `pcie`.
    pub fn uniform(shape: &str, nodes: usize, machines: &Machines) -> Result<Self, TraceError> {
        let list = format!("gpus|topology|count\n8|{}|{nodes}", shape.replace(['|', '\n'], " "));
        Self::parse(list.as_bytes(), machines).map_err(|error| TraceError::whole(error.problem))
    }

    /// Reads a list of nodes.
    pub fn parse(input: &[u8], machines: &Machines) -> Result<Self, TraceError> {
        let table = Table::parse(
            input,
            GPUS,
            "a list of nodes needs a column `gpus`, and may have name, model, topology, count and rack",
        )?;
        let columns = [
            GPUS,
            &["name", "sn", "node", "host", "hostname"],
            &["model", "gpu_model", "gpu_type"],
            &["topology"],
            &["count"],
            &["rack"],
        ]
        .map(|names| table.column(names));
        let [gpus, name, model, shape, count, rack] = columns;
        let mut fleet = Self { nodes: Vec::new(), domains: None, notes: Vec::new() };
        let (mut kinds, mut shapes) =
            (BTreeMap::<_, (Arc<Topology>, &str)>::new(), BTreeMap::<String, usize>::new());
        let (mut names, mut racks, mut without_gpus) =
            (HashSet::new(), BTreeMap::<_, Vec<String>>::new(), 0);
        table.each_row(|row| {
            let (gpus, count) = (row.need(gpus, values::count)?, row.get(count, values::count)?.unwrap_or(1));
            if gpus == 0 {
                without_gpus += count;
                return Ok(());
            } else if gpus > MAX_GPUS || fleet.nodes.len() + count > MAX_NODES || kinds.len() > MAX_MODELS {
                return Err(format!("the limits are {MAX_GPUS} GPUs in a node, {MAX_NODES} nodes and {MAX_MODELS} kinds of node"));
            }
            let model = row.get(model, values::text)?;
            let (model, shape) = (model.as_deref(), row.text(shape));
            let kind = (model.map(str::to_owned), shape.map(str::to_owned), gpus);
            if !kinds.contains_key(&kind) {
                let (topology, shape) = machines.topology(model.or(shape).unwrap_or_default(), shape, gpus)?;
                let topology = topology.with_model(model).map_err(|error| error.to_string())?;
                kinds.insert(kind.clone(), (Arc::new(topology.into_simulated()), shape));
            }
            let (topology, shape) = &kinds[&kind];
            *shapes.entry(model.map_or(shape.to_string(), |model| format!("{} as {shape}", excerpt(model)))).or_default() += count;
            let check = |name: &str| NodeName::new(name).map_err(|refusal| refusal.to_string());
            let (name, rack) = (row.get(name, check)?, row.get(rack, check)?);
            for copy in 0..count {
                let name = match &name {
                    Some(name) if count == 1 => name.clone(),
                    Some(name) => check(&format!("{name}-{copy:06}"))?,
                    None => check(&format!("node-{:06}", fleet.nodes.len()))?,
                };
                if !names.insert(name.clone()) {
                    return Err(format!("node {name} is listed twice; give each its own name"));
                }
                rack.iter().for_each(|rack| racks.entry(rack.clone()).or_default().push(name.to_string()));
                fleet.nodes.push((name, Arc::clone(topology)));
            }
            Ok(())
        })?;
        if fleet.nodes.is_empty() {
            return Err(TraceError::whole("no node has a GPU"));
        }
        let is_used = |given: &&String| {
            kinds.keys().any(|(model, shape, _)| {
                model.as_ref().or(shape.as_ref()).is_some_and(|name| name.to_lowercase() == **given)
            })
        };
        if let Some(unused) = machines.given_models().find(|given| !is_used(given)) {
            return Err(TraceError::whole(format!(
                "a topology is given for model `{}`, which no node has",
                excerpt(unused)
            )));
        }
        if !racks.is_empty() {
            let switches = String::from_iter(
                racks
                    .iter()
                    .map(|(rack, nodes)| format!("SwitchName={rack} Nodes={}\n", nodes.join(","))),
            );
            fleet.domains = Some(Arc::new(
                Domains::parse(switches.as_bytes())
                    .map_err(|error| TraceError::whole(error.to_string()))?
                    .0,
            ));
        }
        let shapes = Vec::from_iter(shapes.iter().map(|(shape, count)| format!("{count} {shape}")));
        let is_too_large = kinds.keys().any(|&(.., gpus)| gpus > MAX_PEER_GPUS);
        fleet.notes.extend([
            Some(format!("the nodes' topologies are assumed: {}", shapes.join(", "))),
            (without_gpus > 0).then(|| format!("left out: {} without a GPU", counted(without_gpus, "node"))),
            is_too_large.then(|| format!("on nodes of over {MAX_PEER_GPUS} GPUs, Hadoop's and NVIDIA's rules take the lowest indices")),
            table.unread(&columns).map(|note| format!("of the nodes, {note}")),
        ].into_iter().flatten());
        Ok(fleet)
    }
}
