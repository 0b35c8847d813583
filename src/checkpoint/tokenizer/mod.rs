//! Text to token ids, and token ids to text as they arrive.

mod ends;
pub(super) mod mask;
pub(super) mod settings;
mod spelling;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, mem, panic};

use tokenizers::AddedToken;

use self::ends::Frame;
pub(super) use self::ends::end_token;
use self::spelling::Spelling;
use super::config::MAX_VOCAB;
use super::json::Object;
use super::{Error, Result, files};

/// A long text is measured in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;
/// More tokens than cutting a text in two can add.
const TOKENS_PER_CUT: usize = 64;
/// The pattern that splits words keeps a backtracking step for each character of a run of white space. At a million it
/// gives up without an error, and the rest of the text would get other ids.
const MAX_WHITESPACE_RUN: usize = 900_000;

/// A model's tokenizer. Clones share it.
///
/// ```
/// let tokenizer = ascend_llm::checkpoint::Tokenizer::from_dir("test-data/tiny-qwen3-moe")?;
/// let ids = tokenizer.encode("Hello, 世界")?;
/// assert_eq!(tokenizer.decode(&ids)?, "Hello, 世界");
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    path: PathBuf,
    encoder: tokenizers::Tokenizer,
    /// By id. Decoding from this table costs the same for every token, wherever it stands in a text.
    tokens: Vec<Token>,
    drops_first_space: bool,
    frame: Option<Frame>,
}

#[derive(Clone, Default)]
struct Token {
    bytes: Box<[u8]>,
    special: bool,
}

impl Tokenizer {
    /// Reads `tokenizer.json` from a model's folder, which needs no weights.
    ///
    /// # Errors
    /// If the file is missing or damaged, or its decoder is of a kind that is not supported.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let path = dir.join(files::TOKENIZER);
        if !files::is_present(&path) {
            let fix = match files::list(dir).iter().find(|name| name.contains("tiktoken") && !name.ends_with(".py")) {
                Some(name) => format!(
                    "the tiktoken vocabulary {name} is not read, so convert it with transformers' \
                     `convert_tiktoken_to_fast` and put the result there"
                ),
                None => "download it or write it with transformers' `save_pretrained`".into(),
            };
            return Err(Error::missing_file(&path, format!("{fix}, or give the prompt as token ids")));
        }
        let invalid = |cause: &dyn fmt::Display| {
            Error::bad_file(&path, format!("is not a valid tokenizer ({cause})"), files::DOWNLOAD_AGAIN)
        };
        let text = files::read_text(&path)?;
        // The parser panics on some parts that contradict each other.
        let parsed = panic::catch_unwind(move || text.parse()).map_err(|_| invalid(&"its parts do not agree"))?;
        let mut encoder: tokenizers::Tokenizer = parsed.map_err(|cause| invalid(&cause))?;
        // These are left over from training, and would cut a prompt short in silence.
        encoder.with_padding(None).with_truncation(None).map_err(|cause| invalid(&cause))?;
        let lacking = lacking_tokens(dir, &encoder)?;
        if !lacking.is_empty() {
            encoder.add_tokens(lacking).map_err(|cause| invalid(&cause))?;
        }

