//! Where a tool call ends, and what it says.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::parameters::{self, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER};
use crate::checkpoint::ChatTemplate;

pub(super) const CALL: &str = "<tool_call>";
const END_CALL: &str = "</tool_call>";

/// A model's request to run a tool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    name: String,
    arguments: String,
}

impl ToolCall {
    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text of a JSON object.
    pub fn arguments(&self) -> &str {
        &self.arguments
    }
}

/// What a model writes between `<tool_call>` and `</tool_call>`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    /// `{"name": "f", "arguments": {"x": 1}}`
    Json,
    /// `<function=f><parameter=x>1</parameter></function>`
    Tags,
}

impl Syntax {
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        if !template.mentions(CALL) {
            None
        } else if template.mentions(FUNCTION) && template.mentions(PARAMETER) {
            Some(Self::Tags)
        } else {
            (template.mentions(r#""arguments":"#) || template.mentions(r#"\"arguments\":"#)).then_some(Self::Json)
        }
    }
}

pub(super) enum Progress {
    Open,
    Closed,
    /// No text that follows could make it a call.
    Broken,
}

/// A call whose closing tag has not come.
#[derive(Debug, Clone)]
pub(super) struct OpenCall {
    /// From the opening tag on.
    pub text: String,
    syntax: Syntax,
    place: Place,
}

#[derive(Debug, Clone, Copy)]
enum Place {
    /// This many bytes into what a body starts with.
    Start(usize),
    Json,
    JsonString,
    JsonEscape,
    /// This many bytes into the closing tag.
    End(usize),
    Function,
    Parameters,
}

impl OpenCall {
    pub fn new(syntax: Syntax) -> Self {
        Self { text: CALL.into(), syntax, place: Place::Start(0) }
    }

    pub fn push(&mut self, symbol: char) -> Progress {
        self.text.push(symbol);
        let (start, body) = match self.syntax {
            Syntax::Json => ("{", Place::Json),
            Syntax::Tags => (FUNCTION, Place::Function),
        };
        self.place = match (self.place, symbol) {
            (Place::Start(0), _) if symbol.is_whitespace() => Place::Start(0),
            (Place::Start(at), _) if !start[at..].starts_with(symbol) => return Progress::Broken,
            (Place::Start(at), _) if at + 1 == start.len() => body,
            (Place::Start(at), _) => Place::Start(at + 1),

            (Place::Json, '"') | (Place::JsonEscape, _) => Place::JsonString,
            (Place::Json, '<') => Place::End(1),
            (Place::JsonString, '"') => Place::Json,
            (Place::JsonString, '\\') => Place::JsonEscape,
            // JSON forbids it, and a lost quote must not swallow the calls that follow.
            (Place::JsonString, '\n') => return Progress::Broken,
            (Place::End(at), _) if !END_CALL[at..].starts_with(symbol) => return Progress::Broken,
            (Place::End(at), _) if at + 1 == END_CALL.len() => return Progress::Closed,
            (Place::End(at), _) => Place::End(at + 1),

            (Place::Function, '=') if self.text.ends_with(PARAMETER) => Place::Parameters,
            (Place::Function, '>') if self.text.ends_with(END_CALL) => return Progress::Closed,
            (Place::Parameters, '>') if self.is_closed_outside_a_value() => return Progress::Closed,
            (place, _) => place,
        };
        Progress::Open
    }

    /// Values are not escaped, so a closing tag counts only straight after another.
    fn is_closed_outside_a_value(&self) -> bool {
        let before = self.text.strip_suffix(END_CALL).map(str::trim_end);
        before.is_some_and(|text| text.ends_with(END_FUNCTION) || text.ends_with(END_PARAMETER))
    }

    /// The call that was closed, unless it is malformed.
    pub fn parse(&self, tools: &[Value]) -> Option<ToolCall> {
        let body = self.text.strip_prefix(CALL)?.strip_suffix(END_CALL)?.trim();
        let (name, arguments) = match self.syntax {
            Syntax::Json => parse_json(body)?,
            Syntax::Tags => parameters::parse(body, tools)?,
        };
        (!name.is_empty()).then_some(ToolCall { name, arguments })
    }
}

/// The name, and the arguments as they were written, so that a later prompt repeats the model's own text.
fn parse_json(body: &str) -> Option<(String, String)> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Call<'a> {
        name: String,
        #[serde(borrow)]
        arguments: Option<&'a RawValue>,
    }

    let Call { name, arguments } = serde_json::from_str(body).ok()?;
    let written = arguments.map_or("{}", RawValue::get);
    // Some models quote the object, as OpenAI's API does.
    let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
    let is_object = serde_json::from_str::<&RawValue>(&arguments).ok()?.get().starts_with('{');
    is_object.then_some((name, arguments))
}
