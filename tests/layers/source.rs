//! The library's modules, parsed and without their tests, and the resolution of paths among them.

use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Item, Meta, Token};

use crate::tokens;

/// A file, or an inline module.
pub struct Module {
    /// Its path from the crate's root.
    pub path: Vec<String>,
    /// The path of the module that is its whole file.
    pub file_module: Vec<String>,
    /// Its file, such as `src/lane/mod.rs`.
    pub file: String,
    /// The file's inner attributes. An inline module has none.
    pub attributes: Vec<Attribute>,
    /// Its items. A `mod` among them has no content: that is a `Module` of its own.
    pub items: Vec<Item>,
    imports: Vec<tokens::Path>,
}

impl Module {
    /// The top-level module that it is part of. The root's is the empty string.
    pub fn top(&self) -> &str {
        self.path.first().map_or("", String::as_str)
    }

    /// Whether it is in `lib.rs` or a `mod.rs`, whose re-exports a path is followed through.
    pub fn is_facade(&self) -> bool {
        self.file_module.is_empty() || self.file.ends_with("/mod.rs")
    }

    pub fn tokens(&self) -> TokenStream {
        let attributes = self.attributes.iter().map(ToTokens::to_token_stream);
        attributes.chain(self.items.iter().map(ToTokens::to_token_stream)).collect()
    }

    fn imports_named(&self, name: &str) -> impl Iterator<Item = &[String]> {
        let has_name = move |import: &&tokens::Path| {
            import.alias.as_ref().or(import.segments.last()).is_some_and(|own| own == name)
        };
        self.imports.iter().filter(has_name).map(|import| &import.segments[..])
    }

    fn defines(&self, name: &str) -> bool {
        self.items.iter().any(|item| match item {
            Item::Const(item) => item.ident == name,
            Item::Enum(item) => item.ident == name,
            Item::Fn(item) => item.sig.ident == name,
            Item::Mod(item) => item.ident == name,
            Item::Static(item) => item.ident == name,
            Item::Struct(item) => item.ident == name,
            Item::Trait(item) => item.ident == name,
            Item::Type(item) => item.ident == name,
            Item::Union(item) => item.ident == name,
            _ => false,
        })
    }
}

/// The library of one repository.
pub struct Source {
    pub repository: PathBuf,
    pub modules: Vec<Module>,
}

impl Source {
    pub fn read(repository: &Path) -> Self {
        let mut source = Self { repository: repository.to_owned(), modules: Vec::new() };
        source.add_file(Vec::new(), "src/lib.rs".to_owned());
        source
    }

    fn add_file(&mut self, path: Vec<String>, file: String) {
        let text = fs::read_to_string(self.repository.join(&file))
            .unwrap_or_else(|error| panic!("cannot read {file}: {error}"));
        let syn::File { attrs: attributes, items, .. } =
            syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {file}: {error}"));
        if !attributes.iter().any(is_cfg_test) {
            let file_module = path.clone();
            self.add(Module { path, file_module, file, attributes, items, imports: Vec::new() });
        }
    }

    fn add(&mut self, mut module: Module) {
        module.items.retain(|item| !is_for_tests(item));
        for item in &mut module.items {
            match item {
                Item::Use(item) => module.imports.extend(tokens::paths(item.to_token_stream())),
                Item::Impl(item) => item.items.retain(|item| !is_for_tests(item)),
                Item::Mod(item) => {
                    let path = [&module.path[..], &[item.ident.to_string()]].concat();
                    let stem = format!("src/{}", path.join("/"));
                    if let Some((_, items)) = item.content.take() {
                        let (file_module, file) = (module.file_module.clone(), module.file.clone());
                        let (attributes, imports) = (Vec::new(), Vec::new());
                        self.add(Module { path, file_module, file, attributes, items, imports });
                    } else if self.repository.join(format!("{stem}.rs")).exists() {
                        self.add_file(path, format!("{stem}.rs"));
                    } else {
                        self.add_file(path, format!("{stem}/mod.rs"));
                    }
                }
                _ => {}
            }
        }
        self.modules.push(module);
    }

    pub fn module(&self, path: &[String]) -> Option<&Module> {
        self.modules.iter().find(|module| module.path == path)
    }

    pub fn root(&self) -> &Module {
        self.module(&[]).unwrap()
    }

