//! Finds paths and method calls in tokens, so that the insides of macros are read like other code.

use proc_macro2::{Delimiter, Ident, Spacing, TokenStream, TokenTree};

/// A path, or one leaf of a `use` tree. A glob's last segment is `*`.
#[derive(Clone)]
pub struct Path {
    pub segments: Vec<String>,
    /// The name after `as`.
    pub alias: Option<String>,
    pub line: usize,
}

/// Calls `visit` for each token, at any depth, with the tokens from it to the end of its group.
pub fn for_each(tokens: TokenStream, visit: &mut impl FnMut(&[TokenTree])) {
    let tokens = Vec::from_iter(tokens);
    for (index, token) in tokens.iter().enumerate() {
        visit(&tokens[index..]);
        if let TokenTree::Group(group) = token {
            for_each(group.stream(), visit);
        }
    }
}

pub fn line(token: &TokenTree) -> usize {
    token.span().start().line
}

pub fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}

/// The tokens after a leading `::`.
fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let [TokenTree::Punct(first), second, rest @ ..] = tokens else { return None };
    let is_joint = first.as_char() == ':' && first.spacing() == Spacing::Joint;
    (is_joint && is_punct(second, ':')).then_some(rest)
}

/// The string of a leading `key = "string"`.
pub fn value_of(key: &str, tokens: &[TokenTree]) -> Option<String> {
    let [name, equals, value, ..] = tokens else { return None };
    let value = (is_word(name, key) && is_punct(equals, '=')).then(|| value.clone())?;
    Some(syn::parse2::<syn::LitStr>(value.into()).ok()?.value())
}

/// The receiver and the method of a leading `receiver.method(..)`.
pub fn method_call(tokens: &[TokenTree]) -> Option<(&Ident, &Ident)> {
    let [TokenTree::Ident(receiver), dot, TokenTree::Ident(method), rest @ ..] = tokens else {
        return None;
    };
    let is_call = is_group(rest.first()?, Delimiter::Parenthesis) || after_colons(rest).is_some();
    (is_punct(dot, '.') && is_call).then_some((receiver, method))
}

fn is_group(token: &TokenTree, delimiter: Delimiter) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == delimiter)
}

/// Every path of several segments, and every leaf of a `use` tree. Visibilities are left out.
pub fn paths(tokens: TokenStream) -> Vec<Path> {
    let (tokens, mut found) = (Vec::from_iter(tokens), Vec::new());
    let mut rest = &tokens[..];
    while let [first, tail @ ..] = rest {
        rest = match (first, tail) {
            (_, [next, tail @ ..])
                if is_word(first, "pub") && is_group(next, Delimiter::Parenthesis) =>
            {
                tail
            }
            _ if is_word(first, "use") => read_tree(tail, Vec::new(), &mut found),
            (TokenTree::Ident(_), _) if after_colons(tail).is_some() => {
                read_tree(rest, Vec::new(), &mut found)
            }
            (TokenTree::Group(group), _) => {
                found.extend(paths(group.stream()));
                tail
            }
            _ => tail,
        };
    }
    found
}

/// Adds the leaves of the leading path or `use` tree to `found`, and returns the tokens after it.
fn read_tree<'a>(
    tokens: &'a [TokenTree],
    mut segments: Vec<String>,
    found: &mut Vec<Path>,
) -> &'a [TokenTree] {
    let [first, rest @ ..] = tokens else { return tokens };
    match first {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
            for branch in Vec::from_iter(group.stream()).split(|token| is_punct(token, ',')) {
                read_tree(branch, segments.clone(), found);
            }
            return rest;
        }
        TokenTree::Ident(name) if name == "self" && !segments.is_empty() => {}
        _ if matches!(first, TokenTree::Ident(_)) || is_punct(first, '*') => {
            segments.push(first.to_string());
            if let Some(rest) = after_colons(rest) {
                return read_tree(rest, segments, found);
            }
        }
        // Generic arguments or a macro's variable end the path.
        _ => {
            found.push(Path { segments, alias: None, line: line(first) });
            return tokens;
        }
    }
    let alias = match rest {
        [keyword, alias, ..] if is_word(keyword, "as") => Some(alias.to_string()),
        _ => None,
    };
    found.push(Path { segments, alias, line: line(first) });
    rest
}
