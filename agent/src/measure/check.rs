//! The check of a job's own nodes before it starts: a small campaign within the job's clique.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Clique, Error};
use tightknit_scheduler::measure::{Campaign, Entrant, Kind, Test, Verdict};

use super::timing::{CONTEXT, Exchange};

/// A node that is slow beside the job's others. Speeds are in KB/s.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SlowNode {
    /// The node's name.
    pub name: String,
    /// Its best result.
    pub best: u32,
    /// The median of the job's nodes.
    pub median: u32,
}

/// Finds the slow ones among a clique's nodes. `node` is this rank's. Every rank plans and judges
/// from the same results, so all get the same answer.
pub fn check_nodes(clique: &mut Clique, node: &str) -> Result<Vec<SlowNode>, Error> {
    let context = clique.context(CONTEXT);
    let node_of_rank = context.allgather("nodes", &[node.to_owned()])?.concat();
    // A node's ranks are consecutive.
    let ranks: Vec<usize> = (0..node_of_rank.len()).collect();
    let nodes: Vec<&[usize]> =
        ranks.chunk_by(|&a, &b| node_of_rank[a] == node_of_rank[b]).collect();

    let is_simulated = clique.nccl_id().is_none();
    let entrant = |ranks: &&[usize]| Entrant {
        // Ranks may share a NIC, so only nodes with as many are compared. With `gpus` at 1, no test
        // is planned within a node.
        kind: Kind { is_simulated, gpus: 1, models: ranks.len().to_string() },
        ..Entrant::default()
    };
    let mut campaign = Campaign::new(&Vec::from_iter(nodes.iter().map(entrant)), BTreeMap::new());
    let mut exchange = Exchange::new(clique)?;
    loop {
        let round = campaign.next_round();
        if round.is_empty() {
            break;
        }
        let mut own_speed = u32::MAX;
        if let Some(peer) = peer_of(clique.rank(), &round, &nodes) {
            own_speed = exchange.time_with(clique, peer)?;
        }
        let speeds = context.allgather("round", &[own_speed])?.concat();
        for test in round {
            let ranks = test.nodes().into_iter().flat_map(|node| nodes[node]);
            campaign.record(test, ranks.map(|&rank| speeds[rank]).min().ok_or("it has no ranks"));
        }
    }

    let verdicts = campaign.judge().nodes.into_iter();
    let slow = verdicts.filter(|it| it.network.verdict == Verdict::Slow).map(|it| SlowNode {
        name: node_of_rank[nodes[it.node][0]].clone(),
        best: it.network.best.unwrap_or(0),
        median: it.network.median.unwrap_or(0),
    });
    Ok(slow.collect())
}

/// The rank at the same position on the other node of this rank's test.
fn peer_of(rank: usize, round: &[Test], nodes: &[&[usize]]) -> Option<usize> {
    round.iter().find_map(|&test| {
        let Test::Pair(a, b) = test else { return None };
        let mut rails = nodes[a].iter().copied().zip(nodes[b].iter().copied());
        let (first, second) = rails.find(|&(first, second)| rank == first || rank == second)?;
        Some(if rank == first { second } else { first })
    })
}
