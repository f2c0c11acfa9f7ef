//! `pagerank`, which is killed and resumes.

use super::{ONE_RANK, Shape, answer_of};
use crate::common::text_of;

const WEB: [&str; 2] = ["--pages=3001", "--steps=12"];

#[test]
fn a_killed_job_resumes_on_other_ranks_with_the_same_answer() {
    let expected = ONE_RANK.answer("pagerank", &WEB);
    // The links favour low pages.
    assert!(expected.starts_with("page 0 has the score 0.00"), "{expected}");
    assert_ne!(ONE_RANK.answer("pagerank", &[WEB[0], "--steps=11"]), expected);

    let folder = tempfile::tempdir().unwrap();
    let saving = [WEB[0], WEB[1], "--every=3", "--checkpoint", folder.path().to_str().unwrap()];
    let run = |shape: Shape, more: &[&str]| shape.run("pagerank", &[&saving, more].concat(), b"");
    let killed = run(Shape(2, 2), &["--kill-after=7"]);
    assert!(
        !killed.status.success() && !text_of(&killed).contains("digest"),
        "{}",
        text_of(&killed)
    );
    let resumed = run(Shape(5, 1), &[]);
    assert!(text_of(&resumed).contains("resuming after step 6"), "{}", text_of(&resumed));
    assert_eq!(answer_of(&resumed), expected);

    ONE_RANK.assert_refuses(
        "pagerank",
        &[&saving[..], &["--seed=2"]].concat(),
        "--pages 3001 --seed 1",
    );
    std::fs::write(folder.path().join("rankwire-manifest"), "text").unwrap();
    ONE_RANK.assert_refuses("pagerank", &saving, "rankwire-manifest is not the manifest");
}
