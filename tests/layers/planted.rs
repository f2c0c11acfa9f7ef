//! Each check reports the violations that are planted in a small made-up repository, and no others.

use std::collections::BTreeMap;
use std::{fs, thread};

use crate::compiler::{self, scratch_folder, write};
use crate::source::Source;
use crate::{Check, graph, order, rules};

const TOUR: &str = "## One call, file by file\n| | File | Functions |\n| --- | --- | --- |\n";

/// Files that break no rule. Each source file is one line, so the first line planted in it is line 2.
const LAWFUL: &[(&str, &str)] = &[
    ("Cargo.toml", "\n[features]\ncuda = []\n[dependencies]\nfoldhash = '*'"),
    ("Cargo.lock", include_str!("../../Cargo.lock")),
    ("src/lib.rs", "pub use {call::State, worker::Worker};"),
    ("src/worker/mod.rs", "mod core; mod send; pub use self::core::Worker;"),
    ("src/worker/core.rs", "pub struct Worker(pub(super) Core); pub struct Core { id: u8 }"),
    ("src/worker/send.rs", "impl super::core::Worker { pub(crate) fn append(&self) {} }"),
    ("src/call/mod.rs", "mod state; mod unicast; pub use state::*;"),
    ("src/call/state.rs", "pub struct State;"),
    ("src/call/unicast.rs", "impl crate::Worker { pub fn send(&self) { self.append() } }"),
    ("src/lane/mod.rs", "mod outbox; mod pool; pub(crate) use outbox::Outbox;"),
    ("src/lane/outbox.rs", "pub struct Outbox(pub(in crate::lane) super::pool::Pool);"),
    ("src/lane/pool.rs", "#[doc = \"Worker\"] pub struct Pool; #[cfg(test)] use crate::Worker;"),
    ("src/platform.rs", "pub fn now() -> std::time::Instant { std::time::Instant::now() }"),
    ("src/exec.rs", "fn start() { crate::platform::now(); }"),
];

/// Writes the lawful repository with these lines added, in a folder named after the running test.
fn repository(planted: &[(&str, &str)]) -> Source {
    let mut files = BTreeMap::<String, String>::new();
    for (file, line) in LAWFUL.iter().chain(planted) {
        *files.entry((*file).to_owned()).or_default() += &format!("{line}\n");
    }
    for module in order::modules() {
        if !files.contains_key(&format!("src/{module}/mod.rs")) {
            files.entry(format!("src/{module}.rs")).or_default();
        }
        let declaration = match module {
            "gpu_transfer" => "#[cfg(feature = \"cuda\")] mod gpu_transfer;".to_owned(),
            _ => format!("mod {module};"),
        };
        *files.get_mut("src/lib.rs").unwrap() += &declaration;
    }
    let folder = scratch_folder().join(thread::current().name().unwrap().replace("::", "-"));
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    files.iter().for_each(|(file, text)| write(&folder.join(file), text));
    Source::read(&folder)
}

/// Asserts that there are as many violations as `expected` has entries, and that each is in one.
#[track_caller]
fn assert_violations(violations: &[String], expected: &[&str]) {
    let is_reported = |words: &&str| violations.iter().any(|violation| violation.contains(words));
    assert!(
        violations.len() == expected.len() && expected.iter().all(is_reported),
        "expected {expected:#?}, and found:\n{}",
        violations.join("\n"),
    );
}

/// Asserts that `check` accepts the lawful repository, and reports the planted lines as expected.
#[track_caller]
fn assert_reports(check: Check, planted: &[(&str, &str)], expected: &[&str]) {
    assert_violations(&check(&repository(&[])), &[]);
    assert_violations(&check(&repository(planted)), expected);
}

#[test]
fn an_unlisted_module_and_a_missing_one() {
    let check = graph::unlisted_and_missing_modules;
    let planted = [("src/lib.rs", "mod extra {}")];
    assert_reports(check, &planted, &["src/lib.rs:2: rule 1: the module `extra` has no layer"]);

    let folder = repository(&[]).repository;
    let root = fs::read_to_string(folder.join("src/lib.rs")).unwrap();
    write(&folder.join("src/lib.rs"), root.replace("mod rma;", ""));
    assert_violations(&check(&Source::read(&folder)), &["`rma` has a layer, but does not exist"]);
}

