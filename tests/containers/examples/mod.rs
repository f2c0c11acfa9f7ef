//! The examples, as their users run them.

mod bfs;
mod hex;
mod input;
mod kmers;
mod pagerank;

use std::io::Write;
use std::path::Path;
use std::process::{Output, Stdio};
use std::{fs, thread};

use crate::common::{example, is_in_lab, mpirun, text_of, time_limited};

/// So many ranks, of so many workers.
#[derive(Clone, Copy, Debug)]
struct Shape(usize, usize);

const SHAPES: [Shape; 3] = [Shape(1, 3), Shape(2, 2), Shape(5, 2)];
/// Needs no `mpirun`, and cuts even a tiny file in many places.
const ONE_RANK: Shape = Shape(1, 7);

impl Shape {
    fn run(self, name: &str, arguments: &[&str], input: &[u8]) -> Output {
        let mut command = if self.0 == 1 { time_limited(120, "env") } else { mpirun() };
        match self.0 {
            // The first spares Open MPI its search for networks, and the second its daemon.
            1 => command.args(["OMPI_MCA_pml=ob1", "OMPI_MCA_ess_singleton_isolated=1"]),
            ranks => command.args(["--bind-to", "none", "-n", &ranks.to_string(), "env"]),
        };
        command.args(is_in_lab().then_some("RANKWIRE_TRANSPORT=verbs"));
        command.arg(format!("RANKWIRE_WORKERS={}", self.1)).arg(example(name)).args(arguments);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A program that stops reading shows that in its output.
            scope.spawn(move || drop(stdin.write_all(input)));
            child.wait_with_output().unwrap()
        })
    }

    /// What the example prints before its last line, which has its speed.
    #[track_caller]
    fn answer(self, name: &str, arguments: &[&str]) -> String {
        answer_of(&self.run(name, arguments, b""))
    }

    #[track_caller]
    fn assert_refuses(self, name: &str, arguments: &[&str], complaint: &str) {
        let output = self.run(name, arguments, b"");
        let text = text_of(&output);
        assert_eq!(output.status.code(), Some(1), "{arguments:?}: {text}");
        assert_eq!(text.matches(complaint).count(), 1, "expected {complaint:?} once in:\n{text}");
    }
}

#[track_caller]
fn answer_of(output: &Output) -> String {
    assert!(output.status.success(), "{}", text_of(output));
    let text = String::from_utf8_lossy(&output.stdout);
    let (answer, speed) = text.trim_end().rsplit_once('\n').unwrap();
    assert!(speed.contains("/s "), "{text}");
    format!("{answer}\n")
}

/// Writes a file, and returns its path.
fn file(name: &str, content: impl AsRef<[u8]>) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("containers");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(name), content).unwrap();
    folder.join(name).to_str().unwrap().to_owned()
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub fn run_small_inputs_over_verbs() {
    bfs::assert_agrees_on_a_random_graph(Shape(2, 2), 300);
    kmers::assert_agrees_on_random_sequences(Shape(2, 2), 30, 11, false);
    hex::assert_finds_forced_wins(Shape(2, 2), 3, 2, 2);
    assert_fits_a_model(Shape(2, 2));
}

#[test]
fn each_example_has_help_and_refuses_a_bad_option() {
    for name in ["bfs", "kmers", "hex", "pagerank", "parameter_server"] {
        let help = ONE_RANK.run(name, &["--help"], b"");
        assert!(
            help.status.success() && text_of(&help).contains(&format!("mpirun -n RANKS {name}"))
        );
        assert_eq!(ONE_RANK.run(name, &["--seed", "x"], b"").status.code(), Some(2));
    }
}

fn assert_fits_a_model(shape: Shape) {
    let answer = shape.answer("parameter_server", &["--weights=7", "--batch=8", "--steps=150"]);
    let start =
        format!("{} pushes leave 7 weights with a relative error of ", 150 * shape.0 * shape.1);
    assert!(answer.strip_prefix(&start).unwrap().trim().parse::<f64>().unwrap() < 0.01, "{answer}");
}

#[test]
fn parameter_server_fits_its_model_or_fails() {
    SHAPES.into_iter().for_each(assert_fits_a_model);
    ONE_RANK.assert_refuses("parameter_server", &["--steps=1"], "the error is below 1%");
}
