//! Numbers, times and durations as traces and spreadsheets write them.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

/// Over 30,000 years, so that milliseconds since 1970 are caught.
const MAX_SECONDS: f64 = 1e12;

pub(super) fn text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

fn signed(text: &str) -> Result<f64, String> {
    let is_grouped = text.split_once(',').is_some_and(|(whole, rest)| {
        whole != "0" && rest.split([',', '.']).next().is_some_and(|group| group.len() == 3)
    });
    if is_grouped {
        return Err("a comma before three digits can mean thousands or a fraction; write it without, or with a point".into());
    }
    text.replace(',', ".")
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .ok_or("give a number".into())
}

pub(super) fn number(text: &str) -> Result<f64, String> {
    Some(signed(text)?)
        .filter(|number| (0.0..MAX_SECONDS).contains(number))
        .ok_or(format!("give a number from 0 to {MAX_SECONDS:e}"))
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    Some(number(text)?)
        .filter(|number| number.fract() == 0.0)
        .map(|number| number as usize)
        .ok_or("give a whole number".into())
}

pub(super) fn priority(text: &str) -> Result<i32, String> {
    let number = Some(signed(text)?).filter(|&number| f64::from(number as i32) == number);
    number.map(|number| number as i32).ok_or("give a whole number of 32 bits".into())
}

/// Seconds, or Slurm's `[days-]hours:minutes:seconds` and `minutes:seconds`.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    if !text.contains(':') {
        return number(text).map(Duration::from_secs_f64).map_err(|fix| {
            if text.contains(',') {
                fix
            } else {
                format!("{fix} of seconds, or hours:minutes:seconds")
            }
        });
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts = Vec::from_iter(clock.split(':'));
    let units: &[f64] =
        if parts.len() == 2 && !text.contains('-') { &[60.0, 1.0] } else { &[3600.0, 60.0, 1.0] };
    let seconds = parts
        .iter()
        .zip(units)
        .chain([(&days, &86_400.0)])
        .map(|(part, unit)| Ok(number(part)? * unit))
        .sum::<Result<f64, String>>();
    let seconds = seconds.ok().filter(|&seconds| parts.len() <= 3 && seconds < MAX_SECONDS);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give seconds, or [days-]hours:minutes:seconds".into())
}

/// Seconds, or a date and time since 1970. One without an offset counts as UTC.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    let dated = || {
        text.parse::<Timestamp>()
            .or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?))
            .ok()
    };
    let since_1970 = || dated()?.as_duration().try_into().ok();
    duration(text).or_else(|fix| match text.contains(['-', '/', ':']) {
        true => since_1970().ok_or("give seconds, or a time such as 2026-01-31T09:00:00".into()),
        false => Err(fix),
    })
}
