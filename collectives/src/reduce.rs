//! Combines two runs of numbers, in loops that the compiler vectorises.
//!
//! Every operator here gives the same bits with its operands swapped, so two ranks that swap their
//! values agree. For that, all NaNs become one NaN, and -0 counts as less than +0.
//! The numbers are read as bytes, since a stream delivers them at any alignment.

use bytemuck::{Pod, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::{DataType, ReduceOp};

/// How many 16-bit numbers are widened at a time.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    pub data_type: DataType,
    pub op: ReduceOp,
}

/// How many contributions each operand holds already. Only an average needs to know.
#[derive(Clone, Copy)]
pub(crate) struct Shares {
    pub own: usize,
    pub theirs: usize,
}

struct Operands<'a> {
    into: &'a mut [u8],
    /// `None` stands for `into`.
    own: Option<&'a [u8]>,
    theirs: &'a [u8],
}

macro_rules! integers {
    ($number:ty, $op:expr, $operands:expr) => {
        match $op {
            ReduceOp::Sum | ReduceOp::Average => zip($operands, <$number>::wrapping_add),
            ReduceOp::Product => zip($operands, <$number>::wrapping_mul),
            ReduceOp::Min => zip($operands, <$number>::min),
            ReduceOp::Max => zip($operands, <$number>::max),
        }
    };
}

macro_rules! floats {
    ($number:ty, $op:expr, $operands:expr, $zip:expr) => {{
        let one_nan = |value: $number| if value.is_nan() { <$number>::NAN } else { value };
        let or_nan = |a: $number, b: $number, bits| {
            if a.is_nan() | b.is_nan() { <$number>::NAN } else { <$number>::from_bits(bits) }
        };
        // Each of a pair of these differs from the other only for zeros, and there in the sign.
        let less = |a: $number, b: $number| if a < b { a } else { b }.to_bits();
        let more = |a: $number, b: $number| if a > b { a } else { b }.to_bits();
        match $op {
            ReduceOp::Sum | ReduceOp::Average => $zip($operands, |a: $number, b| one_nan(a + b)),
            ReduceOp::Product => $zip($operands, |a: $number, b| one_nan(a * b)),
            ReduceOp::Min => $zip($operands, |a, b| or_nan(a, b, less(a, b) | less(b, a))),
            ReduceOp::Max => $zip($operands, |a, b| or_nan(a, b, more(a, b) & more(b, a))),
        }
    }};
}

impl Reducer {
    /// Sets `into` to `own`, or else its present content, combined with `theirs`.
    #[inline]
    pub fn combine(self, into: &mut [u8], own: Option<&[u8]>, theirs: &[u8], shares: Shares) {
        let operands = Operands { into, own, theirs };
        match self.data_type {
            DataType::F16 if self.op == ReduceOp::Average => {
                let joint = f16_scale(shares.own + shares.theirs);
                let [own, theirs] = [shares.own, shares.theirs].map(|part| f16_scale(part) / joint);
                let sum = |a: f32, b: f32| a * own + b * theirs;
                zip_widened::<f16>(
                    operands,
                    |a, b| if sum(a, b).is_nan() { f32::NAN } else { sum(a, b) },
                )
            }
            DataType::F16 => floats!(f32, self.op, operands, zip_widened::<f16>),
            DataType::Bf16 => floats!(f32, self.op, operands, zip_widened::<bf16>),
            DataType::F32 => floats!(f32, self.op, operands, zip),
            DataType::F64 => floats!(f64, self.op, operands, zip),
            DataType::I32 => integers!(i32, self.op, operands),
            DataType::I64 => integers!(i64, self.op, operands),
            DataType::U8 => integers!(u8, self.op, operands),
        }
    }

    /// Turns what has combined all `count` contributions into the result.
    #[inline]
    pub fn finish(self, data: &mut [u8], count: usize) {
        if self.op != ReduceOp::Average {
            return;
        }
        match self.data_type {
            DataType::F16 => {
                map(data, |sum: f16| f16::from_f32(sum.to_f32() * f16_scale(count) / count as f32))
            }
            DataType::Bf16 => map(data, |sum: bf16| bf16::from_f32(sum.to_f32() / count as f32)),
            DataType::F32 => map(data, |sum: f32| sum / count as f32),
            DataType::F64 => map(data, |sum: f64| sum / count as f64),
            DataType::I32 => map(data, |sum: i32| (i64::from(sum) / count as i64) as i32),
            DataType::I64 => map(data, |sum: i64| sum / count as i64),
            DataType::U8 => map(data, |sum: u8| (usize::from(sum) / count) as u8),
        }
    }
}

/// `f16` ends at 65,504, so an average's partial sum is kept divided by this, which is exact.
fn f16_scale(contributions: usize) -> f32 {
    contributions.next_power_of_two() as f32
}

