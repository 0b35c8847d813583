//! Conversations, and the model's own template that turns one into a prompt.

mod depth;
mod message;
mod prompt;
mod python;

use std::path::{Path, PathBuf};
use std::{fmt, io};

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Template};
use serde_json::{Map, Value};

use self::message::Dialect;
pub use self::message::Message;
use self::python::NoContent;
use super::json::Object;
use super::tokenizer::settings::role_tokens;
use super::{Error, Result, files};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// Eight times the text of a million-token context.
const MAX_OUTPUT_BYTES: usize = 32 << 20;
// A unit of fuel buys one instruction or 64 bytes of data. The budget grows with the conversation, so that a long
// one renders and a runaway template still stops quickly on a short one.
const BASE_FUEL: usize = 2_000_000;
const FUEL_PER_MESSAGE: usize = 1_000;
const MAX_FUEL: usize = 30_000_000;

/// What a chat template is told besides the messages.
///
/// ```
/// let options = ascend_llm::checkpoint::ChatOptions::new().variable("enable_thinking", false);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChatOptions {
    pub(crate) tools: Option<Vec<Value>>,
    variables: Map<String, Value>,
    add_generation_prompt: bool,
    pub(crate) continues_final_message: bool,
    /// Whether past calls' arguments reach the template as objects, unless it fails on them.
    pub(crate) parses_arguments: bool,
}

impl ChatOptions {
    /// No tools or variables, and a prompt that ends by opening the assistant's turn.
    pub fn new() -> Self {
        Self {
            tools: None,
            variables: Map::new(),
            add_generation_prompt: true,
            continues_final_message: false,
            parses_arguments: false,
        }
    }

    /// The tools that the model may call, each in OpenAI's shape.
    #[must_use]
    pub fn tools(mut self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.tools = Some(tools.into_iter().collect());
        self
    }

    /// Sets a variable of the template. It cannot replace `messages`, `tools` or `add_generation_prompt`.
    #[must_use]
    pub fn variable(self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables([(name.into(), value.into())])
    }

    /// Sets several variables, as `chat_template_kwargs` does.
    #[must_use]
    pub fn variables(mut self, variables: impl IntoIterator<Item = (String, Value)>) -> Self {
        self.variables.extend(variables);
        self
    }

    /// Whether the prompt ends by opening the assistant's turn.
    #[must_use]
    pub fn add_generation_prompt(mut self, add: bool) -> Self {
        self.add_generation_prompt = add;
        self
    }

    /// Whether the prompt ends inside the last message, for the model to go on with. No turn is opened after it.
    #[must_use]
    pub fn continue_final_message(mut self, continues: bool) -> Self {
        self.continues_final_message = continues;
        self
    }
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A model's Jinja chat template, which renders as transformers' `apply_chat_template` does.
///
/// ```
/// use ascend_llm::checkpoint::{ChatOptions, ChatTemplate, Message};
///
/// let template = ChatTemplate::from_dir("test-data/tiny-qwen3-moe")?;
/// let prompt = template.render(&[Message::user("Hello!")], &ChatOptions::new())?;
/// assert_eq!(prompt, "<|im_start|>user\nHello!<|im_end|>\n<|im_start|>assistant\n");
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Clone)]
pub struct ChatTemplate {
    path: PathBuf,
    env: Environment<'static>,
}

impl ChatTemplate {
    /// Reads `chat_template.jinja` from a model's folder, or else the template in `tokenizer_config.json`.
    ///
    /// # Errors
    /// If the model has no template, or it does not compile.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self> {
        Self::load(dir.as_ref(), None, &Map::new())
    }

    /// As [`from_dir`](Self::from_dir), but a `file` replaces the model's own, and `defaults` are the variables that a
    /// chat leaves unset.
    pub(crate) fn load(dir: &Path, file: Option<&Path>, defaults: &Map<String, Value>) -> Result<Self> {
        let settings = Object::read_optional(&dir.join(files::TOKENIZER_CONFIG))?;
        let (path, sources) = match file {
            Some(file) => (file.into(), vec![(DEFAULT, files::read_text(file)?)]),
            None => read_sources(dir, &settings)?,
        };
        let fix = "correct it, or put a working chat_template.jinja in the model's folder";
        let invalid =
            |cause| Error::bad_file(&path, format!("has an invalid chat template: {}", describe(&cause)), fix);
        let mut env = python::environment().map_err(invalid)?;
        for (name, source) in sources {
            if source.len() > MAX_TEMPLATE_BYTES {
                let problem =
                    format!("has a chat template of {} bytes, over the limit of {MAX_TEMPLATE_BYTES}", source.len());
                return Err(Error::bad_file(&path, problem, fix));
            }
            if let Some(chain) = depth::overlong_chain(&source) {
                return Err(Error::bad_file(&path, format!("has a chat template with {chain}"), fix));
            }
            env.add_template_owned(name, python::prepare(&source).map_err(invalid)?).map_err(invalid)?;
        }
        for (role, token) in role_tokens(dir, &settings)? {
            env.add_global(role, token);
        }
        env.add_global("documents", ());
        for (name, value) in defaults {
            env.add_global(name.clone(), Serde(value));
        }
        Ok(Self { path, env })
    }

    /// The text of a conversation's prompt. [`encode`](Self::encode) gives its ids.
    ///
    /// Tool-call arguments and null content may be as OpenAI's API has them, even if the template would fail on that.
    ///
    /// # Errors
    /// If there are no messages, or the template refuses them, fails, runs too long or writes too much.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let failed = |reason| Error::Render { path: self.path.clone(), reason };
        if messages.is_empty() {
            return Err(failed("there are none; give at least one".into()));
        }
        if options.continues_final_message
            && let Some((last, earlier)) = messages.split_last()
        {
            return self.render_open(earlier, last, options);
        }
        let name = if options.tools.is_some() && self.env.get_template(TOOL_USE).is_ok() { TOOL_USE } else { DEFAULT };
        let mut env = self.env.clone();
        env.set_fuel(Some(fuel(messages, options)));
        let template = env.get_template(name).map_err(|cause| failed(describe(&cause)))?;

        let objects = options.parses_arguments;
        let dialects = [(objects, false), (objects, true), (!objects, false), (!objects, true)];
        let (mut tried, mut first_failure) = (Vec::new(), None);
        for (object_arguments, empty_content) in dialects {
            let dialect = Dialect { object_arguments, empty_content };
            let turns: Vec<_> = messages.iter().map(|message| message.in_dialect(dialect)).collect();
            if tried.contains(&turns) {
                continue;
            }
            let cause = match render_turns(&template, &turns, options) {
                Ok(prompt) => return Ok(prompt),
                Err(cause) => cause,
            };
            first_failure.get_or_insert_with(|| describe(&cause));
            if matches!(cause.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) {
                break;
            }
            tried.push(turns);
        }
        Err(failed(first_failure.unwrap_or_default()))
    }

    /// Whether the template's source has this text in it.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        [DEFAULT, TOOL_USE].iter().any(|name| self.env.get_template(name).is_ok_and(|it| it.source().contains(text)))
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").field("path", &self.path).finish()
    }
}

