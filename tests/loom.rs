//! Builds the crate's unit tests on loom's primitives, and runs the models among them.

use std::process::Command;

/// Every module that has models.
const MODULES: [&str; 3] = ["sync::models", "transport::shm::models", "queue::models"];

/// The features of this build. With the same ones, the dependencies need not be built again.
const FEATURES: [(&str, bool); 4] = [
    ("cuda", cfg!(feature = "cuda")),
    ("mpi", cfg!(feature = "mpi")),
    ("verbs", cfg!(feature = "verbs")),
    ("verbs-dlopen", cfg!(feature = "verbs-dlopen")),
];

/// Runs `command`, which must succeed, and returns its standard output.
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout
}

/// Returns the path of the unit tests' executable.
fn build_models() -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["rustc", "--offline", "--package=rankwire", "--lib", "--profile=test"]);
    cargo.args(["--message-format=json-render-diagnostics", "--no-default-features"]);
    cargo.args(FEATURES.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("-F{name}")));
    // These flags reach only this crate. Optimising it would take longer than it saves the models.
    cargo.args(["--", "--cfg=loom", "-Copt-level=0"]);
    let executable = output_of(&mut cargo).lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(str::to_owned)
    });
    executable.expect("cargo names what it has built")
}

#[test]
fn all_models_hold() {
    let report = output_of(Command::new(build_models()).arg("::models::"));
    print!("{report}");
    for module in MODULES {
        let has_passed = |line: &str| line.contains(module) && line.ends_with(" ok");
        assert!(report.lines().any(has_passed), "no model of {module} ran");
    }
}
