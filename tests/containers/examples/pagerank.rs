//! `pagerank`, which is killed and resumes.

use super::{ONE_RANK, Shape, answer_of};
use crate::common::text_of;

const WEB: [&str; 2] = ["--pages=3001", "--steps=12"];

/// The five best pages of the example's web, by the textbook's iteration in floating point.
fn sequential_answer(pages: usize, steps: usize) -> String {
    let mix = |number: u64| {
        let x = (0..2)
            .fold(number.wrapping_add(1), |x, _| (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        x ^ x >> 32
    };
    let mut scores = vec![1.0 / pages as f64; pages];
    for _ in 0..steps {
        let old = std::mem::replace(&mut scores, vec![0.15 / pages as f64; pages]);
        for (page, score) in old.into_iter().enumerate() {
            let mut random = fastrand::Rng::with_seed(mix(mix(1) ^ page as u64));
            let links = random.usize(1..17);
            for _ in 0..links {
                let bound = random.usize(1..=pages);
                scores[random.usize(..bound)] += 0.85 * score / links as f64;
            }
        }
    }
    let mut best = Vec::from_iter(scores.into_iter().enumerate());
    best.sort_by(|a, b| b.1.total_cmp(&a.1));
    best[..5]
        .iter()
        .map(|(page, score)| format!("page {page} has the score {score:.9}\n"))
        .collect()
}

#[test]
fn a_killed_job_resumes_on_other_ranks_with_the_same_answer() {
    let expected = ONE_RANK.answer("pagerank", &WEB);
    assert!(expected.starts_with(&sequential_answer(3001, 12)), "{expected}");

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