#[test]
fn upward_paths_and_calls() {
    for (line, target) in [
        ("use crate::call::State;", "call/state.rs"),
        ("use crate::{platform::now, State as Other};", "call/state.rs"),
        ("use super::super::call::*;", "call/state.rs"),
        ("use crate::call::{self};", "call/mod.rs"),
        ("fn f() { use crate::{State}; }", "call/state.rs"),
        ("fn f() { drop(vec![self::super::super::State]) }", "call/state.rs"),
        ("macro_rules! m { () => { $crate::State } }", "call/state.rs"),
        ("#[cfg(not(test))] use crate::State;", "call/state.rs"),
        ("#[cfg(any(test, unix))] use crate::State;", "call/state.rs"),
        ("impl Worker { fn f(&self) { self.send() } }", "call/unicast.rs"),
        ("impl Worker { fn f(&self) { Self::send(self) } }", "call/unicast.rs"),
        ("fn f(w: &Worker) { assert!(w.send::<u8>()) }", "call/unicast.rs"),
    ] {
        let planted = [("src/worker/send.rs", line)];
        let violations = graph::upward_edges(&repository(&planted));
        assert_violations(&violations, &[&format!("leads to src/{target}, which is not below")]);
        assert!(violations[0].starts_with("src/worker/send.rs:2: rule 1"), "{violations:?}");
    }
    let planted = [
        ("src/exec.rs", "use crate::lane::Outbox;"),
        ("src/lane/mod.rs", "pub use crate::State;"),
        ("src/call/mod.rs", "pub use crate::platform::now;"),
        ("src/sys.rs", "use crate::helper;"),
        ("src/lib.rs", "fn helper() {}"),
        ("src/memory.rs", "use crate::call::now;"),
        ("src/memory.rs", "#[cfg(all(test, unix))] mod tests { use crate::State; }"),
    ];
    let expected = ["src/exec.rs:2", "src/lane/mod.rs:2", "src/sys.rs:1", "src/memory.rs:1"];
    assert_reports(graph::upward_edges, &planted, &expected);
}

#[test]
fn circles() {
    let steps = "\n    src/lane/outbox.rs:1: `super::pool::Pool` leads to src/lane/pool.rs\
        \n    src/lane/pool.rs:2: `super::Outbox` leads to src/lane/outbox.rs";
    assert_reports(graph::circles, &[("src/lane/pool.rs", "use super::Outbox;")], &[steps]);

    let by_alias = [("src/lane/pool.rs", "use crate::lane as here; type A = here::Outbox;")];
    assert_reports(graph::circles, &by_alias, &["`here::Outbox` leads to src/lane/outbox.rs"]);

    let by_method = [("src/worker/core.rs", "impl Worker { fn f(&self) { self.append() } }")];
    assert_reports(graph::circles, &by_method, &["`self.append()` leads to src/worker/send.rs"]);

    let nested = [
        ("src/transport/mod.rs", "mod fabric; mod link; mod net;"),
        ("src/transport/fabric.rs", "use super::net::a::A;"),
        ("src/transport/link.rs", "use super::fabric::Fabric;"),
        ("src/transport/net/mod.rs", "mod a; mod b; mod c;"),
        ("src/transport/net/a.rs", "use super::b::B;"),
        ("src/transport/net/b.rs", "use super::a::A;"),
        ("src/transport/net/c.rs", "use crate::transport::link::Link;"),
        ("src/config.rs", "mod settings; struct Config(settings::Settings);"),
        ("src/config/settings.rs", "use super::Config;"),
    ];
    let expected = ["in src/transport/.", "in src/transport/net/.", "in src/config/."];
    assert_reports(graph::circles, &nested, &expected);
}

#[test]
fn code_in_a_mod_rs() {
    let planted = [("src/lane/mod.rs", "/// A limit.\nconst MAX: u8 = 1;\nmod m { fn f() {} }")];
    assert_reports(rules::code_in_mod_rs, &planted, &["src/lane/mod.rs:3", "src/lane/mod.rs:4"]);
}

#[test]
fn path_attributes() {
    let planted = [
        ("tests/a.rs", "#[path = \"../src/exec.rs\"] mod exec; #[path = \"b.rs\"] mod b;"),
        ("tests/b.rs", "mod m { #[cfg_attr(unix, path = \"../../src/exec.rs\")] mod exec; }"),
        ("src/bin/main.rs", "#[path = \"../exec.rs\"] mod exec;"),
        ("tests/c.rs", "const PROGRAM: &str = \"#[path = {:?}] mod exec;\";"),
    ];
    let expected = ["tests/a.rs:1", "tests/b.rs:1", "tests/c.rs:1", "src/bin/main.rs:1"];
    assert_reports(rules::path_attributes_into_src, &planted, &expected);
}

#[test]
fn worker_below_the_engine() {
    let planted = [("src/exec.rs", "struct Table<Worker>;"), ("src/log.rs", "m!(Worker);")];
    let expected = ["src/exec.rs:2: rule 2", "src/log.rs:1: rule 2"];
    assert_reports(rules::worker_named_below_the_engine, &planted, &expected);
}

#[test]
fn private_methods() {
    let planted = [("src/rma.rs", "impl Worker {\nfn a() {}\npub(crate) fn b() {}\nm!();\n}")];
    let expected = ["src/rma.rs:2: rule 3", "src/rma.rs:3: rule 3", "src/rma.rs:4: rule 3"];
    assert_reports(rules::private_methods_outside_the_engine, &planted, &expected);
}