/// The file that holds the default template, and the templates by name.
fn read_sources(dir: &Path, settings: &Object) -> Result<(PathBuf, Vec<(&'static str, String)>)> {
    let (path, tool_path) = (dir.join(files::CHAT_TEMPLATE), dir.join(files::TOOL_CHAT_TEMPLATE));
    if files::is_present(&path) {
        let mut sources = vec![(DEFAULT, files::read_text(&path)?)];
        if files::is_present(&tool_path) {
            sources.push((TOOL_USE, files::read_text(&tool_path)?));
        }
        return Ok((path, sources));
    }
    let expected = "a template, or a list of named ones with one called \"default\"";
    let sources = settings.parse("chat_template", expected, |value| {
        if let Some(source) = value.as_str() {
            return Some(vec![(DEFAULT, source.into())]);
        }
        let named = |name: &'static str| {
            let entry = value.as_array()?.iter().find(|entry| entry["name"] == name)?;
            Some((name, entry["template"].as_str()?.to_owned()))
        };
        Some([named(DEFAULT)?].into_iter().chain(named(TOOL_USE)).collect())
    })?;
    let fix = "tokenizer_config.json has no `chat_template` either, so give a plain prompt or use a chat model";
    Ok((settings.path().into(), sources.ok_or_else(|| Error::missing_file(&path, fix))?))
}

/// Python prints null content as "None", which no model was trained on. Where a template does that, it is given content
/// that tests as none and prints as nothing.
fn render_turns(template: &Template, turns: &[Value], options: &ChatOptions) -> Result<String, minijinja::Error> {
    let render = |messages: minijinja::Value| -> Result<String, minijinja::Error> {
        let mut output = BoundedOutput(Vec::new());
        template.render_captured_to(context(messages, options), &mut output)?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    };
    let nones = |prompt: &str| prompt.matches("None").count();
    let prompt = render(Serde(turns).into())?;
    if nones(&prompt) == 0 || !turns.iter().any(|turn| turn["content"].is_null()) {
        return Ok(prompt);
    }
    let blanked = turns.iter().filter_map(Value::as_object).map(|turn| {
        minijinja::Value::from_pairs(turn.iter().map(|(key, value)| match value {
            Value::Null => (key.as_str(), minijinja::Value::from_object(NoContent)),
            _ => (key.as_str(), Serde(value).into()),
        }))
    });
    Ok(render(blanked.collect()).ok().filter(|other| nones(other) < nones(&prompt)).unwrap_or(prompt))
}

fn context(messages: minijinja::Value, options: &ChatOptions) -> minijinja::Value {
    let variables = options.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
    let fixed: [(_, minijinja::Value); 3] = [
        ("messages", messages),
        ("tools", Serde(&options.tools).into()),
        ("add_generation_prompt", options.add_generation_prompt.into()),
    ];
    minijinja::Value::from_pairs(variables.chain(fixed))
}

fn fuel(messages: &[Message], options: &ChatOptions) -> u64 {
    let bytes = serde_json::to_vec(&(messages, &options.tools, &options.variables)).map_or(0, |json| json.len());
    (BASE_FUEL + FUEL_PER_MESSAGE * messages.len() + bytes).min(MAX_FUEL) as u64
}

fn describe(error: &minijinja::Error) -> String {
    let what = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it went past its limit of work, so it may be looping".into(),
        (ErrorKind::WriteFailure, _) => format!("it wrote more than the limit of {MAX_OUTPUT_BYTES} bytes"),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error.line().map_or(what.clone(), |line| format!("{what} (line {line} of the template)"))
}

struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
