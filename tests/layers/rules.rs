//! The checks that need no graph and no compiler.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{ImplItem, Item, Visibility};

use crate::graph::as_worker_impl;
use crate::order::is_between;
use crate::source::{Module, Source, files_under, line_of};
use crate::tokens;

const ARCHITECTURE: &str = "docs/architecture.md";
const TOUR_HEADING: &str = "## One call, file by file";
const MAX_TOUR_FILES: usize = 10;

pub fn code_in_mod_rs(source: &Source) -> Vec<String> {
    let mut found = Vec::new();
    for module in source.modules.iter().filter(|module| module.file.ends_with("/mod.rs")) {
        let code = module.items.iter().filter(|item| !matches!(item, Item::Mod(_) | Item::Use(_)));
        found.extend(code.map(|item| {
            format!(
                "{}:{}: rule 1: a mod.rs holds only docs, attributes, `mod` and `use`. \
                 Move this item to a file of the folder.",
                module.file,
                line_of(item),
            )
        }));
    }
    found
}

pub fn path_attributes_into_src(source: &Source) -> Vec<String> {
    let repository = source.repository.canonicalize().unwrap();
    let is_library = |file: &Path| {
        file.starts_with(repository.join("src")) && !file.starts_with(repository.join("src/bin"))
    };
    let mut found = Vec::new();
    for name in files_under(&repository) {
        let file = repository.join(&name);
        if file.extension().is_none_or(|extension| extension != "rs") || is_library(&file) {
            continue;
        }
        let text: TokenStream = fs::read_to_string(&file).unwrap().parse().unwrap();
        tokens::for_each(text, &mut |rest| {
            if let TokenTree::Literal(text) = &rest[0]
                && text.to_string().contains("#[path =")
                && !name.starts_with("tests/layers")
            {
                found.push(format!(
                    "{}:{}: rule 1: a #[path] in generated code may lead into src/. \
                     Let the generated package depend on the library.",
                    name.display(),
                    tokens::line(&rest[0]),
                ));
            }
            let TokenTree::Group(attribute) = &rest[0] else { return };
            if attribute.delimiter() != Delimiter::Bracket {
                return;
            }
            tokens::for_each(attribute.stream(), &mut |rest| {
                let Some(path) = tokens::value_of("path", rest) else { return };
                // In an inline module, the path starts from a folder that need not exist.
                let leads_in = match file.with_file_name(&path).canonicalize() {
                    Ok(target) => is_library(&target),
                    Err(_) => path.contains("src/"),
                };
                if leads_in {
                    found.push(format!(
                        "{}:{}: rule 1: a #[path] leads to {path}. \
                         Export what is needed from `rankwire::internals`.",
                        name.display(),
                        tokens::line(&rest[0]),
                    ));
                }
            });
        });
    }
    found
}

/// Reports each place where `matches` accepts the tokens, in the layers from `lowest` to `highest`.
fn forbid(
    source: &Source,
    [lowest, highest]: [&str; 2],
    matches: impl Fn(&[TokenTree]) -> bool,
    complaint: &str,
) -> Vec<String> {
    let mut found = Vec::new();
    for module in source.modules.iter().filter(|module| is_between(module.top(), lowest, highest)) {
        tokens::for_each(module.tokens(), &mut |rest| {
            if matches(rest) {
                found.push(format!("{}:{}: {complaint}", module.file, tokens::line(&rest[0])));
            }
        });
    }
    found
}

pub fn worker_named_below_the_engine(source: &Source) -> Vec<String> {
    let complaint = "rule 2: `Worker` is named below `worker`. \
        Take a type parameter or a closure, or move this code up.";
    forbid(source, ["error", "lane"], |rest| tokens::is_word(&rest[0], "Worker"), complaint)
}

pub fn cuda_in_the_engine(source: &Source) -> Vec<String> {
    let complaint = "rule 3: the layers from `lane` to `rma` do not depend on the feature `cuda`. \
        Move this code to `gpu_transfer`.";
    let is_cuda = |rest: &[_]| tokens::value_of("feature", rest).as_deref() == Some("cuda");
    forbid(source, ["lane", "rma"], is_cuda, complaint)
}

