//! Rule 1: paths and calls of `Worker`'s methods go down the layers, and form no circle in a folder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use quote::ToTokens;
use syn::{ImplItem, Item, ItemImpl, Type};

use crate::order::{self, layer};
use crate::source::{Module, Source, line_of};
use crate::tokens;

/// One use of an item of `to` by `from`.
struct Edge<'a> {
    from: &'a Module,
    to: &'a Module,
    line: usize,
    /// The path or the call, as it is written.
    text: String,
}

/// The item as an `impl` for `Worker`, inherent or of a trait.
pub fn as_worker_impl(item: &Item) -> Option<&ItemImpl> {
    let Item::Impl(item) = item else { return None };
    let Type::Path(implementor) = &*item.self_ty else { return None };
    (implementor.path.segments.last()?.ident == "Worker").then_some(item)
}

/// The modules that define each method of `Worker`.
fn worker_methods(source: &Source) -> BTreeMap<String, Vec<&Module>> {
    let mut methods = BTreeMap::<_, Vec<_>>::new();
    for module in &source.modules {
        for member in module.items.iter().filter_map(as_worker_impl).flat_map(|item| &item.items) {
            if let ImplItem::Fn(method) = member {
                methods.entry(method.sig.ident.to_string()).or_default().push(module);
            }
        }
    }
    methods
}

fn edges(source: &Source) -> Vec<Edge<'_>> {
    let (methods, mut edges) = (worker_methods(source), Vec::new());
    let owners = |method: &str| methods.get(method).cloned().unwrap_or_default();
    for from in source.modules.iter().filter(|module| !module.path.is_empty()) {
        let mut add = |targets: Vec<_>, line, text: String| {
            edges.extend(targets.into_iter().map(|to| Edge { from, to, line, text: text.clone() }));
        };
        for item in &from.items {
            let is_in_worker = as_worker_impl(item).is_some();
            for tokens::Path { segments, line, .. } in tokens::paths(item.to_token_stream()) {
                let mut targets = source.resolve(from, &segments);
                match &segments[..] {
                    [.., owner, method] if owner == "Worker" || is_in_worker && owner == "Self" => {
                        targets.extend(owners(method));
                    }
                    // Naming a layer is a use of it, even for an item that it only re-exports.
                    [root, top, ..] if root == "crate" && top != from.top() => {
                        targets.extend(source.module(&segments[1..2]));
                    }
                    _ => {}
                }
                add(targets, line, segments.join("::"));
            }
            tokens::for_each(item.to_token_stream(), &mut |rest| {
                if let Some((receiver, method)) = tokens::method_call(rest)
                    && (receiver == "w" || is_in_worker && receiver == "self")
                {
                    let text = format!("{receiver}.{method}()");
                    add(owners(&method.to_string()), tokens::line(&rest[2]), text);
                }
            });
        }
    }
    edges.retain(|edge| edge.from.file != edge.to.file);
    edges
}

pub fn unlisted_and_missing_modules(source: &Source) -> Vec<String> {
    let declared = source.root().items.iter().filter_map(|item| match item {
        Item::Mod(module) => Some((module.ident.to_string(), line_of(item))),
        _ => None,
    });
    let declared = BTreeMap::from_iter(declared);
    let unlisted = declared.iter().filter(|(name, _)| layer(name).is_none()).map(|(name, line)| {
        format!(
            "src/lib.rs:{line}: rule 1: the module `{name}` has no layer. \
             Give it one in tests/layers/order.rs."
        )
    });
    let missing = order::modules().filter(|&name| !declared.contains_key(name)).map(|name| {
        format!(
            "src/lib.rs:1: rule 1: the module `{name}` has a layer, but does not exist. \
             Declare it, or remove it from tests/layers/order.rs."
        )
    });
    unlisted.chain(missing).collect()
}

pub fn upward_edges(source: &Source) -> Vec<String> {
    let goes_up = |Edge { from, to, .. }: &Edge| match (layer(from.top()), layer(to.top())) {
        (Some(user), Some(used)) => from.top() != to.top() && used >= user,
        _ => to.path.is_empty(),
    };
    let mut reported = BTreeSet::new();
    let upward = edges(source).into_iter().filter(goes_up);
    upward
        .filter(|edge| reported.insert((&edge.from.file, edge.line, edge.to.top())))
        .map(|Edge { from, to, line, text }| {
            format!(
                "{}:{line}: rule 1: `{text}` leads to {}, which is not below `{}`. \
                 Move the item down, or its user up.",
                from.file,
                to.file,
                from.top(),
            )
        })
        .collect()
}

/// The first edge from each member of a folder to each other. A member is a file or a subfolder,
/// or, under the empty name, the file that declares them.
type Folder<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Edge<'a>>>;

pub fn circles(source: &Source) -> Vec<String> {
    let (edges, mut folders) = (edges(source), BTreeMap::<_, Folder>::new());
    for edge in &edges {
        let (from, to) = (&edge.from.file_module, &edge.to.file_module);
        let depth = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        let [user, used] = [from, to].map(|path| path.get(depth).map_or("", String::as_str));
        let is_re_export = user.is_empty() && edge.from.is_facade();
        if depth > 0 && !is_re_export {
            let folder = folders.entry(from[..depth].join("/")).or_default();
            folder.entry(user).or_default().entry(used).or_insert(edge);
        }
    }
    let mut found = Vec::new();
    for (name, folder) in &folders {
        let mut reported = BTreeSet::new();
        for &start in folder.keys() {
            let Some(circle) = shortest_circle(folder, start) else { continue };
            let steps = circle.iter().map(|Edge { from, to, line, text }| {
                format!("\n    {}:{line}: `{text}` leads to {}", from.file, to.file)
            });
            let steps = Vec::from_iter(steps);
            if reported.insert(BTreeSet::from_iter(steps.clone())) {
                found.push(format!(
                    "{}:{}: rule 1: there is a circle in src/{name}/. \
                     Move what its files share into a file below them.{}",
                    circle[0].from.file,
                    circle[0].line,
                    steps.concat(),
                ));
            }
        }
    }
    found
}

fn shortest_circle<'a>(folder: &Folder<'a>, start: &'a str) -> Option<Vec<&'a Edge<'a>>> {
    let (mut queue, mut seen) = (VecDeque::from([(start, Vec::new())]), BTreeSet::new());
    while let Some((member, steps)) = queue.pop_front() {
        for (&next, &edge) in folder.get(member).into_iter().flatten() {
            let steps = [&steps[..], &[edge]].concat();
            if next == start {
                return Some(steps);
            } else if seen.insert(next) {
                queue.push_back((next, steps));
            }
        }
    }
    None
}
