//! `tokenizer_config.json`: the tokens that have a role, and those added to the vocabulary.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;

use crate::checkpoint::json::Object;
use crate::checkpoint::{Result, files};

const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Each role that has a token, such as `bos_token`, with that token's text.
pub(in crate::checkpoint) fn role_tokens(dir: &Path, settings: &Object) -> Result<Vec<(&'static str, String)>> {
    let older = Object::read_optional(&dir.join(files::SPECIAL_TOKENS))?;
    let mut tokens = Vec::new();
    for role in ROLES {
        let holder = if settings.get(role).is_some() { settings } else { &older };
        let text = holder.parse(role, "a token's text", |token| token.get("content").unwrap_or(token).as_str())?;
        tokens.extend(text.map(|text| (role, text.to_owned())));
    }
    Ok(tokens)
}

/// The tokens that the settings add to the vocabulary, in order of id.
pub(super) fn added_tokens(settings: &Object) -> Result<Vec<AddedToken>> {
    let table = settings.object("added_tokens_decoder")?;
    let mut tokens = BTreeMap::new();
    for (id, entry) in table.entries() {
        let (Ok(number), Some(text)) = (id.parse::<u32>(), entry.get("content").and_then(Value::as_str)) else {
            return Err(table.bad_value(id, "a token with its `content`, under its id"));
        };
        let flag = |name| entry.get(name).and_then(Value::as_bool);
        let special = flag("special").unwrap_or(false);
        let token = AddedToken::from(text, special)
            .lstrip(flag("lstrip").unwrap_or(false))
            .rstrip(flag("rstrip").unwrap_or(false))
            .single_word(flag("single_word").unwrap_or(false))
            .normalized(flag("normalized").unwrap_or(!special));
        tokens.insert(number, token);
    }
    Ok(tokens.into_values().collect())
}
