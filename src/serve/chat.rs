//! Starting a chat, once a dialect has read it.

use super::admission::{Admitted, ChoiceSettings, Submitted};
use super::error::{ApiError, Result};
use crate::engine::request::Format;
use crate::reply::{ReplyParser, Tools, Turn};
use crate::{ChatOptions, Message, Request};

pub(super) struct Chat {
    pub messages: Vec<Message>,
    /// Without the tools.
    pub options: ChatOptions,
    pub tools: Tools,
    pub settings: ChoiceSettings,
}

impl Chat {
    /// Submits the choices, and gives the turn that each starts as. `field` is where the messages came from.
    pub fn submit(self, admitted: &mut Admitted, field: &str) -> Result<(Turn, Submitted)> {
        let Self { messages, mut options, tools, mut settings } = self;
        if let Some(shown) = tools.to_show() {
            options = options.tools(shown);
        }
        // A forced call has no content, so any schema for that is void.
        if let Some(schema) = tools.forcing_schema() {
            settings.hold_to(Format::Json(schema), "tools");
        }
        admitted.reserve(settings.n, "n")?;
        let template = admitted.engine().chat_template().map_err(|error| ApiError::refused(error, field, None))?;
        if !tools.to_parse().is_empty() && !ReplyParser::supports_tools(template) {
            let message = "this model's chat template has no known syntax for tool calls; leave `tools` out, or force a \
                           call with `tool_choice`";
            return Err(ApiError::unsupported("tools", message));
        }
        let prompt = admitted.prepare(Request::chat_with(messages, options), &settings, field)?;
        let turn = Turn::new(template, prompt.rendered.as_deref().unwrap_or_default(), &tools);
        Ok((turn, admitted.submit(vec![prompt], settings.n)?))
    }
}
