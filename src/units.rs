//! Parsers of counts, sizes, times and words, as people type them. An error says what was expected.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

/// Parses a whole number in `range`.
pub(crate) fn count<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: FromStr + PartialOrd + fmt::Display,
{
    let value = text.parse().ok().filter(|value| range.contains(value));
    value.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

/// Parses a whole number in `range` that may also be hexadecimal, such as `0x1f`.
pub(crate) fn code<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: FromStr + PartialOrd + fmt::Display,
{
    let hexadecimal = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let value = hexadecimal.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    count(&value.map_or_else(|| text.to_owned(), |value| value.to_string()), range)
}

/// Parses a number of bytes in `range`. Every multiple is binary: `64K`, `64kb` and `64 KiB` are
/// the same.
pub(crate) fn size(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let bytes = quantity(text).and_then(|(number, unit)| {
        let shift = match unit.as_str() {
            "" | "b" | "byte" | "bytes" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return None,
        };
        Some((number * (1u64 << shift) as f64) as usize)
    });
    bytes.filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        format!("a size from {} to {}, such as 64K", Size(*range.start()), Size(*range.end()))
    })
}

/// Parses a time of at least `min`. Times beyond a year count as a year, so that adding one to an
/// `Instant` cannot overflow.
pub(crate) fn time(text: &str, min: Duration) -> Result<Duration, String> {
    const YEAR_NANOS: f64 = 365.0 * 86_400e9;
    let time = quantity(text).and_then(|(number, unit)| {
        let nanos = match unit.as_str() {
            "" if number == 0.0 => 0.0,
            "ns" | "nsec" => 1.0,
            "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" | "msec" => 1e6,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
            "m" | "min" | "mins" | "minute" | "minutes" => 60e9,
            "h" | "hour" | "hours" => 3600e9,
            _ => return None,
        };
        Some(Duration::from_nanos((number * nanos).min(YEAR_NANOS).round() as u64))
    });
    time.filter(|time| *time >= min)
        .ok_or_else(|| format!("a time of at least {min:?} with its unit, such as 500us or 2s"))
}

/// Matches one of `words`, whatever the letter case, hyphens and underscores.
pub(crate) fn word<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let found = words.iter().find(|(word, _)| plain(word) == plain(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = words.iter().map(|&(word, _)| word).collect();
        format!("one of {}", names.join(", "))
    })
}

/// Parses `on`, `off` or one of their synonyms.
pub(crate) fn switch(text: &str) -> Result<bool, String> {
    let yes = ["on", "true", "yes", "1"].map(|word| (word, true));
    let no = ["off", "false", "no", "0"].map(|word| (word, false));
    word(text, &[yes, no].concat())
}

/// Splits a text into its number and its unit, in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    Some((number.parse().ok()?, unit.trim().to_lowercase()))
}

/// A number of bytes, which is displayed in the largest binary unit that fits.
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = ["bytes", "KiB", "MiB", "GiB", "TiB"];
        let power = (self.0.max(1).ilog2() as usize / 10).min(units.len() - 1);
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        write!(f, "{} {}", (value * 10.0).round() / 10.0, units[power])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["65536", "64K", "64kb", "64 KiB", "0.0625M", "65536 bytes"] {
            assert_eq!(size(text, 0..=usize::MAX), Ok(65536), "{text}");
        }
        for text in ["", "K", "-1", "64X", "1.2.3M", "1e3", "3K", "99999999999999999999T"] {
            assert!(size(text, 4096..=1 << 30).is_err(), "{text}");
        }
        assert_eq!(Size(1536).to_string(), "1.5 KiB");
    }

    #[test]
    fn times_need_a_unit() {
        for text in ["500us", "500 \u{b5}s", "0.5MS", "500000ns"] {
            assert_eq!(time(text, Duration::ZERO), Ok(Duration::from_micros(500)), "{text}");
        }
        assert_eq!(time("0", Duration::ZERO), Ok(Duration::ZERO));
        assert!(time("500", Duration::ZERO).is_err());
        assert!(time("1ns", Duration::from_micros(1)).is_err());
    }
}
