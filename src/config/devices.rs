//! The list in `RANKWIRE_DEVICE`, in the spellings of `UCX_NET_DEVICES` and `NCCL_IB_HCA`.

use std::fmt;

/// The ports that a rank may use, or those that it may not.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeviceList {
    /// The list as it was typed.
    text: String,
    excludes: bool,
    /// Whether a name must be whole, and not only the start of one.
    is_exact: bool,
    /// Each name, with its port if it has one.
    entries: Vec<(String, Option<u8>)>,
}

impl DeviceList {
    /// Parses a list. `all` gives `None`.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(None);
        }
        let (excludes, rest) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (is_exact, rest) = rest.strip_prefix('=').map_or((false, rest), |rest| (true, rest));
        let entry = |entry: &str| {
            let (name, port) = match entry.split_once(':') {
                Some((name, port)) => (name, Some(port.parse().ok().filter(|&port| port > 0)?)),
                None => (entry, None),
            };
            (!name.is_empty() && !name.contains(['^', '='])).then(|| (name.to_owned(), port))
        };
        let entries = rest.split([',', ' ']).filter(|entry| !entry.is_empty()).map(entry);
        match entries.collect::<Option<Vec<_>>>().filter(|entries| !entries.is_empty()) {
            Some(entries) => Ok(Some(Self { text: text.to_owned(), excludes, is_exact, entries })),
            None => {
                Err("all, or devices such as mlx5_0,mlx5_1:1, with ^ in front to leave them out"
                    .to_owned())
            }
        }
    }

    /// Whether the list asks for devices, and does not only leave some out.
    #[cfg(feature = "mpi")]
    pub fn demands_a_device(&self) -> bool {
        !self.excludes
    }

    /// Whether a port may be used on a host that has the devices `present`.
    ///
    /// A name that no device has stands for those that start with it, but never ends inside a number:
    /// `mlx5` is all of that driver, and `mlx5_1` is not `mlx5_10`.
    #[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
    pub fn allows(&self, device: &str, port: u8, present: &[&str]) -> bool {
        let is_digit = |c: char| c.is_ascii_digit();
        let stands_for_it = |name: &str| match device.strip_prefix(name) {
            None => false,
            Some("") => true,
            Some(_) if self.is_exact || present.contains(&name) => false,
            Some(rest) => !(name.ends_with(is_digit) && rest.starts_with(is_digit)),
        };
        let mut entries = self.entries.iter();
        entries.any(|(name, only)| stands_for_it(name) && only.is_none_or(|only| only == port))
            != self.excludes
    }
}

impl fmt::Display for DeviceList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_mean_what_users_of_ucx_and_nccl_expect() {
        let present = ["mlx5_0", "mlx5_1", "mlx5_10", "ibp1s0", "ibp1s0f1"];
        for (text, expected) in [
            ("mlx5_1", "mlx5_1"),
            ("mlx5_0:1, mlx5_10:1,mlx5_1:2", "mlx5_0 mlx5_10"),
            ("mlx5", "mlx5_0 mlx5_1 mlx5_10"),
            ("mlx5_", "mlx5_0 mlx5_1 mlx5_10"),
            ("ibp1s0", "ibp1s0"),
            ("=mlx5", ""),
            ("^mlx5_1,ibp", "mlx5_0 mlx5_10"),
            ("^=mlx5_0:1,ibp", "mlx5_1 mlx5_10 ibp1s0 ibp1s0f1"),
        ] {
            let list = DeviceList::parse(text).unwrap().unwrap();
            let allowed = present.into_iter().filter(|device| list.allows(device, 1, &present));
            assert_eq!(Vec::from_iter(allowed).join(" "), expected, "{text}");
        }
        assert_eq!(DeviceList::parse("ALL"), Ok(None));
        for text in ["^", ",", "mlx5_0:", "mlx5_0:0", "mlx5_0:x", ":1", "mlx5_0,^mlx5_1"] {
            assert!(DeviceList::parse(text).is_err(), "{text}");
        }
    }
}
