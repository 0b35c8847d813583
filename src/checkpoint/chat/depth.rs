//! Bounds on what the template engine walks by recursion, and would otherwise overflow the stack on.

/// Keeps a template that recurses, or a value nested in itself, well inside a thread's default stack.
pub(super) const MAX_DEPTH: usize = 150;
const MAX_TAG_PARTS: usize = 1000;

/// What is wrong with a source whose chains of `elif`s or of operators, which the parser nests, are too long.
pub(super) fn overlong_chain(source: &str) -> Option<String> {
    let tags = || source.split("{%").flat_map(|piece| piece.split("{{")).skip(1);
    let is_elif = |tag: &&str| tag.trim_start_matches(['-', '+']).trim_start().starts_with("elif");
    if tags().filter(is_elif).count() > MAX_DEPTH {
        return Some(format!("more than {MAX_DEPTH} `elif`s"));
    }
    tags().any(|tag| parts(tag) > MAX_TAG_PARTS).then(|| format!("a tag of more than {MAX_TAG_PARTS} words and signs"))
}

/// The words and signs in the tag that `text` starts inside. A string is one.
fn parts(text: &str) -> usize {
    let (mut count, mut quote, mut previous, mut symbols) = (0, None, ' ', text.chars());
    while let Some(symbol) = symbols.next() {
        match (quote, symbol) {
            (Some(_), '\\') => drop(symbols.next()),
            (Some(open), _) => quote = (symbol != open).then_some(open),
            (None, '}') if matches!(previous, '}' | '%') => break,
            (None, _) => {
                quote = matches!(symbol, '"' | '\'').then_some(symbol);
                let goes_on = symbol.is_alphanumeric() && previous.is_alphanumeric();
                count += usize::from(!goes_on && !symbol.is_whitespace());
            }
        }
        previous = symbol;
    }
    count
}
