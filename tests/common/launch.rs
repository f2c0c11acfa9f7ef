//! Starting programs that use MPI.

use std::ffi::OsStr;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

thread_local! {
    /// An Open MPI job that ends removes the folder in which another may be about to make its own.
    static FOLDER: TempDir = TempDir::with_prefix("ompi-").unwrap();
}

pub fn time_limited(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", &seconds.to_string()]).arg(program).stdin(Stdio::null());
    command.env("OMPI_MCA_orte_tmpdir_base", FOLDER.with(|folder| folder.path().to_owned()));
    command
}

pub fn mpirun_within(seconds: u32) -> Command {
    let allowances =
        ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"];
    let mut command = time_limited(seconds, "mpirun");
    command.envs(allowances.map(|name| (format!("OMPI_{name}"), "1")));
    command
}

pub fn text_of(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}
