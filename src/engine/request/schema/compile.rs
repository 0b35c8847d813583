//! From a tokenizer and a schema to llguidance's matcher.

use std::sync::Arc;
use std::{fmt, thread};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::grammar;
use crate::checkpoint::Tokenizer;
use crate::engine::request::Format;
use crate::reply::{self, END_THINK, THINK};
use crate::{Error, Result};

/// llguidance recurses over a schema, even once for each property, and a caller's stack may be small.
const COMPILER_STACK_BYTES: usize = 128 << 20;
const MAX_CAUSE_CHARS: usize = 300;

/// A model's tokens, in a trie.
pub(super) struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The tokens that open and close a thinking block.
    pub thinking_tags: Option<[u32; 2]>,
    /// One past the logits. It stands for all of a request's stop tokens, which can be none.
    pub end: u32,
    factory: ParserFactory,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, width: usize) -> std::result::Result<Self, String> {
        let end = width as u32;
        // A token without bytes is in no mask. The byte that marks llguidance's special tokens is in no UTF-8.
        let is_shown = |id| !tokenizer.is_special(id) || reply::is_tag(tokenizer.token_bytes(id));
        let is_text = |id| is_shown(id) && !tokenizer.token_bytes(id).contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        let mut words: Vec<Vec<u8>> =
            (0..end).map(|id| if is_text(id) { tokenizer.token_bytes(id).into() } else { Vec::new() }).collect();
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));

        let mut factory = ParserFactory::new_simple(&tokens).map_err(cause)?;
        // Both would repeat the schema and the output, in logs and in errors.
        factory.quiet().limits_mut().verbose_errors = false;
        let find = |tag: &str| (0..end).find(|&id| words[id as usize] == tag.as_bytes());
        let thinking_tags = find(THINK).zip(find(END_THINK)).map(Into::into);
        Ok(Self { tokenizer: tokenizer.clone(), thinking_tags, end, factory })
    }

    /// Empty for a token that must not be sampled as text.
    pub fn text(&self, id: u32) -> &[u8] {
        self.factory.tok_env().tok_trie().token(id)
    }

    pub fn compile(&self, format: &Format) -> Result<Matcher> {
        let what = match format {
            Format::Regex(_) => "regular expression",
            Format::Choice(_) => "list of choices",
            Format::Json(_) | Format::CallsOr { .. } => "JSON schema",
        };
        let unusable = |problem: String| Error::InvalidInput(format!("the {what} cannot be used: {problem}"));
        let grammar = grammar::of(format).map_err(unusable)?;

        let compile = || {
            let parser = self.factory.create_parser(grammar);
            let mut matcher = Matcher::new(Ok(parser.map_err(cause)?));
            // Some schemas that no value fits, or that are too costly, show it only here.
            matcher.compute_mask().map_err(cause)?;
            Ok(matcher)
        };
        let compiled = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let thread = thread.map_err(|cause| Error::Thread { cause })?;
            Ok::<_, Error>(thread.join().unwrap_or_else(|_| Err("its compiler panicked".to_owned())))
        });
        compiled?.map_err(|cause| unusable(format!("{cause}; correct or leave out that part")))
    }
}

/// An error of llguidance's on one short line, without its advice on options that are not offered here.
pub(super) fn cause(error: impl fmt::Display) -> String {
    let text = format!("{error:#}").replace("<non-verbose/>", "");
    if text.contains("Enable 'coerce_one_of'") {
        return "the alternatives of a oneOf may overlap, which only anyOf allows".into();
    }
    // The numbered lines quote a grammar that the caller has never seen.
    let is_quote = |line: &&str| line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|');
    let words = text.lines().take_while(|line| !is_quote(line)).flat_map(str::split_whitespace);
    words.collect::<Vec<_>>().join(" ").chars().take(MAX_CAUSE_CHARS).collect()
}
