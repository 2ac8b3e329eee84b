//! Tensor operations on values that every type holds exactly, whatever the order of combining.

use std::ops::Range;

use tightknit_collectives::{
    Buffer, Clique, Collective, DataType, Element, Error, ReduceOp, bf16, f16,
};

use super::{PreparedOperation, noise};

/// What an output holds before an operation, and no result is.
const UNTOUCHED: f64 = 254.0;
/// Values repeat after this many, which saves working them out. It is a prime, so no chunk is a multiple.
const PERIOD: usize = 1021;

#[derive(Debug, Clone, Copy)]
pub(crate) struct TensorCase {
    /// `None` is a send to the next rank with a receive from the one before.
    pub collective: Option<Collective>,
    pub data_type: DataType,
    /// The elements in one block.
    pub count: usize,
    pub in_place: bool,
}

impl TensorCase {
    pub fn prepare(self, clique: &mut Clique) -> Result<Box<dyn PreparedOperation>, Error> {
        match self.data_type {
            DataType::F16 => self.of(clique, f16::from_f64, f16::to_f64),
            DataType::Bf16 => self.of(clique, bf16::from_f64, bf16::to_f64),
            DataType::F32 => self.of(clique, |value| value as f32, f64::from),
            DataType::F64 => self.of(clique, |value| value, |value| value),
            DataType::I32 => self.of(clique, |value| value as i32, f64::from),
            DataType::I64 => self.of(clique, |value| value as i64, |value| value as f64),
            DataType::U8 => self.of(clique, |value| value as u8, f64::from),
            other => Err(Error::Argument(format!("there is no check for {other}"))),
        }
    }

    fn of<T: Element>(
        self,
        clique: &mut Clique,
        narrow: fn(f64) -> T,
        widen: fn(T) -> f64,
    ) -> Result<Box<dyn PreparedOperation>, Error> {
        let (input, output) = self.starting_values(clique, narrow);
        Ok(Box::new(Prepared {
            case: self,
            input: clique.buffer(&input)?,
            output: clique.buffer(&output)?,
            narrow,
            widen,
        }))
    }

    fn starting_values<T: Copy>(&self, clique: &Clique, narrow: fn(f64) -> T) -> (Vec<T>, Vec<T>) {
        let (rank, size) = (clique.rank(), clique.size());
        let given = |places: Range<usize>| {
            let period = places.clone().take(PERIOD);
            let period = Vec::from_iter(period.map(|place| narrow(self.given(rank, size, place))));
            let mut values = period.repeat(places.len().div_ceil(PERIOD));
            values.truncate(places.len());
            values
        };
        let untouched = |blocks: usize| [narrow(UNTOUCHED)].repeat(blocks * self.count);
        let (input_blocks, output_blocks) =
            self.collective.map_or((1, 1), |collective| collective.blocks(rank, size));
        match self.collective {
            Some(collective) if self.in_place => {
                (Vec::new(), given(0..collective.blocks_in_place(size) * self.count))
            }
            // A rank's one block is the same that it would give in place.
            Some(Collective::Allgather | Collective::Gather(_)) => {
                (given(rank * self.count..(rank + 1) * self.count), untouched(output_blocks))
            }
            _ => (given(0..input_blocks * self.count), untouched(output_blocks)),
        }
    }