#[multiversion(targets("x86_64+avx2"))]
fn zip<T: Pod, F: Fn(T, T) -> T>(operands: Operands<'_>, op: F) {
    let into = operands.into.chunks_exact_mut(size_of::<T>());
    let theirs = operands.theirs.chunks_exact(size_of::<T>()).map(pod_read_unaligned);
    match operands.own {
        Some(own) => {
            let own = own.chunks_exact(size_of::<T>()).map(pod_read_unaligned);
            for ((into, own), theirs) in into.zip(own).zip(theirs) {
                into.copy_from_slice(bytemuck::bytes_of(&op(own, theirs)));
            }
        }
        None => {
            for (into, theirs) in into.zip(theirs) {
                let result = op(pod_read_unaligned(into), theirs);
                into.copy_from_slice(bytemuck::bytes_of(&result));
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c"))]
fn map<T: Pod, F: Fn(T) -> T>(data: &mut [u8], op: F) {
    for number in data.chunks_exact_mut(size_of::<T>()) {
        let result = op(pod_read_unaligned(number));
        number.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

/// Works on 16-bit floats as `f32`, rounding once.
fn zip_widened<H: Pod>(operands: Operands<'_>, op: impl Fn(f32, f32) -> f32)
where
    [H]: HalfFloatSliceExt,
{
    let Operands { into, own, theirs } = operands;
    let (mut narrow, mut wide) = ([H::zeroed(); BLOCK], [[0f32; BLOCK]; 2]);
    for (block, into) in into.chunks_mut(BLOCK * size_of::<H>()).enumerate() {
        let (start, len) = (block * BLOCK * size_of::<H>(), into.len() / size_of::<H>());
        let (narrow, [a, b]) = (&mut narrow[..len], wide.each_mut().map(|wide| &mut wide[..len]));
        let own = own.map_or(&*into, |own| &own[start..]);
        for (source, wide) in [(own, &mut *a), (&theirs[start..], &mut *b)] {
            bytemuck::cast_slice_mut(narrow).copy_from_slice(&source[..into.len()]);
            narrow.convert_to_f32_slice(wide);
        }
        let theirs = bytemuck::cast_slice(b);
        zip(Operands { into: bytemuck::cast_slice_mut(a), own: None, theirs }, &op);
        narrow.convert_from_f32_slice(a);
        into.copy_from_slice(bytemuck::cast_slice(narrow));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Element;

    fn combined<T: Element>(op: ReduceOp, own: &[T], theirs: &[T]) -> Vec<T> {
        let (reducer, mut into) = (Reducer { data_type: T::DATA_TYPE, op }, own.to_vec());
        let bytes = bytemuck::cast_slice_mut(&mut into);
        reducer.combine(bytes, None, bytemuck::cast_slice(theirs), Shares { own: 1, theirs: 1 });
        reducer.finish(bytes, 2);
        into
    }

    #[test]
    fn the_edges_of_each_type_have_one_answer() {
        let bits = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f32::to_bits));
        let (a, b) = ([0.0, -f32::NAN, 1.0], [-0.0, 1.0, f32::NAN]);
        assert_eq!(bits(combined(ReduceOp::Min, &a, &b)), bits(vec![-0.0, f32::NAN, f32::NAN]));
        assert_eq!(bits(combined(ReduceOp::Max, &a, &b)), bits(vec![0.0, f32::NAN, f32::NAN]));
        assert_eq!(combined(ReduceOp::Average, &[f16::MAX], &[f16::MAX]), [f16::MAX]);
        assert_eq!(combined(ReduceOp::Sum, &[i32::MAX], &[1]), [i32::MIN]);
        assert_eq!(combined(ReduceOp::Product, &[16u8], &[17]), [16]);
        assert_eq!(combined(ReduceOp::Average, &[-3i64], &[0]), [-1]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn swapping_operands_or_working_in_place_changes_no_bit(
            pairs in prop::collection::vec([prop_oneof![any::<u8>(), Just(0xFF), Just(0x80), Just(0)], prop_oneof![any::<u8>(), Just(0xFF), Just(0x7F), Just(0)]], 0..1200),
            data_type in prop::sample::select(DataType::ALL),
            op in prop::sample::select(ReduceOp::ALL),
            own in 1..9usize,
            theirs in 1..9usize,
        ) {
            let [a, b] = [0, 1].map(|side| Vec::from_iter(pairs[..pairs.len() / 8 * 8].iter().map(|pair| pair[side])));
            let (reducer, mut in_place, mut apart) = (Reducer { data_type, op }, a.clone(), vec![0; a.len()]);
            reducer.combine(&mut in_place, None, &b, Shares { own, theirs });
            reducer.combine(&mut apart, Some(&b), &a, Shares { own: theirs, theirs: own });
            prop_assert_eq!(in_place, apart);
        }
    }
}
