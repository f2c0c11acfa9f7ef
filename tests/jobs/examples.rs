//! The examples, as their users run them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Output;

use crate::common::{example, mpirun, text_of, time_limited};

fn run_example(name: &str, ranks: usize, arguments: &[PathBuf]) -> Output {
    mpirun().args(["-n", &ranks.to_string()]).arg(example(name)).args(arguments).output().unwrap()
}

fn stdout_of(output: Output) -> Vec<u8> {
    assert!(output.status.success(), "{}", text_of(&output));
    output.stdout
}

#[test]
fn hello_runs_with_and_without_mpirun() {
    let mut lines: Vec<_> = String::from_utf8(stdout_of(run_example("hello", 2, &[])))
        .unwrap()
        .lines()
        .map(str::to_owned)
        .collect();
    lines.sort();
    assert_eq!(lines, ["0 says hello", "1 says hello"]);
    assert_eq!(stdout_of(time_limited(60, example("hello")).output().unwrap()), b"0 says hello\n");
}

#[test]
fn inside_mpi_agrees_with_its_sequential_count() {
    assert_eq!(
        stdout_of(run_example("inside_mpi", 3, &[])),
        b"the Collatz sequences of 1 to 1000 take 59542 steps\n"
    );
}

#[test]
fn halo_agrees_with_its_sequential_run() {
    let arguments = ["40", "10"].map(PathBuf::from);
    assert!(
        stdout_of(run_example("halo", 4, &arguments))
            .starts_with(b"40 x 40 cells on 2 x 2 workers, 10 steps: equal")
    );
    assert!(
        stdout_of(run_example("halo", 3, &arguments))
            .starts_with(b"40 x 40 cells on 1 x 3 workers, 10 steps: equal")
    );
}

#[test]
fn sort_passes_its_own_check_and_shares_equal_keys_out() {
    let largest_share = |ranks, arguments: &str| -> u64 {
        let arguments = Vec::from_iter(arguments.split(' ').map(PathBuf::from));
        let line = String::from_utf8(stdout_of(run_example("sort", ranks, &arguments))).unwrap();
        line.split_whitespace().last().unwrap().parse().expect(&line)
    };
    for arguments in ["300000", "300000 --values 1", "300000 --values 5 --mpi"] {
        assert!((100_000..102_000).contains(&largest_share(3, arguments)), "{arguments}");
    }
    assert_eq!(largest_share(2, "0"), 0);
    assert!((1..=2).contains(&largest_share(3, "2")));
}

#[test]
fn replicate_gives_every_rank_the_file() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("replicate");
    for (len, size) in [(0, "0 B"), (70 << 20, "70.00 MiB")] {
        fs::write(&file, vec![3; len]).unwrap();
        let output =
            String::from_utf8(stdout_of(run_example("replicate", 3, std::slice::from_ref(&file))))
                .unwrap();
        assert!(
            output.starts_with(&format!("all 3 ranks have {size}, with the checksum")),
            "{output}"
        );
    }
    let output = run_example("replicate", 2, &["/no/such/file".into()]);
    assert!(!output.status.success() && text_of(&output).contains("cannot read /no/such/file"));
}

#[test]
fn replicate_sends_standard_input_and_leaves_gzip_packed() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("replicate.gz");
    let pack = time_limited(60, "gzip").arg("-c").arg("/usr/share/common-licenses/BSD").output();
    let packed = stdout_of(pack.unwrap());
    fs::write(&file, &packed).unwrap();
    let mut hasher = DefaultHasher::new();
    hasher.write(&packed);
    let expected = format!("with the checksum {:016x}", hasher.finish());
    for argument in [&file, Path::new("-")] {
        let mut command = mpirun();
        command.args(["-n", "2"]).arg(example("replicate")).arg(argument);
        let output = command.stdin(File::open(&file).unwrap()).output().unwrap();
        assert!(text_of(&output).contains(&expected), "{}", text_of(&output));
    }
}

fn assert_counts_agree(files: &[PathBuf]) {
    let mut counts = BTreeMap::new();
    for text in files.iter().map(|file| fs::read(file).unwrap()) {
        let words = text
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(&text)
            .split(|byte| matches!(byte, b' ' | 9..=13));
        words
            .filter(|word| !word.is_empty())
            .for_each(|word| *counts.entry(word.to_vec()).or_insert(0u64) += 1);
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let expected: Vec<u8> = counts
        .iter()
        .flat_map(|(word, count)| [format!("{count}\t").as_bytes(), word, b"\n"].concat())
        .collect();
    assert!(!expected.is_empty() && stdout_of(run_example("wordcount", 3, files)) == expected);
}

#[test]
fn wordcount_agrees_with_a_sequential_count() {
    let licences = fs::read_dir("/usr/share/common-licenses").unwrap();
    assert_counts_agree(&licences.map(|entry| entry.unwrap().path()).collect::<Vec<_>>());
}

#[test]
fn wordcount_takes_any_bytes_and_cuts_no_word_between_pieces() {
    const PIECE: usize = 1 << 20;
    let mut texts = vec![
        b"\xef\xbb\xbfone\r\ntwo\x0bthree\x0cone\t\xff\xfe caf\xe9 \xef\xbb\xbfone\rno-end"
            .to_vec(),
        b"\xef\xbb".to_vec(),
        b"\xef\xbb\xbf".to_vec(),
        Vec::new(),
        [&b"a "[..], &vec![b'x'; 2 * PIECE + 5], b" b"].concat(),
    ];
    texts.extend((0..6).map(|shift| [&vec![b'\n'; PIECE - shift][..], b"ab cd  ef"].concat()));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wordcount");
    fs::create_dir_all(&folder).unwrap();
    let files: Vec<_> = (0..texts.len()).map(|nth| folder.join(nth.to_string())).collect();
    files.iter().zip(&texts).for_each(|(file, text)| fs::write(file, text).unwrap());
    assert_counts_agree(&files);
}

#[test]
fn wordcount_names_a_file_that_it_cannot_read() {
    for file in ["/no/such/file", "/usr/share"] {
        let output = run_example("wordcount", 2, &[file.into()]);
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(
            text_of(&output).contains(&format!("cannot read {file}: ")),
            "{}",
            text_of(&output)
        );
    }
}

#[test]
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
fn examples_run_across_two_hosts() {
    crate::common::in_lab("--nodes 2", || {
        wordcount_agrees_with_a_sequential_count();
        halo_agrees_with_its_sequential_run();
    });
}
