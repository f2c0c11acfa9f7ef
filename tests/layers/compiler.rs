//! Rules 4 and 5, which the compiler checks on a copy of the source that lacks the upper layers.

use std::fs;
use std::path::{Path, PathBuf};

use quote::ToTokens;
use syn::Item;

use crate::launch::{text_of, time_limited};
use crate::order::is_between;
use crate::source::{Source, files_under};
use crate::tokens;

/// The limit for one run of Cargo, which may have to wait for another that checks the dependencies.
const TIME_LIMIT_SECONDS: u32 = 600;

const CLIPPY_TOML: &str = r#"
disallowed-methods = [
    "std::time::Instant::now",
    "std::time::Instant::elapsed",
    "std::thread::sleep",
    "std::thread::spawn",
    "std::thread::yield_now",
    "std::thread::park",
    "std::thread::park_timeout",
    "std::thread::Thread::unpark",
    "std::thread::JoinHandle::join",
]
disallowed-types = [
    "std::hash::RandomState",
    "foldhash::fast::RandomState",
    "std::collections::HashMap",
    "std::collections::HashSet",
    "std::sync::Condvar",
]
"#;

pub fn scratch_folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("layers")
}

pub fn write(file: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, contents).unwrap();
}

/// Rule 4: the lower layers compile alone, so they call no public method of an upper one.
pub fn upward_calls(source: &Source) -> Vec<String> {
    let check = |highest| {
        let rule = format!(
            "rule 4: the layers up to `{highest}` must compile without those above. \
             Move the item down, or its user up."
        );
        errors(&copy_up_to(source, highest), &["check"], &rule)
    };
    ["worker", "call", "rma"].into_iter().flat_map(check).collect()
}

/// Rule 5: `transport` and the layers from `lane` to `checkpoint` take time, threads, parking and hash
/// maps from `platform`.
pub fn bypasses_of_the_platform(source: &Source) -> Vec<String> {
    let package = copy_up_to(source, "checkpoint");
    write(&package.join("clippy.toml"), CLIPPY_TOML);
    let rule = "rule 5: a simulator must be able to replace this. \
        Take it from a function or a type alias of `platform`.";
    errors(&package, &["clippy", "--features=cuda"], rule)
}

/// Writes a package of the layers up to that of `highest`, and returns its folder.
fn copy_up_to(source: &Source, highest: &str) -> PathBuf {
    let name = source.repository.file_name().unwrap();
    let package = scratch_folder().join("copies").join(name).join(highest);
    if package.exists() {
        fs::remove_dir_all(&package).unwrap();
    }
    let read = |file: &Path| fs::read_to_string(source.repository.join(file)).unwrap();
    for file in files_under(&source.repository.join("src")) {
        if !file.starts_with("bin") {
            let file = Path::new("src").join(file);
            write(&package.join(&file), read(&file));
        }
    }
    write(&package.join("src/lib.rs"), crate_root(source, highest));
    write(&package.join("Cargo.toml"), manifest(&read("Cargo.toml".as_ref())));
    // Cargo prunes the lock file, which `--locked` would refuse, and keeps its versions.
    write(&package.join("Cargo.lock"), read("Cargo.lock".as_ref()));
    package
}

/// The library's features and dependencies, in a package of its own.
fn manifest(original: &str) -> String {
    let is_kept = |table: &&str| {
        let header = table.lines().next().unwrap_or_default();
        ["features]", "dependencies]"].contains(&header) || header.ends_with(".dependencies]")
    };
    let tables = original.split("\n[").filter(is_kept).flat_map(|table| ["\n[", table]);
    "[package]\nname = 'lower-layers'\nedition = '2024'\n[workspace]".to_owned()
        + &String::from_iter(tables)
}

/// A `lib.rs` with the modules up to the layer of `highest`, and the re-exports of their items.
fn crate_root(source: &Source, highest: &str) -> String {
    let is_kept = |module: &str| is_between(module, "error", highest);
    let mut lines = vec!["#![allow(warnings, clippy::all)]".to_owned()];
    for item in &source.root().items {
        match item {
            Item::Mod(module) if is_kept(&module.ident.to_string()) => {
                let name = module.ident.to_string();
                if name == "transport" || is_between(&name, "lane", "checkpoint") {
                    lines.push(
                        "#[forbid(clippy::disallowed_methods, clippy::disallowed_types)]".into(),
                    );
                }
                lines.push(item.to_token_stream().to_string());
            }
            Item::Use(import) => {
                let attributes = import.attrs.iter().map(ToTokens::to_token_stream);
                let attributes = proc_macro2::TokenStream::from_iter(attributes);
                for tokens::Path { segments, alias, .. } in tokens::paths(item.to_token_stream()) {
                    let owners = source.resolve(source.root(), &segments);
                    if owners.iter().all(|owner| is_kept(owner.top())) {
                        let alias = alias.map(|alias| format!(" as {alias}")).unwrap_or_default();
                        let path = segments.join("::");
                        lines.push(format!("{attributes} pub(crate) use {path}{alias};"));
                    }
                }
            }
            _ => {}
        }
    }
    lines.join("\n")
}

/// Runs Cargo, and returns each of the compiler's errors with `rule` after it.
fn errors(package: &Path, arguments: &[&str], rule: &str) -> Vec<String> {
    let output = time_limited(TIME_LIMIT_SECONDS, env!("CARGO"))
        .current_dir(package)
        .args(arguments)
        .args(["--offline", "--no-default-features", "--message-format=short", "--color=never"])
        .env("CARGO_TARGET_DIR", scratch_folder().join("target"))
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "0")
        .env("CLIPPY_CONF_DIR", package)
        .env_remove("RUSTFLAGS")
        .output()
        .unwrap();
    let text = text_of(&output);
    let errors = text.lines().filter(|line| line.starts_with("src/") && line.contains(": error"));
    let errors = Vec::from_iter(errors.map(|error| format!("{error}\n    {rule}")));
    assert!(
        output.status.success() || !errors.is_empty(),
        "cargo {arguments:?} in {} ended with {}:\n{text}",
        package.display(),
        output.status,
    );
    errors
}
