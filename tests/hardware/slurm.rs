//! The manual's `srun` line, under a real Slurm. `launch/bench-slurm` is tested with the command.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rankwire::Config;

use crate::common::{Outcome, rerun_in_lab, text_of, time_limited};
use crate::harness::{run, traffic};

/// Runs the calling test again as the `program` of `line`, and returns false. Returns true in its tasks.
fn is_task_of(line: &str, options: &str) -> bool {
    let is_task = env::var_os("SLURM_PROCID").is_some();
    if !is_task {
        let mut lab =
            time_limited(300, Path::new(env!("CARGO_MANIFEST_DIR")).join("launch/slurm-in-lab"));
        let script = line.replace("program", r#""$@""#);
        lab.args(options.split_whitespace()).args(["--", "bash", "-c", &script, "bash"]);
        rerun_in_lab(lab, "SLURM WAS NOT TESTED");
    }
    is_task
}

#[test]
fn the_manuals_line_gives_each_worker_a_core_on_hosts_with_smt() -> Outcome {
    let manual = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cluster.md"))?;
    let line = manual.split_once("# Slurm\n").and_then(|(_, rest)| rest.split_once("\n```"));
    if is_task_of(line.expect("the manual has the line").0, "--nodes 4 --shape 2x16x2") {
        let job = Command::new("scontrol").args(["-d", "show", "job"]).output()?;
        assert!(text_of(&job).contains("CPU_IDs=0-63 "), "{}", text_of(&job));
        rankwire::run(Config::new(), |w| {
            assert_eq!((w.ranks(), w.workers()), (8, 15));
            traffic(w)
        })?;
    }
    Ok(())
}

/// Open MPI would abort without a plugin. Where it does not see the job, it does what other MPIs do.
#[test]
fn tasks_that_mpi_leaves_on_their_own_are_told_the_cure() -> Outcome {
    let line =
        "srun --mpi=none --nodes=2 env -u SLURM_NODELIST OMPI_MCA_ess_singleton_isolated=1 program";
    if is_task_of(line, "") {
        let log = run(Config::new(), traffic)?.0;
        let is_told = log.contains("started 2 tasks") && log.contains("--mpi=pmix");
        assert_eq!(is_told, env::var("SLURM_PROCID")? == "0");
    }
    Ok(())
}
