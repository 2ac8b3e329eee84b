//! Tensor operations on values that every type holds exactly, whatever the order of combining.

use std::ops::Range;

use tightknit_collectives::{
    Buffer, Clique, Collective, DataType, Element, Error, ReduceOp, bf16, f16,
};

use super::case::{PreparedOperation, noise};

/// What an output holds before an operation, which no result equals.
const UNTOUCHED: f64 = 254.0;
/// Values repeat after this many, which saves working them out. It is a prime, so that no chunk's
/// length is a multiple of it.
const PERIOD: usize = 1021;
/// No input or result is larger than this in magnitude.
const MAX_VALUE: usize = 250;
/// In a product, only this many ranks give a factor of 2, which keeps it within [`MAX_VALUE`].
const DOUBLING_RANKS: usize = 7;
/// The bit of the noise that makes a value negative.
const SIGN_BIT: usize = 0x1000;

#[derive(Debug, Clone, Copy)]
pub(crate) struct TensorCase {
    /// `None` is a send to the next rank with a receive from the one before.
    pub collective: Option<Collective>,
    pub data_type: DataType,
    /// The elements in one block.
    pub count: usize,
    pub in_place: bool,
}

/// What a rank's buffers hold before an operation. In place, the input is in `output`.
struct StartingValues<T> {
    input: Vec<T>,
    output: Vec<T>,
}

impl TensorCase {
    pub fn prepare(self, clique: &mut Clique) -> Result<Box<dyn PreparedOperation>, Error> {
        match self.data_type {
            DataType::F16 => self.prepare_as(clique, f16::from_f64, f16::to_f64),
            DataType::Bf16 => self.prepare_as(clique, bf16::from_f64, bf16::to_f64),
            DataType::F32 => self.prepare_as(clique, |value| value as f32, f64::from),
            DataType::F64 => self.prepare_as(clique, |value| value, |value| value),
            DataType::I32 => self.prepare_as(clique, |value| value as i32, f64::from),
            DataType::I64 => self.prepare_as(clique, |value| value as i64, |value| value as f64),
            DataType::U8 => self.prepare_as(clique, |value| value as u8, f64::from),
            other => Err(Error::Argument(format!("there is no check for {other}"))),
        }
    }

    fn prepare_as<T: Element>(
        self,
        clique: &mut Clique,
        from_f64: fn(f64) -> T,
        to_f64: fn(T) -> f64,
    ) -> Result<Box<dyn PreparedOperation>, Error> {
        let StartingValues { input, output } = self.starting_values(clique, from_f64);
        Ok(Box::new(PreparedTensors {
            case: self,
            input: clique.buffer(&input)?,
            output: clique.buffer(&output)?,
            from_f64,
            to_f64,
        }))
    }

    fn starting_values<T: Copy>(
        &self,
        clique: &Clique,
        from_f64: fn(f64) -> T,
    ) -> StartingValues<T> {
        let rank = clique.rank();
        let size = clique.size();
        let (input_blocks, output_blocks) = match self.collective {
            Some(collective) => collective.blocks(rank, size),
            None => (1, 1),
        };
        let input_positions = match self.collective {
            Some(collective) if self.in_place => {
                let positions = 0..collective.blocks_in_place(size) * self.count;
                let output = self.input_values(clique, positions, from_f64);
                return StartingValues { input: Vec::new(), output };
            }
            // A rank's one block is the same that it would give in place.
            Some(Collective::Allgather | Collective::Gather(_)) => {
                rank * self.count..(rank + 1) * self.count
            }
            _ => 0..input_blocks * self.count,
        };
        StartingValues {
            input: self.input_values(clique, input_positions, from_f64),
            output: [from_f64(UNTOUCHED)].repeat(output_blocks * self.count),
        }
    }

    /// This rank's input at a range of positions. Only one period is worked out.
    fn input_values<T: Copy>(
        &self,
        clique: &Clique,
        positions: Range<usize>,
        from_f64: fn(f64) -> T,
    ) -> Vec<T> {
        let length = positions.len();
        let mut period = Vec::new();
        for position in positions.take(PERIOD) {
            period.push(from_f64(self.input_value(clique.rank(), clique.size(), position)));
        }
        let mut values = period.repeat(length.div_ceil(PERIOD));
        values.truncate(length);
        values
    }

