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
const WIDENED_AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    pub data_type: DataType,
    pub op: ReduceOp,
}

/// How many ranks' or messages' values each operand combines already. Only an average needs this.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    pub own: usize,
    pub theirs: usize,
}

struct Operands<'a> {
    into: &'a mut [u8],
    /// This rank's operand. `None` stands for what `into` holds.
    own: Option<&'a [u8]>,
    theirs: &'a [u8],
}

/// Applies `$op` to operands of the integer type `$number`.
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

/// Applies `$op` in the arithmetic of the float type `$number`, through the loop `$zip`.
macro_rules! floats {
    ($number:ty, $op:expr, $operands:expr, $zip:expr) => {{
        let one_nan = |value: $number| if value.is_nan() { <$number>::NAN } else { value };
        // `|` in place of `||` keeps the loop free of branches.
        let or_nan = |a: $number, b: $number, bits| {
            if a.is_nan() | b.is_nan() { <$number>::NAN } else { <$number>::from_bits(bits) }
        };
        // `less(a, b)` and `less(b, a)` differ only if both are zeros, and then in the sign bit. So
        // their OR prefers -0, and likewise the AND of the two `more` prefers +0.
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
    pub fn combine(self, into: &mut [u8], own: Option<&[u8]>, theirs: &[u8], counts: Counts) {
        let operands = Operands { into, own, theirs };
        match self.data_type {
            DataType::F16 if self.op == ReduceOp::Average => add_scaled_f16(operands, counts),
            DataType::F16 => floats!(f32, self.op, operands, zip_widened::<f16>),
            DataType::Bf16 => floats!(f32, self.op, operands, zip_widened::<bf16>),
            DataType::F32 => floats!(f32, self.op, operands, zip),
            DataType::F64 => floats!(f64, self.op, operands, zip),
            DataType::I32 => integers!(i32, self.op, operands),
            DataType::I64 => integers!(i64, self.op, operands),
            DataType::U8 => integers!(u8, self.op, operands),
        }
    }

    /// Turns `data`, which combines all `count` contributions, into the result.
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

/// What the partial sum of an `f16` average is kept divided by, since `f16` ends at 65,504. It is a
/// power of two, so the division is exact.
fn f16_scale(contributions: usize) -> f32 {
    contributions.next_power_of_two() as f32
}

/// Adds two partial sums of an `f16` average, and brings them to the scale of their total count.
#[inline]
fn add_scaled_f16(operands: Operands<'_>, counts: Counts) {
    let total_scale = f16_scale(counts.own + counts.theirs);
    let own_factor = f16_scale(counts.own) / total_scale;
    let their_factor = f16_scale(counts.theirs) / total_scale;
    zip_widened::<f16>(operands, |own, theirs| {
        let sum = own * own_factor + theirs * their_factor;
        if sum.is_nan() { f32::NAN } else { sum }
    });
}

/// Sets each element of `into` to `op(own, theirs)`.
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

/// Replaces each element of `data` with `op` of it.
#[multiversion(targets("x86_64+avx2+f16c"))]
fn map<T: Pod, F: Fn(T) -> T>(data: &mut [u8], op: F) {
    for number in data.chunks_exact_mut(size_of::<T>()) {
        let result = op(pod_read_unaligned(number));
        number.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

/// As `zip` for the 16-bit float type `H`. It works in `f32`, and rounds once.
fn zip_widened<H: Pod>(operands: Operands<'_>, op: impl Fn(f32, f32) -> f32)
where
    [H]: HalfFloatSliceExt,
{
    let Operands { into, own, theirs } = operands;
    // The conversions need aligned numbers, so the bytes pass through `narrow`.
    let mut narrow = [H::zeroed(); WIDENED_AT_ONCE];
    let mut wide_own = [0f32; WIDENED_AT_ONCE];
    let mut wide_theirs = [0f32; WIDENED_AT_ONCE];
    let run_bytes = WIDENED_AT_ONCE * size_of::<H>();
    for (index, into) in into.chunks_mut(run_bytes).enumerate() {
        let start = index * run_bytes;
        let len = into.len() / size_of::<H>();
        let narrow = &mut narrow[..len];
        let wide_own = &mut wide_own[..len];
        let wide_theirs = &mut wide_theirs[..len];

        let own = own.map_or(&*into, |own| &own[start..]);
        bytemuck::cast_slice_mut(narrow).copy_from_slice(&own[..into.len()]);
        narrow.convert_to_f32_slice(wide_own);
        bytemuck::cast_slice_mut(narrow).copy_from_slice(&theirs[start..][..into.len()]);
        narrow.convert_to_f32_slice(wide_theirs);

        let widened = Operands {
            into: bytemuck::cast_slice_mut(wide_own),
            own: None,
            theirs: bytemuck::cast_slice(wide_theirs),
        };
        zip(widened, &op);
        narrow.convert_from_f32_slice(wide_own);
        into.copy_from_slice(bytemuck::cast_slice(narrow));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Element;

    fn combined<T: Element>(op: ReduceOp, own: &[T], theirs: &[T]) -> Vec<T> {
        let reducer = Reducer { data_type: T::DATA_TYPE, op };
        let mut into = own.to_vec();
        let bytes = bytemuck::cast_slice_mut(&mut into);
        reducer.combine(bytes, None, bytemuck::cast_slice(theirs), Counts { own: 1, theirs: 1 });
        reducer.finish(bytes, 2);
        into
    }

    #[test]
    fn the_edges_of_each_type_have_one_answer() {
        let bits = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f32::to_bits));
        let a = [0.0, -f32::NAN, 1.0];
        let b = [-0.0, 1.0, f32::NAN];
        assert_eq!(bits(combined(ReduceOp::Min, &a, &b)), bits(vec![-0.0, f32::NAN, f32::NAN]));
        assert_eq!(bits(combined(ReduceOp::Max, &a, &b)), bits(vec![0.0, f32::NAN, f32::NAN]));
        assert_eq!(combined(ReduceOp::Average, &[f16::MAX], &[f16::MAX]), [f16::MAX]);
        assert_eq!(combined(ReduceOp::Sum, &[i32::MAX], &[1]), [i32::MIN]);
        assert_eq!(combined(ReduceOp::Product, &[16u8], &[17]), [16]);
        assert_eq!(combined(ReduceOp::Average, &[-3i64], &[0]), [-1]);
    }

    /// Random bytes, with many of those that make NaNs and zeros.
    fn any_byte(sign_and_exponent: u8) -> impl Strategy<Value = u8> {
        prop_oneof![any::<u8>(), Just(0xFF), Just(sign_and_exponent), Just(0)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn swapping_operands_or_working_in_place_changes_no_bit(
            pairs in prop::collection::vec((any_byte(0x80), any_byte(0x7F)), 0..1200),
            data_type in prop::sample::select(DataType::ALL),
            op in prop::sample::select(ReduceOp::ALL),
            own in 1..9usize,
            theirs in 1..9usize,
        ) {
            let whole_elements = pairs.len() / 8 * 8;
            let (a, b): (Vec<u8>, Vec<u8>) = pairs.into_iter().take(whole_elements).unzip();
            let reducer = Reducer { data_type, op };
            let mut in_place = a.clone();
            let mut apart = vec![0; a.len()];
            reducer.combine(&mut in_place, None, &b, Counts { own, theirs });
            reducer.combine(&mut apart, Some(&b), &a, Counts { own: theirs, theirs: own });
            prop_assert_eq!(in_place, apart);
        }
    }
}
