//! The operations on objects and batches, with known contents.

use serde_bytes::ByteBuf;
use tightknit_collectives::{BatchPlan, Clique, Context, Error, ReduceOp, Route};

use super::{PreparedOperation, noise};

const NAME: &str = "exercise";

#[derive(Debug, Clone, Copy)]
pub(crate) enum ObjectCase {
    /// With the rank that objects, if any does.
    Barrier(Option<usize>),
    /// To a root, or to all.
    Gather(Option<usize>),
    Broadcast {
        root: usize,
        route: Route,
        send_only: bool,
    },
    Batch {
        sources: usize,
        targets: usize,
        messages: usize,
    },
}

impl ObjectCase {
    /// With `uneven`, rank `r` has a list of `r % 3` objects of `bytes`, and otherwise of one.
    pub fn prepare(
        self,
        clique: &Clique,
        bytes: usize,
        uneven: bool,
    ) -> Box<dyn PreparedOperation> {
        let mut prepared = Prepared {
            case: self,
            context: clique.context(NAME),
            bytes,
            uneven,
            own: Vec::new(),
            lists: Vec::new(),
            is_right: false,
        };
        prepared.own = prepared.list(clique.rank());
        Box::new(prepared)
    }
}

struct Prepared {
    case: ObjectCase,
    context: Context,
    bytes: usize,
    uneven: bool,
    own: Vec<ByteBuf>,
    /// What the last gather or broadcast gave.
    lists: Vec<Vec<ByteBuf>>,
    /// What the last barrier or batch gave.
    is_right: bool,
}

impl Prepared {
    fn list(&self, rank: usize) -> Vec<ByteBuf> {
        let object = |index| {
            ByteBuf::from(Vec::from_iter(
                (0..self.bytes).map(|place| noise(rank, place + index) as u8),
            ))
        };
        (0..if self.uneven { rank % 3 } else { 1 }).map(object).collect()
    }

    fn batch(&self, clique: &Clique, plan: BatchPlan, messages: usize) -> Result<bool, Error> {
        let (batch, mut sources) = self.context.batch_allreduce::<i32>(NAME, plan)?;
        let pattern =
            |factor: usize| (0..plan.len).map(move |place| factor.wrapping_mul(place + 1) as i32);
        let contents = Vec::from_iter(
            sources.iter().map(|source| Vec::from_iter(pattern(source.number() + 1))),
        );
        for _ in 0..messages {
            sources
                .iter_mut()
                .zip(&contents)
                .try_for_each(|(source, message)| source.send(message))?;
        }
        sources.into_iter().for_each(|source| source.finish());
        let sum = pattern(messages * (plan.sources * (plan.sources + 1) / 2))
            .take(plan.len * messages.min(1));
        let targets = (clique.rank()..plan.targets).step_by(clique.size());
        Ok(batch.results()?.into_iter().eq(targets.map(|target| (target, sum.clone().collect()))))
    }
}

impl PreparedOperation for Prepared {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error> {
        let (context, rank) = (&self.context, clique.rank());
        match self.case {
            ObjectCase::Barrier(objector) => {
                self.is_right = context.barrier(NAME, objector != Some(rank))? == objector.is_none()
            }
            ObjectCase::Gather(Some(root)) => {
                self.lists = context.gather(NAME, &self.own, root)?.unwrap_or_default()
            }
            ObjectCase::Gather(None) => self.lists = context.allgather(NAME, &self.own)?,
            ObjectCase::Broadcast { root, route, send_only } if rank == root && send_only => {
                context.send_broadcast(NAME, &self.own, route)?
            }
            ObjectCase::Broadcast { root, route, .. } if rank == root => {
                self.own =
                    context.broadcast(NAME, Some(std::mem::take(&mut self.own)), root, route)?;
            }
            ObjectCase::Broadcast { root, route, .. } => {
                self.lists = vec![context.broadcast(NAME, None, root, route)?]
            }
            ObjectCase::Batch { sources, targets, messages } => {
                let plan = BatchPlan::new(
                    sources,
                    targets,
                    self.bytes.div_ceil(size_of::<i32>()),
                    ReduceOp::Sum,
                );
                self.is_right = self.batch(clique, plan, messages)?;
            }
        }
        Ok(())
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        self.run(clique)?;
        let senders = match self.case {
            ObjectCase::Barrier(_) | ObjectCase::Batch { .. } => return Ok(self.is_right),
            ObjectCase::Gather(root) if root.is_none_or(|root| root == clique.rank()) => {
                0..clique.size()
            }
            ObjectCase::Broadcast { root, .. } if root != clique.rank() => root..root + 1,
            _ => 0..0,
        };
        Ok(self.own == self.list(clique.rank())
            && senders.map(|rank| self.list(rank)).eq(self.lists.iter().cloned()))
    }
}
