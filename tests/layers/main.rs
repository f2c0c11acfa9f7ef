//! The rules of the source's layout, which `docs/testing.md` lists.
//!
//! A check takes a repository and returns its violations. The tests here give it this repository,
//! and those in `planted` give it a made-up one that breaks the rule.

mod compiler;
mod graph;
#[allow(dead_code, reason = "nothing here starts mpirun")]
#[path = "../common/launch.rs"]
mod launch;
mod order;
mod planted;
mod rules;
mod source;
mod tokens;

use source::Source;

type Check = fn(&Source) -> Vec<String>;

#[track_caller]
fn assert_none(check: Check) {
    let violations = check(&Source::read(env!("CARGO_MANIFEST_DIR").as_ref()));
    assert!(violations.is_empty(), "\n{}\n", violations.join("\n"));
}

#[test]
fn every_module_has_a_layer() {
    assert_none(graph::unlisted_and_missing_modules);
}

#[test]
fn paths_and_calls_go_down() {
    assert_none(graph::upward_edges);
}

#[test]
fn no_folder_has_a_circle() {
    assert_none(graph::circles);
}

#[test]
fn a_mod_rs_holds_no_code() {
    assert_none(rules::code_in_mod_rs);
}

#[test]
fn no_path_attribute_leads_into_src() {
    assert_none(rules::path_attributes_into_src);
}

#[test]
fn worker_is_not_named_below_the_engine() {
    assert_none(rules::worker_named_below_the_engine);
}

#[test]
fn upper_layers_add_only_public_methods_to_worker() {
    assert_none(rules::private_methods_outside_the_engine);
}

#[test]
fn the_engines_fields_are_private_to_it() {
    assert_none(rules::exposed_engine_fields);
}

#[test]
fn the_engine_does_not_depend_on_cuda() {
    assert_none(rules::cuda_in_the_engine);
}

#[test]
fn lower_layers_compile_alone() {
    assert_none(compiler::upward_calls);
}

#[test]
fn time_and_threads_come_from_the_platform() {
    assert_none(compiler::bypasses_of_the_platform);
}

#[test]
fn the_tour_of_one_call_matches_the_source() {
    assert_none(rules::errors_in_the_tour);
}
