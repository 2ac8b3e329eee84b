//! Parses Kubernetes quantities, such as `500m`, `1.5Gi` or `1e3`.

/// What a suffix multiplies the number by.
enum Multiplier {
    PowerOfTwo(u32),
    PowerOfTen(i32),
}

/// The quantity in thousandths, rounded up, and at most `u64::MAX`.
pub fn parse_thousandths(text: &str) -> Option<u64> {
    let text = text.trim_start_matches('+');
    let suffix_start = text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len());
    let (number, suffix) = text.split_at(suffix_start);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));

    // The result is `digits` times ten to the `exponent`.
    let mut digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let mut exponent = 3 - i32::try_from(fraction.len()).ok()?;
    match multiplier(suffix)? {
        Multiplier::PowerOfTwo(power) => digits = digits.saturating_mul(1 << power),
        Multiplier::PowerOfTen(power) => exponent += power,
    }
    let scale = 10u128.saturating_pow(exponent.unsigned_abs());
    let amount = if exponent < 0 { digits.div_ceil(scale) } else { digits.saturating_mul(scale) };
    Some(amount.try_into().unwrap_or(u64::MAX))
}

fn multiplier(suffix: &str) -> Option<Multiplier> {
    use Multiplier::{PowerOfTen, PowerOfTwo};
    Some(match suffix {
        "Ki" => PowerOfTwo(10),
        "Mi" => PowerOfTwo(20),
        "Gi" => PowerOfTwo(30),
        "Ti" => PowerOfTwo(40),
        "Pi" => PowerOfTwo(50),
        "Ei" => PowerOfTwo(60),
        "n" => PowerOfTen(-9),
        "u" => PowerOfTen(-6),
        "m" => PowerOfTen(-3),
        "" => PowerOfTen(0),
        "k" => PowerOfTen(3),
        "M" => PowerOfTen(6),
        "G" => PowerOfTen(9),
        "T" => PowerOfTen(12),
        "P" => PowerOfTen(15),
        "E" => PowerOfTen(18),
        _ => {
            let power: i8 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
            PowerOfTen(power.into())
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn quantities_are_read_exactly() {
        let read =
            ["2", "500m", "1.5Gi", "1e3", "12k", "100n", "8Ei", "1x", ""].map(parse_thousandths);
        let expected = [2000, 500, 1_610_612_736_000, 1_000_000, 12_000_000, 1, u64::MAX].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&expected[..], &[None, None][..]));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn spellings_of_one_amount_agree(amount in 0..1u64 << 40, junk in "[-+0-9.eEKMimn]{0,50}") {
            let decimal = format!("{}.{:03}", amount / 1000, amount % 1000);
            prop_assert_eq!(parse_thousandths(&format!("{amount}m")), Some(amount));
            prop_assert_eq!(parse_thousandths(&format!("{amount}e-3")), Some(amount));
            prop_assert_eq!(parse_thousandths(&decimal), Some(amount));
            prop_assert_eq!(parse_thousandths(&format!("{junk}x")), None);
        }
    }
}
