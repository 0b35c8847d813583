//! Tokenising for a client that only wants to know the tokens.

use super::admission::Admitted;
use super::error::{ApiError, Reason, Result};
use crate::checkpoint::Tokenizer;

/// Clients count a text to learn how much to cut, so it may be twice the context, or this long if that is more.
const LEAST_LIMIT: usize = 1 << 17;

pub(super) fn tokenizer<'a>(admitted: &'a Admitted) -> Result<&'a Tokenizer> {
    let lacking = || ApiError::unsupported("model", "this model has no working tokenizer.json");
    admitted.engine().tokenizer().ok_or_else(lacking)
}

/// Encoding takes hundreds of times a text's size in memory.
pub(super) fn check_size(admitted: &Admitted, text: &str, field: &str) -> Result<()> {
    let limit = LEAST_LIMIT.max(2 * admitted.engine().config().max_context);
    if tokenizer(admitted)?.is_far_over(text, limit) {
        let message = format!("`{field}` has over {limit} tokens, which is more than are counted at once; shorten it");
        return Err(ApiError::invalid(field, message).reason(Reason::TooLong));
    }
    Ok(())
}