    fn reduce_op(&self) -> Option<ReduceOp> {
        match self.collective? {
            Collective::Allreduce(op)
            | Collective::Reduce(op, _)
            | Collective::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    /// What `rank` has at `position` of its whole array. No result exceeds [`MAX_VALUE`].
    fn input_value(&self, rank: usize, size: usize, position: usize) -> f64 {
        let noise = noise(rank, position % PERIOD);
        let magnitude = match self.reduce_op() {
            Some(ReduceOp::Sum | ReduceOp::Average) if rank < MAX_VALUE => {
                let largest_term = MAX_VALUE / size.min(MAX_VALUE);
                noise % (largest_term + 1)
            }
            Some(ReduceOp::Sum | ReduceOp::Average) => 0,
            Some(ReduceOp::Product) if rank < DOUBLING_RANKS => 1 + noise % 2,
            Some(ReduceOp::Product) => 1,
            _ => noise % (MAX_VALUE + 1),
        };
        let is_negative = self.data_type != DataType::U8 && noise & SIGN_BIT != 0;
        if is_negative { -(magnitude as f64) } else { magnitude as f64 }
    }

    /// What `rank` must have at `position` of its output.
    fn expected_value(&self, rank: usize, size: usize, position: usize) -> f64 {
        let input = |rank, position| self.input_value(rank, size, position);
        let block = position / self.count;
        // The same offset, in the block of a whole array that belongs to `rank`.
        let own_position = rank * self.count + position % self.count;
        // In place, a scatter writes only the rank's own block.
        let is_own_block = !self.in_place || block == rank;
        let Some(collective) = self.collective else {
            return input(previous_rank(rank, size), position);
        };
        match collective {
            Collective::Allreduce(op) => self.reduced_value(op, size, position),
            Collective::Reduce(op, root) if rank == root => self.reduced_value(op, size, position),
            Collective::Broadcast(root) => input(root, position),
            Collective::Allgather => input(block, position),
            Collective::Gather(root) if rank == root => input(block, position),
            Collective::Scatter(root) if is_own_block => input(root, own_position),
            Collective::ReduceScatter(op) if is_own_block => {
                self.reduced_value(op, size, own_position)
            }
            Collective::AllToAll => input(block, own_position),
            // What the operation does not write keeps the rank's input.
            Collective::Reduce(..)
            | Collective::Gather(_)
            | Collective::Scatter(_)
            | Collective::ReduceScatter(_) => input(rank, position),
            // A collective without a check never passes.
            _ => f64::NAN,
        }
    }

    fn reduced_value(&self, op: ReduceOp, size: usize, position: usize) -> f64 {
        let values = (0..size).map(|rank| self.input_value(rank, size, position));
        match op {
            ReduceOp::Product => values.product(),
            ReduceOp::Min => values.fold(f64::MAX, f64::min),
            ReduceOp::Max => values.fold(f64::MIN, f64::max),
            ReduceOp::Average => values.sum::<f64>() / size as f64,
            _ => values.sum(),
        }
    }

    /// How far a result may be off. Only an average is rounded: on NCCL, which divides floats
    /// before it sums them, at every rank.
    fn tolerance(&self, clique: &Clique) -> f64 {
        let epsilon = match self.data_type {
            DataType::F16 => f16::EPSILON.to_f64(),
            DataType::Bf16 => bf16::EPSILON.to_f64(),
            DataType::F32 => f32::EPSILON.into(),
            DataType::F64 => f64::EPSILON,
            _ => 0.0,
        };
        let roundings = if clique.nccl_id().is_some() { clique.size() + 1 } else { 1 };
        if self.reduce_op() == Some(ReduceOp::Average) {
            epsilon * MAX_VALUE as f64 / clique.size() as f64 * roundings as f64
        } else {
            0.0
        }
    }
}

fn previous_rank(rank: usize, size: usize) -> usize {
    (rank + size - 1) % size
}

fn same_bits<T: Element>(left: &[T], right: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(left) == bytemuck::cast_slice::<T, u8>(right)
}

struct PreparedTensors<T> {
    case: TensorCase,
    input: Buffer<T>,
    output: Buffer<T>,
    from_f64: fn(f64) -> T,
    to_f64: fn(T) -> f64,
}

impl<T: Element> PreparedOperation for PreparedTensors<T> {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error> {
        match self.case.collective {
            Some(collective) if self.case.in_place => clique.run(collective, &mut self.output),
            Some(collective) => clique.run_into(collective, &self.input, &mut self.output),
            None => {
                let next = (clique.rank() + 1) % clique.size();
                let previous = previous_rank(clique.rank(), clique.size());
                clique.send_receive(&self.input, next, &mut self.output, previous)
            }
        }
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        let start = self.case.starting_values(clique, self.from_f64);
        clique.write(&mut self.output, &start.output)?;
        self.run(clique)?;
        let output = clique.read(&self.output)?;
        for (block, values) in output.chunks(self.case.count.max(1)).enumerate() {
            if !self.is_block_right(clique, block, values) {
                return Ok(false);
            }
        }
        Ok(same_bits(&clique.read(&self.input)?, &start.input))
    }
}

impl<T: Element> PreparedTensors<T> {
    /// Whether `values` are what this block of the output must hold.
    fn is_block_right(&self, clique: &Clique, block: usize, values: &[T]) -> bool {
        let Self { case, from_f64, to_f64, .. } = *self;
        let mut expected_period = Vec::new();
        for offset in 0..values.len().min(PERIOD) {
            let position = block * case.count + offset;
            let exact = case.expected_value(clique.rank(), clique.size(), position);
            expected_period.push(to_f64(from_f64(exact)));
        }
        let tolerance = case.tolerance(clique);
        let is_close =
            |(&value, &expected): (&T, &f64)| (to_f64(value) - expected).abs() <= tolerance;

        let mut previous_period: &[T] = &[];
        for period in values.chunks(PERIOD) {
            // A period with the same bits as the one before is as right as that one.
            let is_repeat = same_bits(period, previous_period);
            if !is_repeat && !period.iter().zip(&expected_period).all(is_close) {
                return false;
            }
            previous_period = period;
        }
        true
    }
}
