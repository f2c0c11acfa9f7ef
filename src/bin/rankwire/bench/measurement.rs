//! One result. The field names are those of `--json`, and stay for good.

use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Measurement {
    pub name: String,
    /// The payload's size, for a point of a sweep.
    pub bytes: Option<usize>,
    pub unit: &'static str,
    pub rankwire: Spread,
    pub peer: Option<Peer>,
    /// Ours over the peer's.
    pub ratio: Option<f64>,
}

#[derive(Clone, Serialize)]
pub struct Peer {
    pub name: String,
    #[serde(flatten)]
    pub spread: Spread,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    /// 99% of the samples are at least as good.
    pub p99: f64,
    pub samples: usize,
}

impl Spread {
    fn of(mut samples: Vec<f64>, unit: &str) -> Self {
        samples.sort_by(f64::total_cmp);
        let (len, tail) = (samples.len(), samples.len() / 100);
        let p99 = samples[if is_rate(unit) { tail } else { len - 1 - tail }];
        Self { median: samples[len / 2], p99, samples: len }
    }
}

pub fn is_rate(unit: &str) -> bool {
    unit.ends_with("/s")
}

impl Measurement {
    pub fn alone(name: &str, unit: &'static str, samples: Vec<f64>) -> Self {
        let rankwire = Spread::of(samples, unit);
        Self { name: name.to_owned(), bytes: None, unit, rankwire, peer: None, ratio: None }
    }

    /// The ratio is the median of those of each two samples that were taken together.
    pub fn paired(
        name: &str,
        unit: &'static str,
        peer: &str,
        [ours, theirs]: [Vec<f64>; 2],
    ) -> Self {
        let ratios = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        Self {
            peer: Some(Peer { name: peer.to_owned(), spread: Spread::of(theirs, unit) }),
            ratio: Some(Spread::of(ratios, unit).median),
            ..Self::alone(name, unit, ours)
        }
    }

    /// How many times as fast as the peer.
    pub fn speed_up(&self) -> Option<f64> {
        self.ratio.map(|ratio| if is_rate(self.unit) { ratio } else { 1.0 / ratio })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_the_slow_end_of_times_and_of_rates() {
        let samples =
            || [(1..=200).map(f64::from).collect(), (1..=200).map(|n| f64::from(4 * n)).collect()];
        let time = Measurement::paired("a", "ns", "b", samples());
        assert_eq!(
            (time.rankwire.median, time.rankwire.p99, time.speed_up()),
            (101.0, 198.0, Some(4.0))
        );
        let rate = Measurement::paired("a", "M/s", "b", samples());
        assert_eq!((rate.rankwire.p99, rate.speed_up()), (3.0, Some(0.25)));
    }
}
