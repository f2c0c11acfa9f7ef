//! The strict layer itself: a program that breaks the contract of verbs must not pass under it.

use std::path::Path;
use std::process::Command;

use crate::common::{in_lab, is_in_lab, strict, text_of, time_limited};

#[test]
fn the_layer_catches_each_breach_of_the_contract() {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("breaches");
    if !is_in_lab() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hardware/breaches.c");
        let flags = ["-Wall", "-Wextra", "-Werror", source, "-libverbs", "-o"];
        let output = Command::new("cc").args(flags).arg(&program).output().unwrap();
        assert!(output.status.success(), "{}", text_of(&output));
    }
    in_lab("", || {
        for (breach, words) in [
            ("none", "the write has landed"),
            ("no-flush", "the write has not landed"),
            ("overrun", "is overrun"),
            ("early-reuse", "changed before its completion"),
            ("early-deregistration", "deregistered while a request uses it"),
            ("range", "outside its memory region"),
            ("key", "is not registered"),
            ("page", "another page"),
        ] {
            let mut command = time_limited(60, &program);
            command.arg(breach).env("STRICT_PROFILE", strict::profile_path("connectx-infiniband"));
            let text = text_of(&command.env("LD_PRELOAD", &*strict::LIBRARY).output().unwrap());
            assert!(text.contains(words), "{breach}: {text}");
        }
    });
}
