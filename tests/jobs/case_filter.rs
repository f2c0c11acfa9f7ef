//! `CASE=word` picks cases, and fails when it picks none of the whole test binary.

use rankwire::{Config, Worker};

use crate::common::suite::run_cases;
use crate::common::{Outcome, text_of, time_limited};

crate::cases![FIRST: apple, apricot];
crate::cases![SECOND: banana];

fn apple(_: &Worker) -> Outcome {
    Ok(())
}

use {apple as apricot, apple as banana};

#[test]
fn two_jobs_with_different_cases() -> Outcome {
    run_cases(Config::new().standalone().workers(1), &[FIRST])?;
    run_cases(Config::new().standalone().workers(1), &[SECOND])
}

#[test]
fn a_word_must_match_a_case_of_some_job() {
    let run = |word| {
        let mut test = time_limited(60, std::env::current_exe().unwrap());
        test.args(["two_jobs_with_different_cases", "--nocapture"]).env("CASE", word);
        let output = test.output().unwrap();
        (output.status.success(), text_of(&output))
    };
    for (word, expected) in [("ap", [true, true, false]), ("nan", [false, false, true])] {
        let (has_passed, text) = run(word);
        let has_run = ["apple ...", "apricot ...", "banana ..."].map(|line| text.contains(line));
        assert!(has_passed && has_run == expected, "CASE={word}:\n{text}");
    }
    let (has_passed, text) = run("cherry");
    assert!(!has_passed && text.contains("CASE=cherry matches no case"), "{text}");
}