    /// The modules that define what `path` names when it is written in `from`. There are several
    /// for a glob, or for a name whose definition depends on a `cfg`.
    pub fn resolve<'a>(&'a self, from: &'a Module, path: &[String]) -> Vec<&'a Module> {
        self.follow(&from.file, from, path, 0)
    }

    fn follow<'a>(
        &'a self,
        origin: &str,
        here: &'a Module,
        path: &[String],
        imports_followed: usize,
    ) -> Vec<&'a Module> {
        let [name, rest @ ..] = path else { return vec![here] };
        assert!(imports_followed < 32, "{}: the imports of `{name}` form a circle", here.file);
        let enter = |module| self.follow(origin, module, rest, imports_followed);
        let import = |import: &[String], rest: &[String]| {
            self.follow(origin, here, &[import, rest].concat(), imports_followed + 1)
        };
        let is_transparent = here.is_facade() || here.file == origin;
        match name.as_str() {
            "crate" => return enter(self.root()),
            "self" => return enter(here),
            "super" => {
                let parent = here.path.split_last().and_then(|(_, parent)| self.module(parent));
                return parent.map(enter).unwrap_or_default();
            }
            "*" if here.is_facade() && here.file != origin => {
                let all = here.imports.iter().flat_map(|path| import(&path.segments, &[]));
                return all.collect();
            }
            _ => {}
        }

        let child = self.module(&[&here.path[..], &path[..1]].concat());
        let mut found = child.map(enter).unwrap_or_default();
        if is_transparent && (child.is_none() || rest.is_empty()) {
            // An import that starts with its own name, and no such module, is of another crate.
            let ours = here.imports_named(name).filter(|path| child.is_some() || path[0] != *name);
            found.extend(ours.flat_map(|path| import(path, rest)));
        }
        if child.is_some() || is_transparent && here.imports_named(name).next().is_some() {
            return found;
        }
        if here.is_facade() && !here.defines(name) {
            let is_of_this_crate = |glob: &&[String]| {
                ["crate", "self", "super"].contains(&&*glob[0]) || here.defines(&glob[0])
            };
            for glob in here.imports_named("*").filter(is_of_this_crate) {
                let owners = import(&glob[..glob.len() - 1], &[]).into_iter();
                let owners = owners.filter(|owner| {
                    owner.defines(name) || owner.imports_named(name).next().is_some()
                });
                found.extend(
                    owners.flat_map(|owner| self.follow(origin, owner, path, imports_followed + 1)),
                );
            }
            // What the root neither defines nor imports is the name of another crate.
            if !found.is_empty() || here.path.is_empty() {
                return found;
            }
        }
        vec![here]
    }
}

/// Whether an item is compiled only for tests.
fn is_for_tests(item: &impl ToTokens) -> bool {
    let attributes = |input: ParseStream| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    attributes.parse2(item.to_token_stream()).unwrap().iter().any(is_cfg_test)
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    fn implies_test(condition: &Meta) -> bool {
        let is = |name| condition.path().is_ident(name);
        let Meta::List(list) = condition else { return is("test") || is("doctest") };
        let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
        (is("cfg") || is("all")) && parts.is_ok_and(|parts| parts.iter().any(implies_test))
    }
    attribute.path().is_ident("cfg") && implies_test(&attribute.meta)
}

/// The line on which an item starts, after its attributes.
pub fn line_of(item: &impl ToTokens) -> usize {
    let tokens = Vec::from_iter(item.to_token_stream());
    let is_attribute =
        |pair: &&[TokenTree]| matches!(&pair[0], TokenTree::Punct(mark) if mark.as_char() == '#');
    tokens::line(&tokens[2 * tokens.chunks(2).take_while(is_attribute).count()])
}

/// The files in `folder` and below it, as paths from there. Git's and Cargo's own are left out.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        let is_foreign = name == Path::new(".git")
            || name == Path::new("target")
            || entry.path().join("CACHEDIR.TAG").exists();
        match entry.file_type().unwrap() {
            kind if kind.is_file() => files.push(name),
            kind if kind.is_dir() && !is_foreign => {
                files.extend(files_under(&entry.path()).iter().map(|file| name.join(file)));
            }
            _ => {}
        }
    }
    files.sort();
    files
}