#[test]
fn exposed_fields() {
    let planted = [
        ("src/worker/core.rs", "struct Core { pub(crate) a: u8, pub(in crate::worker) b: u8 }"),
        ("src/worker/send.rs", "struct Worker(pub u8);"),
        ("src/worker/mod.rs", "struct Worker(pub(super) u8);"),
    ];
    let expected = ["src/worker/core.rs:2", "src/worker/send.rs:2", "src/worker/mod.rs:2"];
    assert_reports(rules::exposed_engine_fields, &planted, &expected);

    let renamed = repository(&[]).repository;
    write(&renamed.join("src/worker/core.rs"), "pub struct Worker;");
    assert_violations(&rules::exposed_engine_fields(&Source::read(&renamed)), &["struct `Core`"]);
}

#[test]
fn cuda_in_the_engine() {
    let planted = [
        ("src/lane/mod.rs", "#[cfg(feature = \"cuda\")] mod gpu {}"),
        ("src/rma.rs", "#![cfg(feature = \"cuda\")]"),
        ("src/call/state.rs", "const HAS_GPU: bool = cfg!(feature = \"cuda\");"),
    ];
    let expected = ["src/lane/mod.rs:2", "src/rma.rs:1", "src/call/state.rs:2"];
    assert_reports(rules::cuda_in_the_engine, &planted, &expected);
}

#[test]
fn upward_calls_of_public_methods() {
    let planted = [
        ("src/worker/send.rs", "fn f(other: &crate::Worker) { other.send() }"),
        ("src/call/state.rs", "fn f(other: &crate::Worker) { other.put() }"),
        ("src/rma.rs", "impl crate::Worker { pub fn put(&self) { self.barrier() } }"),
        ("src/collective.rs", "impl crate::Worker { pub fn barrier(&self) {} }"),
    ];
    let expected = ["src/worker/send.rs:2", "src/call/state.rs:2", "src/rma.rs:1"];
    assert_reports(compiler::upward_calls, &planted, &expected);
}

#[test]
fn bypasses_of_the_platform() {
    let planted = [
        ("src/lane/pool.rs", "fn f() { std::time::Instant::now(); }"),
        ("src/exec.rs", "fn f() { crate::platform::now().elapsed(); }"),
        ("src/worker/send.rs", "use std::thread::sleep as nap; fn f() { nap(Default::default()) }"),
        ("src/rma.rs", "fn f() { std::thread::spawn(|| ()); }"),
        ("src/gpu_transfer.rs", "fn f() { std::thread::yield_now() }"),
        ("src/collective.rs", "fn f() { std::thread::park() }"),
        ("src/containers.rs", "fn f(_: std::collections::hash_map::RandomState) {}"),
        ("src/multicast.rs", "fn f(_: foldhash::fast::RandomState) {}"),
        ("src/call/state.rs", "fn f(_: std::collections::HashMap<u8, u8>) {}"),
        ("src/watch.rs", "fn f() { std::thread::park_timeout(Default::default()) }"),
        ("src/checkpoint.rs", "fn f(_: std::collections::HashSet<u8>) {}"),
    ];
    assert_reports(compiler::bypasses_of_the_platform, &planted, &planted.map(|(file, _)| file));
}

#[test]
fn errors_in_the_tour() {
    let check = |rows: &str, expected: &[&str]| {
        let page = format!("{TOUR}{rows}\n## Next\n| 1 | `elsewhere.rs` | `f` |");
        let source = repository(&[("docs/architecture.md", &page)]);
        assert_violations(&rules::errors_in_the_tour(&source), expected);
    };
    check("| 1 | `call/unicast.rs` | `send` | Calls `append`. |", &[]);
    check("", &["has no rows"]);
    check(
        "| 1 | `call/unicast.rs` | `send`, `append` |",
        &["md:4: src/call/unicast.rs defines no"],
    );
    check("| 1 | `exec.rs` | `start` |\n| 2 | `exec.rs` | start |", &["md:5: a row needs"]);

    let tour_of = |count| {
        let files = Vec::from_iter((0..count).map(|n| format!("src/exec/f{n}.rs")));
        let modules = String::from_iter((0..count).map(|n| format!("mod f{n};")));
        let rows = (0..2 * count).map(|n| format!("| {n} | `exec/f{}.rs` | `f` |\n", n / 2));
        let page = TOUR.to_owned() + &String::from_iter(rows);
        let mut planted = vec![("src/exec.rs", &*modules), ("docs/architecture.md", &*page)];
        planted.extend(files.iter().map(|file| (&**file, "fn f() {}")));
        rules::errors_in_the_tour(&repository(&planted))
    };
    assert_violations(&tour_of(10), &[]);
    assert_violations(&tour_of(11), &["at most 10 files"]);
}
