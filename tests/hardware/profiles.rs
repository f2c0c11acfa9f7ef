//! A short run under each profile: the workloads of `rankwire check`, with the default settings.

#[path = "../../src/bin/rankwire/check/workloads.rs"]
mod workloads;

use rankwire::{Config, Connect};

use crate::common::{Outcome, in_lab, strict};
use crate::harness::{job, play, run, run_rows};
use crate::rows;

rows![PROFILES: connectx_on_infiniband, connectx_on_roce, broadcom, unusable_devices];

/// The ranks that a rank calls, by how far ahead they lie.
fn steps(ranks: usize) -> impl Iterator<Item = usize> {
    0..ranks
}

fn check(profile: &str, connect: Connect, warning: &[&str]) -> Outcome {
    play(profile, "");
    let log = run(Config::new().connect(connect), |w| {
        for (name, workload) in workloads::ALL {
            assert_eq!(workload(w, 0)?, 0, "wrong results in {name}");
        }
        Ok(())
    })?;
    log.assert_over_verbs().assert_warns(warning);
    Ok(())
}

fn connectx_on_infiniband() -> Outcome {
    check("connectx-infiniband", Connect::FirstUse, &[])
}

fn connectx_on_roce() -> Outcome {
    check("connectx-roce", Connect::Auto, &["do not work together"])
}

fn broadcom() -> Outcome {
    check("broadcom", Connect::FirstUse, &["RANKWIRE_MTU=1024"])
}

fn unusable_devices() -> Outcome {
    check("unusable", Connect::Auto, &[])
}

/// Ranks 0 and 2 share a host.
#[test]
fn a_short_run_under_each_profile() {
    in_lab("--nodes 2 --numa 2", || run_rows(strict::under("broadcom", job(3)), &[PROFILES]));
}
