//! Checks every operation, with every type, operator and root, on lengths for each algorithm.

use tightknit_collectives::{Clique, Collective, DataType, Error, ReduceOp, Route};

use super::case::noise;
use super::objects::{ListLength, ObjectCase};
use super::tensors::TensorCase;

/// In a larger clique the roots are this many, spread from the first rank to the last.
const MAX_ROOTS: usize = 8;
/// An odd size that is more than the algorithms take in one round.
const MEDIUM_BYTES: usize = 70_001;
/// What the algorithms take in one chunk.
const CHUNK_BYTES: usize = 128 << 10;

/// What one rank saw in a sweep of all operations.
#[derive(Debug, Default)]
pub struct SweepReport {
    /// How many cases ran.
    pub cases: usize,
    /// A description of each case that gave this rank a wrong result.
    pub wrong_cases: Vec<String>,
}

impl SweepReport {
    fn record(&mut self, is_right: bool, describe: impl FnOnce() -> String) {
        self.cases += 1;
        if !is_right {
            self.wrong_cases.push(describe());
        }
    }
}

/// Runs and checks every case. Every rank must call this.
pub fn verify_all_operations(clique: &mut Clique) -> Result<SweepReport, Error> {
    let size = clique.size();
    let roots = roots(size);
    let mut report = SweepReport::default();
    for case in tensor_cases(size, &roots) {
        let is_right = case.prepare(clique)?.verify(clique)?;
        report.record(is_right, || format!("{case:?}"));
    }
    for (case, bytes) in object_cases(size, &roots) {
        let is_right = case.prepare(clique, bytes, ListLength::Uneven).verify(clique)?;
        report.record(is_right, || format!("{case:?} of {bytes} bytes"));
    }
    for &from in &roots {
        for &to in roots.iter().filter(|&&to| to != from) {
            for count in [0, MEDIUM_BYTES] {
                let is_right = verify_send(clique, from, to, count)?;
                report.record(is_right, || format!("send of {count} values from {from} to {to}"));
            }
        }
    }
    Ok(report)
}

fn roots(size: usize) -> Vec<usize> {
    let count = size.min(MAX_ROOTS);
    let gaps = (count - 1).max(1);
    (0..count).map(|step| step * (size - 1) / gaps).collect()
}

fn collectives(roots: &[usize]) -> Vec<Collective> {
    let mut collectives = vec![Collective::Allgather, Collective::AllToAll];
    for &op in ReduceOp::ALL {
        collectives.push(Collective::Allreduce(op));
        collectives.push(Collective::ReduceScatter(op));
        collectives.extend(roots.iter().map(|&root| Collective::Reduce(op, root)));
    }
    for &root in roots {
        collectives.push(Collective::Broadcast(root));
        collectives.push(Collective::Gather(root));
        collectives.push(Collective::Scatter(root));
    }
    collectives
}

fn tensor_cases(size: usize, roots: &[usize]) -> Vec<TensorCase> {
    // Each collective runs in place and out of place. The send to the next rank (`None`) has no
    // in-place form.
    let mut operations = vec![(None, false)];
    for collective in collectives(roots) {
        operations.push((Some(collective), false));
        operations.push((Some(collective), true));
    }

    let mut cases = Vec::new();
    let mut types_in_turn = DataType::ALL.iter().copied().cycle();
    for (collective, in_place) in operations {
        for &data_type in DataType::ALL {
            for count in [0, 1, 7 * size + 3] {
                cases.push(TensorCase { collective, data_type, count, in_place });
            }
        }
        // The long cases take the types in turn, to keep the sweep short.
        let is_one_block =
            collective.is_none_or(|collective| collective.blocks_in_place(size) == 1);
        let chunks = if is_one_block { size } else { 1 };
        let long_sizes = [MEDIUM_BYTES, MEDIUM_BYTES + chunks * CHUNK_BYTES];
        for (bytes, data_type) in long_sizes.into_iter().zip(types_in_turn.by_ref()) {
            let odd_count = (bytes / data_type.bytes()) | 1;
            cases.push(TensorCase { collective, data_type, count: odd_count, in_place });
        }
    }
    // These are longer than what the allreduce's ring takes in one pass.
    for in_place in [false, true] {
        cases.push(TensorCase {
            collective: Some(Collective::Allreduce(ReduceOp::Sum)),
            data_type: DataType::F32,
            count: size.min(MAX_ROOTS) * CHUNK_BYTES + 5,
            in_place,
        });
    }
    cases
}

/// Each case, with the size of its objects in bytes.
fn object_cases(size: usize, roots: &[usize]) -> Vec<(ObjectCase, usize)> {
    let mut cases_with_data = vec![ObjectCase::Allgather];
    for &root in roots {
        cases_with_data.push(ObjectCase::Gather { root });
        for route in [Route::Chain, Route::Tree] {
            for send_only in [false, true] {
                cases_with_data.push(ObjectCase::Broadcast { root, route, send_only });
            }
        }
    }
    cases_with_data.extend([
        ObjectCase::Batch { sources: 1, targets: 1, messages: 3 },
        ObjectCase::Batch { sources: 2 * size + 1, targets: size + 1, messages: 5 },
        ObjectCase::Batch { sources: size, targets: 1, messages: 0 },
    ]);

    let mut cases = Vec::new();
    for case in cases_with_data {
        for bytes in [0, 5, CHUNK_BYTES + 1] {
            cases.push((case, bytes));
        }
    }
    for &root in roots {
        cases.push((ObjectCase::Barrier { objector: Some(root) }, 0));
    }
    cases.push((ObjectCase::Barrier { objector: None }, 0));
    cases
}

/// Sends `count` values from one rank to another. Only the receiver can find them wrong.
fn verify_send(clique: &mut Clique, from: usize, to: usize, count: usize) -> Result<bool, Error> {
    let values: Vec<i32> = (0..count).map(|position| noise(from, position) as i32).collect();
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
