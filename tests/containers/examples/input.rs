//! How `bfs`, `kmers` and `wordcount` open their input.

use std::process::Output;

use fastrand::Rng;

use super::{ONE_RANK, Shape, answer_of, file};
use crate::common::{example, is_open_mpi, mpirun, text_of, time_limited};

const PROGRAMS: [&str; 3] = ["bfs", "kmers", "wordcount"];

/// A text for this program that fills several buffers, even when it is packed.
fn sample(name: &str) -> Vec<u8> {
    sample_of(name, 10_000)
}

fn sample_of(name: &str, records: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(1);
    let record = |_| match name {
        "kmers" => {
            let bases: String = (0..30).map(|_| ['A', 'C', 'G', 'T'][random.usize(..4)]).collect();
            format!("@read\n{bases}\n+\n{}\n", "I".repeat(30))
        }
        _ => format!("{} {}\n", random.u32(..3000), random.u32(..3000)),
    };
    (0..records).map(record).collect::<String>().into_bytes()
}

/// `scratch` names a file that no other test uses.
fn gzip(scratch: &str, bytes: &[u8]) -> Vec<u8> {
    let output = time_limited(60, "gzip").args(["-nc", &file(scratch, bytes)]).output().unwrap();
    assert!(output.status.success(), "{}", text_of(&output));
    output.stdout
}

/// What the program prints, without its speed.
#[track_caller]
fn result_of(name: &str, output: Output) -> String {
    assert!(output.status.success(), "{}", text_of(&output));
    if name == "wordcount" { String::from_utf8(output.stdout).unwrap() } else { answer_of(&output) }
}

#[track_caller]
fn assert_refuses(name: &str, path: &str, complaint: &str) {
    let output = ONE_RANK.run(name, &[path], b"");
    let text = text_of(&output);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{name}: {text}");
    assert!(text.contains(complaint), "expected {complaint:?} in:\n{text}");
}

#[test]
fn gzip_gives_the_result_of_the_plain_file() {
    for name in PROGRAMS {
        let text = sample(name);
        let run = |shape: Shape, argument: &str, input: &[u8]| {
            result_of(name, shape.run(name, &[argument], input))
        };
        let expected = run(ONE_RANK, &file("plain.gz", &text), b"");
        let whole = gzip("packed", &text);
        // As bgzip writes it: members that end inside lines, and an empty one last.
        let members = text.chunks(30_001).chain([&[][..]]).flat_map(|part| gzip("packed", part));
        let members: Vec<_> = members.collect();
        assert!(run(ONE_RANK, &file("packed.txt", &whole), b"") == expected, "{name}");
        assert!(run(Shape(2, 2), &file("members.gz", &members), b"") == expected, "{name}");
        assert!(run(ONE_RANK, "-", &members) == expected, "{name}");
    }
}

#[test]
fn a_packed_matrix_is_known_by_its_name() {
    let path = file("bare.mtx.gz", gzip("bare", b"5 5 1\n1 2\n"));
    assert!(ONE_RANK.answer("bfs", &[&path]).starts_with("5 vertices, 1 edges"));
}

#[test]
fn gzip_that_is_cut_off_or_damaged_is_an_error() {
    for name in PROGRAMS {
        let whole = gzip("damaged", &sample(name));
        let (len, twice) = (whole.len(), whole.repeat(2));
        let flipped = |at: usize| {
            let mut bytes = twice.clone();
            bytes[at] ^= 0x55;
            bytes
        };
        let cut = [3, len / 2, len - 1].map(|len| whole[..len].to_vec());
        // In the first member's data and checksum, and in the second one's header.
        for bytes in cut.into_iter().chain([200, len / 2, len - 6, len].map(flipped)) {
            let complaint = "damaged.gz: its gzip data is cut off or damaged";
            assert_refuses(name, &file("damaged.gz", bytes), complaint);
        }
    }
}

#[test]
fn short_texts_and_those_that_start_like_zlib_data_are_plain() {
    for text in ["", "a", "a\n", "80 \n", "x^2\n", "BZ\n"] {
        let expected: String = text.split_whitespace().map(|word| format!("1\t{word}\n")).collect();
        for argument in [&*file("short.txt", text), "-"] {
            let output = ONE_RANK.run("wordcount", &[argument], text.as_bytes());
            assert_eq!(result_of("wordcount", output), expected);
        }
    }
}

#[test]
fn a_dash_is_standard_input() {
    for name in PROGRAMS {
        // MPICH's mpirun may end any job whose input does not fit into a pipe, which holds 64 KiB.
        let text = if is_open_mpi() { sample(name) } else { sample_of(name, 800) };
        let expected = result_of(name, ONE_RANK.run(name, &[&file("dash.txt", &text)], b""));
        assert!(result_of(name, Shape(2, 2).run(name, &["-"], &text)) == expected, "{name}");
    }
    let malformed = text_of(&ONE_RANK.run("bfs", &["-"], b"1 2\nx\n"));
    assert!(malformed.contains("standard input, line 2: "), "{malformed}");
}

#[test]
fn the_message_for_a_process_substitution_points_to_the_dash() {
    // The paths that bash and zsh give. MPI opens a descriptor 11 of its own.
    for (name, path) in [
        ("bfs", "/dev/fd/63"),
        ("kmers", "/proc/self/fd/11"),
        ("wordcount", "/dev/fd/63"),
        ("replicate", "/dev/fd/63"),
    ] {
        let output = mpirun().args(["-n", "2"]).arg(example(name)).arg(path).output().unwrap();
        let text = text_of(&output);
        assert!(!output.status.success() && text.contains("give - as the file"), "{text}");
    }
}

#[test]
fn an_error_in_reading_gives_its_cause() {
    for name in PROGRAMS {
        assert_refuses(name, "/usr", "cannot read /usr: Is a directory");
    }
}

#[test]
fn utf_16_is_refused_with_or_without_its_mark() {
    let encode = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    };
    for bytes in [
        encode("\u{feff}1 2\n", u16::to_le_bytes),
        encode("\u{feff}1 2\n", u16::to_be_bytes),
        encode("1 2\n", u16::to_le_bytes),
        gzip("wide", &encode("1 2\n", u16::to_be_bytes)),
    ] {
        let path = file("wide.txt", bytes);
        PROGRAMS.iter().for_each(|name| assert_refuses(name, &path, "is UTF-16"));
    }
}
