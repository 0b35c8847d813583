//! The tokens that open and close a text, as `tokenizer_config.json` names them.

use std::path::Path;

use serde::Deserialize;

use super::Tokenizer;
use super::settings::role_tokens;
use crate::checkpoint::json::Object;
use crate::checkpoint::{Result, files};

/// The id of the tokenizer's `eos_token`. A fault in the files is left for loading the tokenizer to report.
pub(in crate::checkpoint) fn end_token(dir: &Path) -> Option<u32> {
    #[derive(Deserialize)]
    struct File {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    #[derive(Deserialize)]
    struct Added {
        id: u32,
        content: String,
    }

    let settings = Object::read_optional(&dir.join(files::TOKENIZER_CONFIG)).ok()?;
    let (_, text) = role_tokens(dir, &settings).ok()?.into_iter().find(|(role, _)| *role == "eos_token")?;
    let path = dir.join(files::TOKENIZER);
    if !files::is_present(&path) {
        let mut table = settings.get("added_tokens_decoder")?.as_object()?.iter();
        return table.find(|(_, token)| token["content"] == text)?.0.parse().ok();
    }
    // Building the tokenizer takes many times longer than finding an added token, which this nearly always is.
    let file: File = serde_json::from_str(&files::read_text(&path).ok()?).ok()?;
    match file.added_tokens.into_iter().find(|token| token.content == text) {
        Some(token) => Some(token.id),
        None => Tokenizer::from_dir(dir).ok()?.0.encoder.token_to_id(&text),
    }
}

/// What goes before and after a plain prompt.
pub(super) struct Frame {
    opening: Option<u32>,
    closing: Option<u32>,
}

impl Frame {
    /// What `add_bos_token` and `add_eos_token` ask for, if that is not what `encoder` adds by itself.
    pub fn read(dir: &Path, encoder: &tokenizers::Tokenizer) -> Result<Option<Self>> {
        let settings = Object::read_optional(&dir.join(files::TOKENIZER_CONFIG))?;
        let roles = role_tokens(dir, &settings)?;
        let [bos, eos] = ["bos_token", "eos_token"]
            .map(|wanted| encoder.token_to_id(&roles.iter().find(|(role, _)| *role == wanted)?.1));
        let own = encoder.encode_fast("", true).map(|empty| empty.get_ids().to_vec()).unwrap_or_default();
        let opens = bos.is_some_and(|bos| own.starts_with(&[bos]));
        let closes = eos.is_some_and(|eos| own[usize::from(opens)..].ends_with(&[eos]));
        // No version of transformers lets these classes drop a token that tokenizer.json adds.
        let is_generic =
            matches!(settings.text("tokenizer_class")?, Some("PreTrainedTokenizerFast" | "TokenizersBackend"));
        let wants =
            |key, adds: bool| settings.flag(key).map(|flag| flag.map_or(adds, |asked| asked || adds && is_generic));
        let (opening, closing) = (wants("add_bos_token", opens)?, wants("add_eos_token", closes)?);
        let (opening, closing) = (bos.filter(|_| opening), eos.filter(|_| closing));
        Ok(((opening.is_some(), closing.is_some()) != (opens, closes)).then_some(Self { opening, closing }))
    }

    pub fn around(&self, ids: Vec<u32>) -> Vec<u32> {
        self.opening.into_iter().chain(ids).chain(self.closing).collect()
    }
}