pub fn private_methods_outside_the_engine(source: &Source) -> Vec<String> {
    let is_public = |item: &ImplItem| match item {
        ImplItem::Fn(method) => matches!(method.vis, Visibility::Public(_)),
        _ => false,
    };
    let mut found = Vec::new();
    for module in source.modules.iter().filter(|module| module.top() != "worker") {
        let impls = module.items.iter().filter_map(as_worker_impl);
        let members = impls.filter(|item| item.trait_.is_none()).flat_map(|item| &item.items);
        found.extend(members.filter(|member| !is_public(member)).map(|member| {
            format!(
                "{}:{}: rule 3: outside `worker`, an `impl Worker` holds only `pub fn`s. \
                 Make this a free function.",
                module.file,
                line_of(member),
            )
        }));
    }
    found
}

pub fn exposed_engine_fields(source: &Source) -> Vec<String> {
    let is_private = |module: &Module, visibility: &Visibility| match visibility {
        Visibility::Inherited => true,
        Visibility::Public(_) => false,
        Visibility::Restricted(scope) => match scope.path.to_token_stream().to_string().as_str() {
            "super" => module.path.len() > 1,
            path => path == "self" || path == "crate :: worker",
        },
    };
    let (mut found, mut unseen) = (Vec::new(), BTreeSet::from(["Core", "Worker"]));
    for module in source.modules.iter().filter(|module| module.top() == "worker") {
        for item in &module.items {
            let Item::Struct(item) = item else { continue };
            if item.ident != "Core" && item.ident != "Worker" {
                continue;
            }
            unseen.remove(item.ident.to_string().as_str());
            let exposed = item.fields.iter().filter(|field| !is_private(module, &field.vis));
            found.extend(exposed.map(|field| {
                format!(
                    "{}:{}: rule 3: a field of `{}` is visible outside `worker`. \
                     Make it `pub(super)`, and give the upper layers a method.",
                    module.file,
                    line_of(field),
                    item.ident,
                )
            }));
        }
    }
    found.extend(unseen.iter().map(|name| {
        format!(
            "src/worker/mod.rs:1: rule 3: `worker` has no struct `{name}`. \
             Give its new name to tests/layers/rules.rs."
        )
    }));
    found
}

/// Checks the table in which the architecture's page follows one call through the source.
pub fn errors_in_the_tour(source: &Source) -> Vec<String> {
    let page = fs::read_to_string(source.repository.join(ARCHITECTURE)).unwrap();
    let section = page.lines().zip(1..).skip_while(|(text, _)| *text != TOUR_HEADING).skip(1);
    let quoted = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(str::to_owned));
    let (mut found, mut files) = (Vec::new(), BTreeSet::new());
    for (text, line) in section.take_while(|(text, _)| !text.starts_with("## ")) {
        let cells = Vec::from_iter(text.split('|').map(str::trim));
        if !matches!(cells[..], ["", number, ..] if number.parse::<u32>().is_ok()) {
            continue;
        }
        let mut report = |complaint| found.push(format!("{ARCHITECTURE}:{line}: {complaint}"));
        let [file, functions] = [2, 3].map(|column| quoted(cells.get(column).unwrap_or(&"")));
        let ([file], [_, ..]) = (&file[..], &functions[..]) else {
            report("a row needs one file, then its functions. Put them in backticks.".to_owned());
            continue;
        };
        if files.insert(file.clone()) && files.len() == MAX_TOUR_FILES + 1 {
            report(format!("a call crosses at most {MAX_TOUR_FILES} files. Shorten its path."));
        }
        let defined = functions_of(source, &format!("src/{file}"));
        for function in functions {
            if !defined.contains(function.rsplit("::").next().unwrap()) {
                report(format!("src/{file} defines no function `{function}`. Correct the row."));
            }
        }
    }
    if files.is_empty() {
        found.push(format!("{ARCHITECTURE}:1: `{TOUR_HEADING}` has no rows. Restore its table."));
    }
    found
}

fn functions_of(source: &Source, file: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for module in source.modules.iter().filter(|module| module.file == file) {
        tokens::for_each(module.tokens(), &mut |rest| {
            if let [keyword, TokenTree::Ident(name), ..] = rest
                && tokens::is_word(keyword, "fn")
            {
                names.insert(name.to_string());
            }
        });
    }
    names
}
