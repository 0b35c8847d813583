//! Keeps special tokens that somebody typed from being read as tokens.
//!
//! A template mixes its own tokens with its messages' text, and afterwards the two cannot be told apart. So beforehand
//! the first character of each typed token is swapped for a run of random digits, which no filter of a template's
//! changes. The character is put back once the tokenizer has cut out the added tokens.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use super::Tokenizer;
use crate::checkpoint::Result;

pub(in crate::checkpoint) struct Mask<'a> {
    tokenizer: &'a Tokenizer,
    /// Sorted, and without those that start with another.
    specials: Vec<&'a str>,
    /// For each character that starts one of them.
    stand_ins: Vec<(char, String)>,
}

impl<'a> Mask<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let added = tokenizer.0.encoder.get_added_vocabulary().get_added_tokens_decoder().values();
        let mut specials: Vec<_> = added.filter(|token| token.special).map(|token| token.content.as_str()).collect();
        specials.sort_unstable();
        specials.dedup_by(|later, earlier| later.starts_with(*earlier));
        let mut firsts: Vec<_> = specials.iter().filter_map(|token| token.chars().next()).collect();
        firsts.dedup();
        let mut random = rand::make_rng::<ChaCha8Rng>();
        let stand_ins = firsts.into_iter().map(|first| (first, format!("{:020}", random.random::<u64>()))).collect();
        Self { tokenizer, specials, stand_ins }
    }

    /// Hides the special tokens in `text`, and the start of one at its end, which the next text could complete.
    pub fn hide(&self, text: &mut String) {
        // Templates trim messages.
        let trimmed = text.trim_end().len();
        let (mut masked, mut copied) = (String::new(), 0);
        for (at, symbol) in text.char_indices() {
            let Some((_, stand_in)) = self.stand_ins.iter().find(|(first, _)| *first == symbol) else { continue };
            if self.starts_special(&text[at..]) || (at < trimmed && self.starts_special(&text[at..trimmed])) {
                masked.extend([&text[copied..at], stand_in.as_str()]);
                copied = at + symbol.len_utf8();
            }
        }
        if copied > 0 {
            *text = masked + &text[copied..];
        }
    }

    /// Whether `text` starts with a special token, or one starts with it.
    fn starts_special(&self, text: &str) -> bool {
        let (before, after) = self.specials.split_at(self.specials.partition_point(|&token| token < text));
        before.last().is_some_and(|token| text.starts_with(token))
            || after.first().is_some_and(|token| token.starts_with(text))
    }

    /// The text as it was typed.
    pub fn reveal(&self, masked: &str) -> String {
        let restore = |text: String, (first, stand_in): &(char, String)| text.replace(stand_in, &first.to_string());
        self.stand_ins.iter().fold(masked.into(), restore)
    }

    /// As [`Tokenizer::encode_chat`], but what was hidden is spelt in ordinary tokens.
    pub fn encode(&self, masked: &str) -> Result<Vec<u32>> {
        if !self.stand_ins.iter().any(|(_, stand_in)| masked.contains(stand_in)) {
            return self.tokenizer.encode_chat(masked);
        }
        self.tokenizer.refuse_long_whitespace(masked)?;
        Ok(self.encoding(masked).map_err(|cause| self.tokenizer.cannot_encode(cause.to_string()))?.get_ids().to_vec())
    }

    /// The tokenizer's own stages, with one more after the first.
    fn encoding(&self, masked: &str) -> tokenizers::Result<tokenizers::Encoding> {
        let encoder = &self.tokenizer.0.encoder;
        let mut pieces = encoder.get_added_vocabulary().extract_and_normalize(encoder.get_normalizer(), masked);
        for (first, stand_in) in &self.stand_ins {
            pieces.normalize(|piece| match piece.get().contains(stand_in) {
                true => piece.replace(stand_in.as_str(), &first.to_string()),
                false => Ok(()),
            })?;
        }
        if let Some(pre_tokenizer) = encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.ordinary_tokens(piece.get()))?;
        pieces.into_encoding(None, 0, OffsetType::None)
    }

    /// A SentencePiece vocabulary has the special tokens too, and may find one by itself.
    fn ordinary_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.0.encoder.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            if self.tokenizer.is_special(token.id) && word.get(token.offsets.0..token.offsets.1) == Some(&token.value) {
                for symbol in token.value.chars() {
                    tokens.extend(model.tokenize(&symbol.to_string())?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}