    fn op(&self) -> Option<ReduceOp> {
        match self.collective? {
            Collective::Allreduce(op)
            | Collective::Reduce(op, _)
            | Collective::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    /// What `rank` has at `place` of its whole array. All results stay under 254 in size.
    fn given(&self, rank: usize, size: usize, place: usize) -> f64 {
        let (noise, is_signed) = (noise(rank, place % PERIOD), self.data_type != DataType::U8);
        let magnitude = match self.op() {
            Some(ReduceOp::Sum | ReduceOp::Average) if rank < 250 => {
                noise % (250 / size.min(250) + 1)
            }
            Some(ReduceOp::Sum | ReduceOp::Average) => 0,
            Some(ReduceOp::Product) => 1 + noise % 2 * usize::from(rank < 7),
            _ => noise % 251,
        };
        if is_signed && noise & 0x1000 != 0 { -(magnitude as f64) } else { magnitude as f64 }
    }

    /// What `rank` must have at `place` of its output.
    fn expected(&self, rank: usize, size: usize, place: usize) -> f64 {
        let (given, count) = (|rank, place| self.given(rank, size, place), self.count);
        let (block, offset) = (place / count, place % count);
        let own_block = (!self.in_place || block == rank).then_some(rank * count + offset);
        let result = match self.collective {
            None => Some(given((rank + size - 1) % size, place)),
            Some(Collective::Allreduce(op)) => Some(self.combined(op, size, place)),
            Some(Collective::Reduce(op, root)) => {
                (rank == root).then(|| self.combined(op, size, place))
            }
            Some(Collective::Broadcast(root)) => Some(given(root, place)),
            Some(Collective::Allgather) => Some(given(block, place)),
            Some(Collective::Gather(root)) => (rank == root).then(|| given(block, place)),
            Some(Collective::Scatter(root)) => own_block.map(|place| given(root, place)),
            Some(Collective::ReduceScatter(op)) => {
                own_block.map(|place| self.combined(op, size, place))
            }
            Some(Collective::AllToAll) => Some(given(block, rank * count + offset)),
            Some(_) => Some(f64::NAN),
        };
        result.unwrap_or_else(|| given(rank, place))
    }

    fn combined(&self, op: ReduceOp, size: usize, place: usize) -> f64 {
        let values = (0..size).map(|rank| self.given(rank, size, place));
        match op {
            ReduceOp::Product => values.product(),
            ReduceOp::Min => values.fold(f64::MAX, f64::min),
            ReduceOp::Max => values.fold(f64::MIN, f64::max),
            ReduceOp::Average => values.sum::<f64>() / size as f64,
            _ => values.sum(),
        }
    }

    /// NCCL divides floats before it sums them, and so rounds an average at every rank.
    fn tolerance(&self, clique: &Clique) -> f64 {
        let epsilon = match self.data_type {
            DataType::F16 => f16::EPSILON.to_f64(),
            DataType::Bf16 => bf16::EPSILON.to_f64(),
            DataType::F32 => f32::EPSILON.into(),
            DataType::F64 => f64::EPSILON,
            _ => 0.0,
        };
        let roundings = if clique.nccl_id().is_some() { clique.size() + 1 } else { 1 };
        if self.op() == Some(ReduceOp::Average) {
            epsilon * 250.0 / clique.size() as f64 * roundings as f64
        } else {
            0.0
        }
    }
}

fn same_bits<T: Element>(left: &[T], right: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(left) == bytemuck::cast_slice::<T, u8>(right)
}

struct Prepared<T> {
    case: TensorCase,
    input: Buffer<T>,
    output: Buffer<T>,
    narrow: fn(f64) -> T,
    widen: fn(T) -> f64,
}

impl<T: Element> PreparedOperation for Prepared<T> {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error> {
        match self.case.collective {
            Some(collective) if self.case.in_place => clique.run(collective, &mut self.output),
            Some(collective) => clique.run_into(collective, &self.input, &mut self.output),
            None => {
                let (rank, size) = (clique.rank(), clique.size());
                clique.send_receive(
                    &self.input,
                    (rank + 1) % size,
                    &mut self.output,
                    (rank + size - 1) % size,
                )
            }
        }
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        let Self { case, narrow, widen, .. } = *self;
        let (rank, size) = (clique.rank(), clique.size());
        let (input, output) = case.starting_values(clique, narrow);
        clique.write(&mut self.output, &output)?;
        self.run(clique)?;
        let tolerance = case.tolerance(clique);
        let block_is_right = |(block, values): (usize, &[T])| {
            let period = (block * case.count..).take(values.len().min(PERIOD));
            let expected =
                Vec::from_iter(period.map(|place| widen(narrow(case.expected(rank, size, place)))));
            let is_close = |(&value, expected)| f64::abs(widen(value) - expected) <= tolerance;
            // A period with the bits of the one before it is as right as that was.
            let mut before: &[T] = &[];
            values.chunks(PERIOD).all(|period| {
                same_bits(period, std::mem::replace(&mut before, period))
                    || period.iter().zip(&expected).all(is_close)
            })
        };
        Ok(clique.read(&self.output)?.chunks(case.count.max(1)).enumerate().all(block_is_right)
            && same_bits(&clique.read(&self.input)?, &input))
    }
}
