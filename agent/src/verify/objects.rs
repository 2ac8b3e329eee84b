//! Cases of the operations on objects and batches, with known contents.

use serde_bytes::ByteBuf;
use tightknit_collectives::{BatchPlan, Clique, Context, Error, ReduceOp, Route};

use super::case::{PreparedOperation, noise};

/// The name of the context, and of every operation in it.
const NAME: &str = "exercise";

#[derive(Debug, Clone, Copy)]
pub(crate) enum ObjectCase {
    /// A barrier at which `objector`, if there is one, votes no.
    Barrier {
        objector: Option<usize>,
    },
    Gather {
        root: usize,
    },
    Allgather,
    /// With `send_only`, the root uses the call that does not return the objects.
    Broadcast {
        root: usize,
        route: Route,
        send_only: bool,
    },
    /// A batch of sums, in which each source sends `messages` messages.
    Batch {
        sources: usize,
        targets: usize,
        messages: usize,
    },
}

/// How many objects a rank's list has.
#[derive(Clone, Copy)]
pub(crate) enum ListLength {
    One,
    /// Rank `r` has `r % 3`.
    Uneven,
}

impl ObjectCase {
    /// `bytes` is the size of one object, or of one message of a batch.
    pub fn prepare(
        self,
        clique: &Clique,
        bytes: usize,
        list_length: ListLength,
    ) -> Box<dyn PreparedOperation> {
        let mut prepared = PreparedObjects {
            case: self,
            context: clique.context(NAME),
            bytes,
            list_length,
            own_list: Vec::new(),
            received_lists: Vec::new(),
            was_right: false,
        };
        prepared.own_list = prepared.list_of(clique.rank());
        Box::new(prepared)
    }
}

struct PreparedObjects {
    case: ObjectCase,
    context: Context,
    bytes: usize,
    list_length: ListLength,
    own_list: Vec<ByteBuf>,
    /// What the last gather or broadcast gave this rank.
    received_lists: Vec<Vec<ByteBuf>>,
    /// Whether the last barrier or batch gave the right result.
    was_right: bool,
}

impl PreparedObjects {
    /// The objects that a rank sends.
    fn list_of(&self, rank: usize) -> Vec<ByteBuf> {
        let length = match self.list_length {
            ListLength::One => 1,
            ListLength::Uneven => rank % 3,
        };
        let mut list = Vec::new();
        for index in 0..length {
            let content = (0..self.bytes).map(|position| noise(rank, position + index) as u8);
            list.push(ByteBuf::from(content.collect::<Vec<u8>>()));
        }
        list
    }

    /// Runs a batch, and says whether each of this rank's targets got the right sum.
    fn run_batch(&self, clique: &Clique, plan: BatchPlan, messages: usize) -> Result<bool, Error> {
        let (batch, mut sources) = self.context.batch_allreduce::<i32>(NAME, plan)?;
        let contents: Vec<Vec<i32>> =
            sources.iter().map(|source| multiples(source.number() + 1, plan.len)).collect();
        for _ in 0..messages {
            for (source, message) in sources.iter_mut().zip(&contents) {
                source.send(message)?;
            }
        }
        for source in sources {
            source.finish();
        }

        // The sources' factors are 1, 2, 3 and so on. A sum of no messages is empty.
        let sum_of_factors = plan.sources * (plan.sources + 1) / 2;
        let sum_length = if messages == 0 { 0 } else { plan.len };
        let own_targets = (clique.rank()..plan.targets).step_by(clique.size());
        let expected =
            own_targets.map(|target| (target, multiples(messages * sum_of_factors, sum_length)));
        Ok(batch.results()?.into_iter().eq(expected))
    }
}

/// The first `count` multiples of `factor`.
fn multiples(factor: usize, count: usize) -> Vec<i32> {
    (0..count).map(|position| factor.wrapping_mul(position + 1) as i32).collect()
}

impl PreparedOperation for PreparedObjects {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error> {
        let context = &self.context;
        let rank = clique.rank();
        match self.case {
            ObjectCase::Barrier { objector } => {
                let all_agree = context.barrier(NAME, objector != Some(rank))?;
                self.was_right = all_agree == objector.is_none();
            }
            ObjectCase::Gather { root } => {
                let gathered = context.gather(NAME, &self.own_list, root)?;
                self.received_lists = gathered.unwrap_or_default();
            }
            ObjectCase::Allgather => {
                self.received_lists = context.allgather(NAME, &self.own_list)?;
            }
            ObjectCase::Broadcast { root, route, send_only } => {
                if rank != root {
                    self.received_lists = vec![context.broadcast(NAME, None, root, route)?];
                } else if send_only {
                    context.send_broadcast(NAME, &self.own_list, route)?;
                } else {
                    let list = std::mem::take(&mut self.own_list);
                    self.own_list = context.broadcast(NAME, Some(list), root, route)?;
                }
            }
            ObjectCase::Batch { sources, targets, messages } => {
                let length = self.bytes.div_ceil(size_of::<i32>());
                let plan = BatchPlan::new(sources, targets, length, ReduceOp::Sum);
                self.was_right = self.run_batch(clique, plan, messages)?;
            }
        }
        Ok(())
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        self.run(clique)?;
        let rank = clique.rank();
        let senders = match self.case {
            ObjectCase::Barrier { .. } | ObjectCase::Batch { .. } => return Ok(self.was_right),
            ObjectCase::Allgather => 0..clique.size(),
            ObjectCase::Gather { root } if rank == root => 0..clique.size(),
            ObjectCase::Broadcast { root, .. } if rank != root => root..root + 1,
            ObjectCase::Gather { .. } | ObjectCase::Broadcast { .. } => 0..0,
        };
        let expected_lists = senders.map(|sender| self.list_of(sender));
        let is_own_list_intact = self.own_list == self.list_of(rank);
        Ok(is_own_list_intact && expected_lists.eq(self.received_lists.iter().cloned()))
    }
}
