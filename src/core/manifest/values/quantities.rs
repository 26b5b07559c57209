//! Numbers, durations, sizes and percentages.

use std::{ops::RangeInclusive, time::Duration};

use super::{Numeric, scalar};
use crate::{
    base::Weight,
    yaml::{self, finding::ValueError},
};

/// Parses an integer that must be within `range`.
pub fn integer_in<T: TryFrom<i64>>(
    text: &str,
    range: RangeInclusive<i64>,
) -> Result<T, ValueError> {
    yaml::integer(text)
        .filter(|number| range.contains(number))
        .and_then(|number| number.try_into().ok())
        .ok_or_else(|| {
            let what = format!("a whole number from {} to {}", range.start(), range.end());
            ValueError::not(text, &what, "write plain digits, with no leading zero")
        })
}

fn number(
    text: &str,
    is_valid: fn(f64) -> bool,
    what: &str,
    example: &str,
) -> Result<f64, ValueError> {
    let number = yaml::float(text).filter(|number| is_valid(*number));
    number.ok_or_else(|| ValueError::not(text, what, format!("write it like `{example}`")))
}

fn duration(text: &str, min_millis: u64) -> Result<Duration, ValueError> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    // humantime reads `5M` as five months, which nobody means here, so reject it.
    let is_plausible = !text.contains('M')
        && text
            .split(|c: char| !c.is_ascii_digit())
            .all(|digits| digits.len() <= 11);
    let duration = (is_plausible && text.len() <= 40)
        .then(|| humantime::parse_duration(text).ok())
        .flatten();
    let duration = duration.ok_or_else(|| {
        ValueError::not(
            text,
            "a duration",
            "write a number and a unit, like `500ms`, `30s`, `10m` or `2h`",
        )
    })?;
    let minimum = Duration::from_millis(min_millis);
    if !(minimum..=YEAR).contains(&duration) || duration.subsec_nanos() % 1_000_000 != 0 {
        let hint = format!(
            "use whole milliseconds, from {} to 365d",
            humantime::format_duration(minimum)
        );
        return Err(ValueError::not(
            text,
            "a duration that can be used here",
            hint,
        ));
    }
    Ok(duration)
}

pub fn percentage(text: &str) -> Result<Weight, ValueError> {
    let percent = yaml::float(text.strip_suffix('%').unwrap_or(text).trim_end());
    let hundredths = percent
        .filter(|percent| (0.0..=100.0).contains(percent))
        .map(|percent| percent * 100.0);
    match hundredths {
        Some(exact) if (exact - exact.round()).abs() < 1e-9 => {
            Ok(Weight::from_hundredths(exact.round() as u32))
        }
        _ => Err(ValueError::not(
            text,
            "a percentage",
            "write a number from 0 to 100 in steps of 0.01, like `5`, `0.1` or `5%`",
        )),
    }
}

/// Parses a size such as `512MiB` into bytes. As in Docker, every unit is a power of 1024.
pub fn size(text: &str) -> Option<f64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text
        .strip_prefix(digits)
        .unwrap_or_default()
        .to_ascii_lowercase();
    let power = match unit.strip_suffix('b').unwrap_or(&unit) {
        "" => Some(0),
        "k" | "ki" => Some(1),
        "m" | "mi" => Some(2),
        "g" | "gi" => Some(3),
        "t" | "ti" => Some(4),
        _ => None,
    };
    yaml::float(digits.trim_end())
        .zip(power)
        .map(|(number, power)| number * 1024f64.powi(power))
}

fn memory(text: &str) -> Result<i64, ValueError> {
    const MIN_BYTES: f64 = (6 << 20) as f64;
    let bytes = size(text).filter(|bytes| (MIN_BYTES..1e16).contains(bytes));
    bytes.map(|bytes| bytes as i64).ok_or_else(|| {
        ValueError::not(
            text,
            "a size of at least 6MiB",
            "write it like `512MiB` or `2GiB`",
        )
    })
}

fn statuses(text: &str) -> Option<(u16, u16)> {
    let (first, last) = match (
        text.to_ascii_lowercase().strip_suffix("xx"),
        text.split_once('-'),
    ) {
        (Some(class), _) => {
            let first = u16::from(class.parse::<u8>().ok()?) * 100;
            (first, first + 99)
        }
        (None, Some((first, last))) => (first.trim().parse().ok()?, last.trim().parse().ok()?),
        (None, None) => (text.parse().ok()?, text.parse().ok()?),
    };
    (200 <= first && first <= last && last <= 599).then_some((first, last))
}

scalar!(Flag(bool) from String as bool, |text| {
    yaml::boolean(&text).ok_or_else(|| ValueError::not(&text, "true or false", "write `true` or `false`"))
});
scalar!(Port(u16) from String as u16, |text| integer_in(&text, 1..=65535));
scalar!(Replicas(u32) from String as u32, |text| integer_in(&text, 0..=256));
scalar!(Threshold(u32) from String as u32, |text| integer_in(&text, 1..=1000));
scalar!(Limit(u32) from String as u32, |text| integer_in(&text, 1..=1_000_000_000));
scalar!(Count(u32) from String as u32, |text| integer_in(&text, 0..=1_000_000_000));
scalar!(Status(u16) from String as u16, |text| integer_in(&text, 200..=599));
scalar!(FailureStatus(u16) from String as u16, |text| integer_in(&text, 400..=599));
scalar!(UlimitValue(i64) from String as Numeric, |text| {
    if text == "unlimited" { Ok(-1) } else { integer_in(&text, -1..=i64::MAX) }
});
scalar!(Delay(Duration) from String as Numeric, |text| duration(&text, 0));
scalar!(Timeout(Duration) from String as String, |text| duration(&text, 1));
scalar!(Interval(Duration) from String as String, |text| duration(&text, 10));
scalar!(Percent(Weight) from String as Numeric, |text| percentage(&text));
scalar!(Memory(i64) from String as Numeric, |text| memory(&text));
scalar!(Bound(f64) from String as f64, |text| number(&text, |_| true, "a number", "0.05"));
scalar!(Ratio(f64) from String as f64, |text| number(&text, |n| n >= 1.0, "a ratio of at least 1", "1.5"));
scalar!(Quantile(f64) from String as f64, |text| {
    number(&text, |n| n > 0.0 && n < 1.0, "a quantile between 0 and 1", "0.95")
});
scalar!(NanoCpus(i64) from String as Numeric, |text| {
    let cpus = number(&text, |n| (0.01..=4096.0).contains(&n), "a number of CPUs from 0.01 to 4096", "0.5")?;
    Ok((cpus * 1e9).round() as i64)
});
scalar!(StatusRange((u16, u16)) from String as Numeric, |text| {
    statuses(&text).ok_or_else(|| ValueError::not(&text, "a status from 200 to 599", "write `200`, `300-399` or `2xx`"))
});
