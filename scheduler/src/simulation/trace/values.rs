//! Numbers, times and durations as traces and spreadsheets write them.
//!
//! Each error is the fix that completes "`gpus` is `x`; …".

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

/// The limit on any number. As seconds it is over 30,000 years, and yet it catches milliseconds
/// since 1970.
const NUMBER_LIMIT: f64 = 1e12;

/// Reads a number with a decimal point or a decimal comma.
fn signed_number(text: &str) -> Result<f64, String> {
    if has_ambiguous_comma(text) {
        let fix = "a comma before three digits can mean thousands or a fraction; \
                   write it without, or with a point";
        return Err(fix.into());
    }
    match text.replace(',', ".").parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err("give a number".into()),
    }
}

/// Whether the text is like `1,234`. In `0,125` the comma can only be a decimal one.
fn has_ambiguous_comma(text: &str) -> bool {
    let Some((whole, rest)) = text.split_once(',') else { return false };
    let next_group = rest.split([',', '.']).next().unwrap_or_default();
    whole != "0" && next_group.len() == 3
}

pub(super) fn number(text: &str) -> Result<f64, String> {
    let number = signed_number(text)?;
    if !(0.0..NUMBER_LIMIT).contains(&number) {
        return Err(format!("give a number from 0 to {NUMBER_LIMIT:e}"));
    }
    Ok(number)
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    let number = number(text)?;
    if number.fract() != 0.0 {
        return Err("give a whole number".into());
    }
    Ok(number as usize)
}

pub(super) fn priority(text: &str) -> Result<i32, String> {
    let number = signed_number(text)?;
    let priority = number as i32;
    if f64::from(priority) != number {
        return Err("give a whole number of 32 bits".into());
    }
    Ok(priority)
}

/// Seconds, or Slurm's `[days-]hours:minutes:seconds` and `minutes:seconds`.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    if text.contains(':') {
        return match clock_seconds(text) {
            Some(seconds) if seconds < NUMBER_LIMIT => Ok(Duration::from_secs_f64(seconds)),
            _ => Err("give seconds, or [days-]hours:minutes:seconds".into()),
        };
    }
    match number(text) {
        Ok(seconds) => Ok(Duration::from_secs_f64(seconds)),
        Err(fix) if text.contains(',') => Err(fix),
        Err(fix) => Err(format!("{fix} of seconds, or hours:minutes:seconds")),
    }
}

/// The seconds in one of Slurm's durations. After days, two fields are hours and minutes.
fn clock_seconds(text: &str) -> Option<f64> {
    let has_days = text.contains('-');
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields: Vec<&str> = clock.split(':').collect();
    let [hours, minutes, seconds] = match fields[..] {
        [hours, minutes, seconds] => [hours, minutes, seconds],
        [hours, minutes] if has_days => [hours, minutes, "0"],
        [minutes, seconds] => ["0", minutes, seconds],
        _ => return None,
    };
    let days = number(days).ok()?;
    let hours = number(hours).ok()?;
    let minutes = number(minutes).ok()?;
    let seconds = number(seconds).ok()?;
    Some(hours * 3600.0 + minutes * 60.0 + seconds + days * 86_400.0)
}

/// Seconds, or a date and time as the time since 1970. One without an offset counts as UTC.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    let as_duration = duration(text);
    let may_be_date = text.contains(['-', '/', ':']);
    if as_duration.is_ok() || !may_be_date {
        return as_duration;
    }
    since_1970(text).ok_or_else(|| "give seconds, or a time such as 2026-01-31T09:00:00".into())
}

fn since_1970(text: &str) -> Option<Duration> {
    let timestamp = match text.parse::<Timestamp>() {
        Ok(timestamp) => timestamp,
        Err(_) => Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok()?,
    };
    timestamp.as_duration().try_into().ok()
}
