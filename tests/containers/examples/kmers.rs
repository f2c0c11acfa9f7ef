//! `kmers`, beside a sequential count.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fastrand::Rng;

use super::{ONE_RANK, SHAPES, Shape, answer_of, file};

const ALL: &str = "--top=1000000";

/// What `kmers` must print for these sequences.
fn sequential(sequences: &[impl AsRef<str>], k: usize, canonical: bool) -> String {
    let mut counts = BTreeMap::new();
    for sequence in sequences {
        let sequence = sequence.as_ref().to_uppercase().replace('U', "T");
        for kmer in sequence.as_bytes().windows(k) {
            let pair = |base| Some(b"TGCA"[b"ACGT".iter().position(|known| known == base)?]);
            if let Some(other) = kmer.iter().rev().map(pair).collect::<Option<Vec<_>>>() {
                let kmer = if canonical { other.min(kmer.to_vec()) } else { kmer.to_vec() };
                *counts.entry(String::from_utf8(kmer).unwrap()).or_insert(0) += 1;
            }
        }
    }
    let head = format!("{} {k}-mers, {} distinct\n", counts.values().sum::<u64>(), counts.len());
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.iter().fold(head, |text, (kmer, count)| text + &format!("{kmer}\t{count}\n"))
}

fn wrap(text: &str, width: usize) -> String {
    text.as_bytes().chunks(width).map(|line| String::from_utf8_lossy(line) + "\n").collect()
}

/// The same sequences as FASTA and as wrapped FASTQ, whose qualities look like records.
pub fn assert_agrees_on_random_sequences(shape: Shape, count: usize, k: usize, canonical: bool) {
    let mut random = Rng::with_seed(k as u64);
    let (mut sequences, mut fasta, mut fastq) = (Vec::new(), String::new(), String::new());
    for nth in 0..count {
        // One sequence spans several workers' shares.
        let len = if nth == count / 2 { 60 * count } else { random.usize(..120) };
        let letters = ["ACGTacgt".repeat(20), "NnRU".to_owned()].concat().into_bytes();
        let sequence: String =
            (0..len).map(|_| char::from(*random.choice(&letters).unwrap())).collect();
        let width = random.choice([3, 7, 60, 1000]).unwrap();
        let decoy = |(line, len): (usize, usize)| ["@", "A", "+", "I"][line % 4].repeat(len) + "\n";
        let lines = wrap(&sequence, width);
        let qualities: String = lines.lines().map(str::len).enumerate().map(decoy).collect();
        fasta += &format!(">{nth} ACGT\n{lines}");
        fastq += &format!("@{nth}\n{lines}+\n{qualities}");
        sequences.extend([sequence.clone(), sequence]);
    }
    let (fasta, fastq, k_option) =
        (file("random.fa", fasta), file("random.fq", fastq), format!("-k{k}"));
    let mut arguments = vec![&*fasta, &fastq, &k_option, ALL];
    arguments.extend(canonical.then_some("--canonical"));
    let answer = shape.answer("kmers", &arguments);
    assert!(answer == sequential(&sequences, k, canonical), "{shape:?} gave:\n{answer}");
}

#[test]
fn agrees_with_a_sequential_count() {
    let generated = |shape: Shape| shape.answer("kmers", &["--reads=500", ALL]);
    let alone = generated(Shape(1, 1));
    assert!(alone.lines().count() > 5000, "{alone}");
    for (shape, k) in SHAPES.into_iter().zip([5, 21, 32]) {
        assert_agrees_on_random_sequences(shape, 300, k, false);
        assert!(generated(shape) == alone, "{shape:?}");
    }
    for k in [1, 8, 32] {
        assert_agrees_on_random_sequences(ONE_RANK, 100, k, true);
    }
}

#[test]
fn reads_files_as_they_are_published() {
    let texts: [&[u8]; 7] = [
        b"\xef\xbb\xbf>one\r\nACGTAC\r\nGGNTTAC\r\n\r\n>two\r\nggtac",
        b"\n;old comment\n>caf\xe9\nACG TAC \n;another\nGG-UUAC*\n>empty\n>two\nG\nG\nT\nA\nC\n\n",
        b">one\nACGTACGGNTTAC\n\xef\xbb\xbf>two\nGGTAC\n",
        b"\xef\xbb\xbf@one\r\nACGTACGGNTTAC\r\n+one\r\n@@@@@@@@@@@@@\r\n@two\r\nGGTAC\r\n+\r\n+@+@+",
        b"@one\nACGTACGG.TTAC\n+\n>IIIIIIIIIIII\n\n@empty\n\n+\n\n@two\nggtac\n+\n#####\n\n",
        b"@one\nACGTACG\nGNTTAC\n+\n@IIIIII\n@IIIII\n@two\nGGTAC\n+\n;;;;;\n@empty\n\n+\n",
        b"",
    ];
    let sequences = ["ACGTACGGNTTAC", "GGTAC"];
    let paths: Vec<_> =
        (0..).zip(texts).map(|(nth, text)| file(&format!("{nth}.seq"), text)).collect();
    let arguments: Vec<_> = paths.iter().map(String::as_str).chain(["-k4", ALL]).collect();
    assert_eq!(ONE_RANK.answer("kmers", &arguments), sequential(&sequences.repeat(6), 4, false));
    for text in [texts[0], texts[3]] {
        let output = ONE_RANK.run("kmers", &["/dev/stdin", "-k4", ALL], text);
        assert_eq!(answer_of(&output), sequential(&sequences, 4, false));
    }
}

#[test]
fn names_the_first_malformed_line() {
    let (fasta, fastq) = (">r\nACGT\n".repeat(100), "@r\nACGT\n+\n@III\n".repeat(50));
    for (text, complaint) in [
        (format!("{fasta}AC7T\n{fasta}!\n"), "line 201: '7' in \"AC7T\" is no base"),
        (format!("{fasta}>p\nMKVLA\n"), "line 202: 'L' in \"MKVLA\" is no base: is this protein?"),
        (format!("{fastq}@r\nACGT\n+\nIIIII\n{fastq}"), "line 204: 4 bases have 5 qualities"),
        (format!("{fastq}@r\nACGT\n+\nIII\n{fastq}"), "line 205: 4 bases have 3 qualities"),
        (format!("{fastq}r\nACGT\n+\nIIII\n{fastq}!"), "line 201: a record starts with @"),
        (format!("{fastq}@r\nACGT\n{fastq}"), "line 203: '@' in \"@r\" is no base"),
        (format!("{fastq}@r\nACGT\n+\nII"), "line 204: the file ends inside a record"),
        ("\nACGT\n".to_owned(), "line 2: FASTA starts with > and FASTQ with @"),
        (">r\rACGT\r".to_owned(), "line 1: a carriage return"),
    ] {
        ONE_RANK.assert_refuses("kmers", &[&file("malformed.seq", text)], complaint);
    }
}
