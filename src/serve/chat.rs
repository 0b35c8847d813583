//! Starting a chat, once a dialect has read it.

use serde_json::{Value, json};

use super::admission::{Admitted, ChoiceSettings, Submitted};
use super::error::{ApiError, Result};
use super::tokenize;
use crate::checkpoint::ChatTemplate;
use crate::engine::request::Format;
use crate::reply::{self, ToolChoice, Tools, Turn, tool_name};
use crate::{ChatOptions, Message, Request};

/// The tags around a call that a grammar can hold to its tool's schema.
const STRICT_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
const THINKING_LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub(super) struct Chat {
    pub messages: Vec<Message>,
    /// Without the tools.
    pub options: ChatOptions,
    pub tools: Tools,
    pub settings: ChoiceSettings,
}

impl Chat {
    /// Submits the choices, and gives the turn that each starts as. `field` is where the messages came from.
    pub fn submit(mut self, admitted: &mut Admitted, field: &str) -> Result<(Turn, Submitted)> {
        admitted.reserve(self.settings.n, "n")?;
        let template = admitted.engine().chat_template().map_err(|error| ApiError::refused(error, field, None))?;
        self.hold_calls(template)?;
        let options = self.template_options();
        let prompt = admitted.prepare(
            Request::chat_with(with_system_first(self.messages, template), options),
            &self.settings,
            field,
        )?;
        let turn = Turn::new(template, prompt.rendered.as_deref().unwrap_or_default(), &self.tools);
        Ok((turn, admitted.submit(vec![prompt], self.settings.n)?))
    }

    /// The prompt that [`submit`](Self::submit) would give the model, which need not fit the context.
    pub fn into_ids(self, admitted: &Admitted, field: &str) -> Result<Vec<u32>> {
        let refused = |error| ApiError::refused(error, field, None);
        let (tokenizer, options) = (tokenize::tokenizer(admitted)?, self.template_options());
        let template = admitted.engine().chat_template().map_err(refused)?;
        let prompt = template
            .prompt(tokenizer, with_system_first(self.messages, template), &options)
            .map_err(|error| refused(error.into()))?;
        tokenize::check_size(admitted, &prompt.text, field)?;
        prompt.ids().map_err(|error| refused(error.into()))
    }

    fn template_options(&self) -> ChatOptions {
        let mut options = self.options.clone();
        options.parses_arguments = true;
        match self.tools.to_show() {
            Some(shown) => options.tools(shown),
            None => options,
        }
    }

    /// Makes the output's format allow the calls that the model may make, and no others.
    fn hold_calls(&mut self, template: &ChatTemplate) -> Result<()> {
        // A forced call has no content, so any format for that is void.
        if let Some(schema) = self.tools.forcing_schema() {
            self.settings.hold_to(Format::Json(schema), "tools");
            return Ok(());
        }
        let tools = self.tools.to_parse();
        if tools.is_empty() {
            return Ok(());
        }
        let unsupported =
            |problem: &str| ApiError::unsupported("tools", format!("{problem}, or force a call with `tool_choice`"));
        let openings = reply::call_openings(template).ok_or_else(|| {
            unsupported("this model's chat template has no known syntax for tool calls; leave `tools` out")
        })?;
        let strict = strict_schema(tools).map(|schema| (schema, STRICT_TAGS[1]));
        if strict.is_some() && openings[0] != STRICT_TAGS[0] {
            return Err(unsupported("this model's syntax for calls cannot be held to a schema; leave `strict` out"));
        }
        let (is_strict, answer) = (strict.is_some(), self.settings.each.format.take());
        if is_strict || answer.is_some() {
            let is_at_fault = is_strict && answer.is_none();
            self.settings.each.format = Some(Format::CallsOr { openings, strict, answer }.into());
            self.settings.schema_field = if is_at_fault { Some("tools") } else { self.settings.schema_field };
        }
        Ok(())
    }
}

/// Fits `messages` to a template that, like Qwen3.5's, takes a system message only as the very first. Agents send several,
/// and add more as they go. Those at the start are joined. A later one becomes the user's, which leaves the text before
/// it as it was cached.
fn with_system_first(mut messages: Vec<Message>, template: &ChatTemplate) -> Vec<Message> {
    let is_system = |message: &Message| message.role() == "system";
    let renders = |messages: [Message; 2]| template.render(&messages, &ChatOptions::new()).is_ok();
    let (system, user) = (|| Message::system("a"), || Message::user("b"));
    if !messages.iter().skip(1).any(is_system) || renders([user(), system()]) || !renders([system(), user()]) {
        return messages;
    }
    let text = |message: &Message| message.content().unwrap_or_default().into_owned();
    let opening = Vec::from_iter(messages.iter().take_while(|message| is_system(message)).map(text));
    for later in messages[opening.len()..].iter_mut().filter(|message| is_system(message)) {
        *later = Message::user(text(later));
    }
    if !opening.is_empty() {
        messages.splice(..opening.len(), [Message::system(opening.join("\n\n"))]);
    }
    messages
}

/// The schema of one call, if any tool is `strict`. The others then take any object.
fn strict_schema(tools: &[Value]) -> Option<Value> {
    let is_strict = |tool: &Value| tool.get("function").unwrap_or(tool)["strict"] == true;
    let held = |tool: &Value| match is_strict(tool) {
        true => tool.clone(),
        false => json!({"name": tool_name(tool), "parameters": {"type": "object"}}),
    };
    let given = tools.iter().any(is_strict).then(|| tools.iter().map(held).collect())?;
    Tools { given: Some(given), choice: ToolChoice::Required, may_be_parallel: false }.forcing_schema()
}

/// Options for the level of thinking that `field` asks for. Most templates know only on and off.
pub(super) fn thinking_at(level: &Value, field: &str) -> Result<ChatOptions> {
    match level.as_str() {
        None if level.is_null() => Ok(ChatOptions::new()),
        Some("none") => Ok(ChatOptions::new().variable("enable_thinking", false)),
        Some(level) if THINKING_LEVELS.contains(&level) => {
            Ok(ChatOptions::new().variable("enable_thinking", true).variable("reasoning_effort", level))
        }
        _ => Err(ApiError::invalid(field, format!("`{field}` must be one of {}", THINKING_LEVELS.join(", ")))),
    }
}
