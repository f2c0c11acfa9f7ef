//! `rankwire::testing` fails a test when it should.

use std::panic::{self, UnwindSafe};
use std::time::Duration;

use rankwire::testing::Job;

/// In a rank, the jobs before its own are skipped, and so make no complaint.
fn assert_complains(words: &[&str], job: impl FnOnce() + UnwindSafe) {
    let outcome = panic::catch_unwind(job);
    if std::env::var_os("RANKWIRE_TEST_JOB").is_none() {
        let complaint = outcome.unwrap_err().downcast::<String>().unwrap();
        assert!(words.iter().all(|word| complaint.contains(word)), "{complaint}");
    }
}

#[test]
fn a_job_that_goes_wrong_fails_its_test_with_the_ranks_output() {
    assert_complains(&["failed", "rank 1 was here"], || {
        Job::new(2).run(|w| if w.rank() == 1 { Err("rank 1 was here".into()) } else { Ok(()) });
    });
    assert_complains(&["time limit"], || {
        Job::new(2).time_limit(Duration::from_secs(1)).run(|w| Ok(w.wait_until(|| false)?));
    });
    assert_complains(&["should have failed"], || Job::new(1).expect_failure().run(|_| Ok(())));
    assert_complains(&["did not print \"hello\""], || {
        Job::new(1).expect_output("hello").run(|_| Ok(()))
    });
}

#[test]
fn a_job_that_no_rank_reaches_does_not_pass() {
    if std::env::var_os("RANKWIRE_TEST_JOB").is_none() {
        assert_complains(&["on 0 ranks"], || Job::new(2).run(|_| Ok(())));
    }
}
