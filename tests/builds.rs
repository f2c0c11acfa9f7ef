//! Programs that must not compile, and ways of linking that the table of handlers must survive.
//!
//! They are built by Cargo itself, as a user's crate is: the check on a handler's size fires only
//! in a full build.

mod common;

use std::path::Path;
use std::process::Command;

use common::package::{cargo, package, target_dir};
use common::{text_of, time_limited};

fn program(body: &str) -> String {
    format!(
        "#![allow(unused)]\nuse rankwire::*;\n\
         pub fn main() {{ run(Config::new().standalone(), |w| {{ {body}; Ok(()) }}).unwrap(); }}"
    )
}

#[test]
fn misuse_does_not_compile() {
    let cases = [
        (
            "let n = 1u8; w.send(0, move |_, ()| println!(\"{n}\"), ())",
            "a handler must capture nothing",
        ),
        (
            "let n = 1u8; w.send(0, |_, ()| println!(\"{n}\"), ())",
            "may outlive the current function",
        ),
        (
            "let f: fn(&Worker, u8) = |_, _| (); w.send::<u8, _>(0, f, 1)",
            "cannot be a function pointer",
        ),
        (
            "let n = 1u8; w.call_async(0, async move |_, ()| Ok(n), ())",
            "a handler must capture nothing",
        ),
        (
            "let n = 1u8; containers::Counter::new(w)?.update(w, 0u8, move |_, _, count, ()| *count = n.into(), ())",
            "pass the values as its argument",
        ),
        (
            "w.send(0, |_, ()| println!(\"{}\", w.id()), ())",
            "name the handler's first parameter `w`",
        ),
        ("w.send(0, |_, text| println!(\"{text}\"), \"hi\")", "Deserialize` is not general enough"),
        (
            "let kept = w.state(Vec::<&[u8]>::new())?; \
             kept.send(w, 0, |_, kept, ((), bytes)| kept.push(bytes), View((), &b\"x\"[..]))",
            "borrowed data escapes",
        ),
        ("w.send(0, |_, _| (), View((), &vec![1u8]))", "View(head, &vector[..])"),
        ("w.send(0, |_, _| (), std::time::Instant::now())", "an argument is an owned serde value"),
        (
            "w.send(0, |_, _| (), (1u8, w.buffer::<u8>(1)?))",
            "`Buffer<u8>: serde::Serialize` is not satisfied",
        ),
        ("let _ = w.buffer::<()>(1)", "need a size"),
        ("std::thread::scope(|s| { s.spawn(|| w.id()); })", "cannot be shared between threads"),
        (
            "let reply = w.call(0, |_, ()| (), ()); std::thread::spawn(move || reply.wait())",
            "cannot be sent between threads",
        ),
        (
            "let state = w.state(1)?; let leaked: &mut i32 = state.with(w, |value| value)",
            "lifetime may not live long enough",
        ),
    ];
    let build =
        |body| cargo(&package("misuse", "", &[("src/main.rs", &program(body))]), &["build"]);
    let control = build("w.send(0, |_, n: u8| println!(\"{n}\"), 1)");
    assert!(control.status.success(), "{}", text_of(&control));
    for (body, complaint) in cases {
        let output = build(body);
        let text = text_of(&output);
        assert!(!output.status.success() && text.contains(complaint), "{body}\n{text}");
        let first_error = text.split("\nerror").nth(1).unwrap();
        let points_at_the_program = first_error.contains("--> src/main.rs:3");
        assert!(points_at_the_program || complaint == "need a size", "{body}\n{text}");
    }
}

#[test]
fn every_method_that_takes_a_handler_refuses_captures() {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files =
        ["call", "containers", "multicast", "rma"].map(|it| sources.join(it).read_dir().unwrap());
    let texts =
        files.into_iter().flatten().map(|file| std::fs::read_to_string(file.unwrap().path()));
    let mut count = 0;
    for method in texts.collect::<Result<String, _>>().unwrap().split("\n    pub fn ").skip(1) {
        let (signature, body) = method.split_once('{').unwrap();
        if signature.contains("CapturesNothing") || signature.contains("Copy + Send") {
            assert!(body.trim_start().starts_with("refuse_captures!(F);"), "{signature}");
            count += 1;
        }
    }
    assert!(count > 30, "only {count} methods were found");
}

const CALLS: &str = "
    fn echo<T: Wire>(w: &Worker, value: T) -> T { w.call(0, |_, value: T| value, value).wait().unwrap() }
    println!(\"{} {}\", echo(w, 7u8), echo(w, String::from(\"calls\")))";

#[test]
fn handlers_work_with_lto_with_gnu_ld_and_in_a_cdylib() {
    let run =
        |program: &Path| assert_eq!(text_of(&Command::new(program).output().unwrap()), "7 calls\n");
    let binary = package("linked", "", &[("src/main.rs", &program(CALLS))]);
    for flags in [&["-Clto=fat", "-Copt-level=1"][..], &["-Clink-arg=-fuse-ld=bfd"], &[]] {
        let built = cargo(&binary, &[&["rustc", "--"], flags].concat());
        assert!(built.status.success(), "{}", text_of(&built));
        run(&target_dir().join("debug/linked"));
    }

    let exported = program(CALLS) + "#[unsafe(no_mangle)] pub extern \"C\" fn start() { main() }";
    let files = [
        ("src/lib.rs", exported.as_str()),
        ("host.c", "void start(void); int main(void) { start(); }"),
    ];
    let library = package("plugin", "[lib]\ncrate-type = ['cdylib']", &files);
    let built = cargo(&library, &["build"]);
    assert!(built.status.success(), "{}", text_of(&built));
    let mut link = Command::new("cc");
    link.current_dir(&library)
        .args(["host.c", "-o", "host"])
        .arg(target_dir().join("debug/libplugin.so"));
    assert!(link.status().unwrap().success());
    run(&library.join("host"));
}

#[test]
fn a_handler_in_another_rust_dylib_is_refused() {
    let main = program(CALLS).replace("use rankwire::*", "use middle::*");
    let middle = format!(
        "[package]\nname = 'middle'\nedition = '2024'\n[lib]\ncrate-type = ['dylib']\n\
         [dependencies]\nrankwire = {{ path = '{}', default-features = false }}",
        env!("CARGO_MANIFEST_DIR"),
    );
    let files = [
        ("middle/Cargo.toml", &*middle),
        ("middle/src/lib.rs", "pub use rankwire::*;"),
        ("src/main.rs", &main),
    ];
    let manifest = "middle = { path = 'middle' }";
    let output = cargo(&package("split", manifest, &files), &["run"]);
    assert!(
        !output.status.success() && text_of(&output).contains("different Rust dylibs"),
        "{}",
        text_of(&output)
    );
}

#[test]
fn a_program_that_cannot_unwind_prints_a_bodys_error() {
    let main = "fn main() {
        let _ = rankwire::run(rankwire::Config::new().standalone().workers(2), |w| -> Result<(), _> {
            if w.id() == 1 { Err(\"no input file\".into()) } else { loop { w.poll() } }
        });
    }";
    let package = package("aborting", "[profile.dev]\npanic = 'abort'", &[("src/main.rs", main)]);
    let built = cargo(&package, &["build"]);
    assert!(built.status.success(), "{}", text_of(&built));
    let output = time_limited(60, target_dir().join("debug/aborting")).output().unwrap();
    let text = text_of(&output);
    assert!(
        output.status.code() == Some(1) && text.contains("no input file"),
        "{}: {text}",
        output.status
    );
}
