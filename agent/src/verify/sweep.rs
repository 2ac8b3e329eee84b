//! Every operation, with every type, operator and root, on lengths that reach each algorithm.

use tightknit_collectives::{Clique, Collective, DataType, Error, ReduceOp, Route};

use super::PreparedOperation;
use super::objects::ObjectCase;
use super::tensors::TensorCase;

/// In a larger clique the roots are this many, spread from the first rank to the last.
const MAX_ROOTS: usize = 8;
/// Odd sizes past what the algorithms take in one round, and in one chunk.
const MEDIUM_BYTES: usize = 70_001;
const CHUNK_BYTES: usize = 128 << 10;

/// What one rank saw in a sweep of all operations.
#[derive(Debug, Default)]
pub struct SweepReport {
    /// How many cases ran.
    pub cases: usize,
    /// A description of each case that gave this rank a wrong result.
    pub wrong_cases: Vec<String>,
}

/// Returns how many cases ran, and a description of each that gave this rank a wrong result.
/// Every rank must call it.
pub fn verify_all_operations(clique: &mut Clique) -> Result<SweepReport, Error> {
    let size = clique.size();
    let spread = size.min(MAX_ROOTS);
    let roots = Vec::from_iter((0..spread).map(|step| step * (size - 1) / (spread - 1).max(1)));
    let (mut cases, mut wrong) = (0, Vec::new());
    let mut note = |is_right: bool, name: &dyn Fn() -> String| {
        cases += 1;
        wrong.extend((!is_right).then(name));
    };
    for case in tensor_cases(size, &roots) {
        note(case.prepare(clique)?.verify(clique)?, &|| format!("{case:?}"));
    }
    for (case, bytes) in object_cases(size, &roots) {
        let mut exercise: Box<dyn PreparedOperation> = case.prepare(clique, bytes, true);
        note(exercise.verify(clique)?, &|| format!("{case:?} of {bytes} bytes"));
    }
    for (from, to) in roots
        .iter()
        .flat_map(|&from| roots.iter().map(move |&to| (from, to)))
        .filter(|(from, to)| from != to)
    {
        for count in [0, MEDIUM_BYTES] {
            note(send_one_way(clique, from, to, count)?, &|| {
                format!("send of {count} values from {from} to {to}")
            });
        }
    }
    Ok(SweepReport { cases, wrong_cases: wrong })
}

fn tensor_cases(size: usize, roots: &[usize]) -> Vec<TensorCase> {
    let mut collectives = vec![None, Some(Collective::Allgather), Some(Collective::AllToAll)];
    for &op in ReduceOp::ALL {
        collectives.extend([Collective::Allreduce(op), Collective::ReduceScatter(op)].map(Some));
        collectives.extend(roots.iter().map(|&root| Some(Collective::Reduce(op, root))));
    }
    for &root in roots {
        collectives.extend(
            [Collective::Broadcast(root), Collective::Gather(root), Collective::Scatter(root)]
                .map(Some),
        );
    }
    let (mut cases, mut in_turn) = (Vec::new(), DataType::ALL.iter().copied().cycle());
    for (collective, in_place) in
        collectives.into_iter().flat_map(|collective| [(collective, false), (collective, true)])
    {
        if collective.is_none() && in_place {
            continue;
        }
        let case = |data_type, count| TensorCase { collective, data_type, count, in_place };
        cases.extend(
            DataType::ALL
                .iter()
                .flat_map(|&data_type| [0, 1, 7 * size + 3].map(|count| case(data_type, count))),
        );
        // The long ones take the types in turn, to keep the sweep short.
        let is_one_block =
            collective.is_none_or(|collective| collective.blocks_in_place(size) == 1);
        let long = MEDIUM_BYTES + CHUNK_BYTES * if is_one_block { size } else { 1 };
        for (bytes, data_type) in [MEDIUM_BYTES, long].into_iter().zip(in_turn.by_ref()) {
            cases.push(case(data_type, (bytes / data_type.bytes()) | 1));
        }
    }
    // Past what the allreduce's ring takes in one stretch.
    let (collective, count) =
        (Some(Collective::Allreduce(ReduceOp::Sum)), size.min(MAX_ROOTS) * CHUNK_BYTES + 5);
    cases.extend([false, true].map(|in_place| TensorCase {
        collective,
        data_type: DataType::F32,
        count,
        in_place,
    }));
    cases
}

fn object_cases(size: usize, roots: &[usize]) -> Vec<(ObjectCase, usize)> {
    let mut cases = vec![ObjectCase::Gather(None)];
    for &root in roots {
        cases.push(ObjectCase::Gather(Some(root)));
        for route in [Route::Chain, Route::Tree] {
            cases.extend([false, true].map(|send_only| ObjectCase::Broadcast {
                root,
                route,
                send_only,
            }));
        }
    }
    let batches = [(1, 1, 3), (2 * size + 1, size + 1, 5), (size, 1, 0)];
    cases.extend(batches.map(|(sources, targets, messages)| ObjectCase::Batch {
        sources,
        targets,
        messages,
    }));
    let barriers = roots
        .iter()
        .copied()
        .map(Some)
        .chain([None])
        .map(|objector| (ObjectCase::Barrier(objector), 0));
    cases
        .into_iter()
        .flat_map(|case| [0, 5, CHUNK_BYTES + 1].map(|bytes| (case, bytes)))
        .chain(barriers)
        .collect()
}

fn send_one_way(clique: &mut Clique, from: usize, to: usize, count: usize) -> Result<bool, Error> {
    let values = Vec::from_iter((0..count).map(|place| super::noise(from, place) as i32));
    if clique.rank() == from {
        let buffer = clique.buffer(&values)?;
        clique.send(&buffer, to)?;
    } else if clique.rank() == to {
        let mut buffer = clique.buffer(&vec![-1; count])?;
        clique.receive(&mut buffer, from)?;
        return Ok(clique.read(&buffer)? == values);
    }
    Ok(true)
}