        let decoder = serde_json::to_value(encoder.get_decoder()).map_err(|cause| invalid(&cause))?;
        let spelling = Spelling::new(&decoder).map_err(|part| {
            Error::unsupported(&path, format!("the decoder {part}"), "use a byte-level or SentencePiece tokenizer")
        })?;
        let vocabulary = encoder.get_vocab(false).into_iter().map(|(text, id)| (id, text, false));
        let added =
            encoder.get_added_tokens_decoder().into_iter().map(|(id, token)| (id, token.content, token.special));
        let mut tokens = Vec::new();
        for (id, text, special) in vocabulary.chain(added) {
            let id = id as usize;
            if id >= MAX_VOCAB {
                return Err(invalid(&format_args!("token id {id} is past the limit of {MAX_VOCAB} tokens")));
            }
            if id >= tokens.len() {
                tokens.resize(id + 1, Token::default());
            }
            tokens[id] = Token { bytes: spelling.bytes(text).into(), special };
        }
        let frame = Frame::read(dir, &encoder)?;
        Ok(Self(Arc::new(Shared { path, encoder, tokens, frame, drops_first_space: spelling.drops_first_space })))
    }

    /// The ids of a plain prompt, with whatever the model expects around one, such as Llama's opening token.
    ///
    /// # Errors
    /// If the vocabulary has no way to write the text, or it has over 900,000 characters of white space in a row.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.0.frame {
            Some(frame) => Ok(frame.around(self.ids(text, false)?)),
            None => self.ids(text, true),
        }
    }

    /// The ids of a rendered conversation. Nothing is added, because the template has written every token. Whatever
    /// spells a special token becomes one, so give other people's messages to
    /// [`ChatTemplate::encode`](super::ChatTemplate::encode).
    ///
    /// # Errors
    /// If the vocabulary has no way to write the text, or it has over 900,000 characters of white space in a row.
    pub fn encode_chat(&self, rendered: &str) -> Result<Vec<u32>> {
        self.ids(rendered, false)
    }

    /// Whether a text is sure to have over `limit` tokens, found by encoding little more than that many. Encoding
    /// takes hundreds of times a text's size in memory. One that is near the limit is left to an exact count.
    pub(crate) fn is_far_over(&self, mut text: &str, limit: usize) -> bool {
        if text.len() <= 8 * limit {
            return false;
        }
        let mut at_least = 0;
        while !text.is_empty() && at_least <= limit {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            at_least += self.encode_chat(piece).map_or(0, |ids| ids.len().saturating_sub(TOKENS_PER_CUT));
        }
        at_least > limit
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.refuse_long_whitespace(text)?;
        let encoding = self.0.encoder.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|cause| self.cannot_encode(cause.to_string()))?.get_ids().to_vec())
    }

    fn refuse_long_whitespace(&self, text: &str) -> Result<()> {
        let is_long = |run: &str| run.len() > MAX_WHITESPACE_RUN && run.chars().count() > MAX_WHITESPACE_RUN;
        if text.len() > MAX_WHITESPACE_RUN && text.split(|symbol: char| !symbol.is_whitespace()).any(is_long) {
            let reason =
                format!("it has over {MAX_WHITESPACE_RUN} characters of white space in a row; shorten that run");
            return Err(self.cannot_encode(reason));
        }
        Ok(())
    }

    fn cannot_encode(&self, reason: String) -> Error {
        Error::Encode { path: self.0.path.clone(), reason }
    }

    /// The text of these ids. Special tokens and ids past the last give none, and broken UTF-8 becomes U+FFFD.
    ///
    /// # Errors
    /// Those of [`StreamDecoder::push`].
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut decoder = self.decoder();
        let text: String = ids.iter().map(|&id| decoder.push(id)).collect::<Result<_>>()?;
        Ok(text + &decoder.finish())
    }

    /// A decoder for ids that start a text.
    pub fn decoder(&self) -> StreamDecoder {
        self.decoder_after(&[])
    }

    /// A decoder for ids that continue `prompt`. It keeps a first space that SentencePiece drops at a text's start.
    pub fn decoder_after(&self, prompt: &[u32]) -> StreamDecoder {
        let at_start = prompt.iter().rev().all(|&id| self.visible_bytes(id).is_empty());
        StreamDecoder {
            tokenizer: self.clone(),
            held: Vec::new(),
            shows_special: false,
            keeps: |_| false,
            drop_space: self.0.drops_first_space && at_start,
        }
    }

    /// The bytes that a token, special or not, stands for inside a text. They may be part of a character, and are
    /// empty for an id past the last.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.tokens.get(id as usize).map_or(&[], |token| &token.bytes)
    }

    /// Whether decoding skips this token. Qwen3's `<think>` and `<tool_call>` are not special.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.tokens.get(id as usize).is_some_and(|token| token.special)
    }

    /// One more than the last id. A model's logits can be wider.
    pub fn vocab_size(&self) -> usize {
        self.0.tokens.len()
    }

    fn visible_bytes(&self, id: u32) -> &[u8] {
        if self.is_special(id) { &[] } else { self.token_bytes(id) }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("path", &self.0.path).field("vocab_size", &self.vocab_size()).finish()
    }
}

/// The tokens that transformers adds on loading, because the settings name them and `tokenizer.json` does not.
fn lacking_tokens(dir: &Path, encoder: &tokenizers::Tokenizer) -> Result<Vec<AddedToken>> {
    let json = Object::read_optional(&dir.join(files::TOKENIZER_CONFIG))?;
    let mut known: HashSet<_> =
        encoder.get_added_tokens_decoder().into_iter().map(|(_, token)| token.content).collect();
    let mut tokens = settings::added_tokens(&json)?;
    tokens.extend(settings::role_tokens(dir, &json)?.into_iter().map(|(_, text)| AddedToken::from(text, true)));
    tokens.retain(|token| known.insert(token.content.clone()));
    Ok(tokens)
}

/// Turns ids into text one at a time. The pieces add up to what [`Tokenizer::decode`] gives.
///
/// ```
/// let tokenizer = ascend_llm::checkpoint::Tokenizer::from_dir("test-data/tiny-qwen3-moe")?;
/// let (mut decoder, mut text) = (tokenizer.decoder(), String::new());
/// for id in tokenizer.encode("Hello, 世界")? {
///     text += &decoder.push(id)?;
/// }
/// assert_eq!(text + &decoder.finish(), "Hello, 世界");
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct StreamDecoder {
    tokenizer: Tokenizer,
    /// The first bytes of a character whose last has not arrived.
    held: Vec<u8>,
    drop_space: bool,
    shows_special: bool,
    /// Which special tokens give their text in any case.
    keeps: fn(&[u8]) -> bool,
}

impl StreamDecoder {
    /// Whether special tokens give their text too.
    pub(crate) fn show_special(self, shows_special: bool) -> Self {
        Self { shows_special, ..self }
    }

    pub(crate) fn keeping(self, keeps: fn(&[u8]) -> bool) -> Self {
        Self { keeps, ..self }
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The text that this token completes, which is empty if it only starts a character.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails, which a byte-level or SentencePiece one never does.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let mut bytes = self.tokenizer.token_bytes(id);
        if self.tokenizer.is_special(id) && !self.shows_special && !(self.keeps)(bytes) {
            bytes = &[];
        }
        if !bytes.is_empty() && mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.held.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..ready]).into_owned();
        self.held.drain(..ready);
        Ok(text)
    }

    /// What was held back: U+FFFD if the ids ended inside a character, else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&mem::take(&mut self.held)).into_owned()
    }
}
