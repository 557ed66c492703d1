//! What `redraft chat` remembers, and its commands.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::RangeInclusive;
use std::str::FromStr;

use redraft::{DraftLen, Engine, Image, Message, Request, Role, SpeculativeConfig};

use super::failure::{Failure, Outcome};
use super::input;
use super::options::{ChatOptions, question};
use super::terminal::remark;

const COMMANDS: &str = "\
/image FILE       shows the model a picture with the next message; alone, it takes those that wait away
/system TEXT      sets the system message; alone, it removes it
/set NAME VALUE   changes a setting for the replies to come; alone, it lists them
/save FILE        writes the conversation as JSON
/load FILE        goes on from a conversation that was saved, in place of this one
/clear            starts afresh, with the same system message and settings
/exit             leaves
//TEXT            sends a message that starts with a slash";
const SETTINGS: &str = "temperature, top-k, top-p, min-p, seed, repetition-penalty, presence-penalty, \
                        frequency-penalty, max-tokens, draft, thinking";
/// A saved conversation holds its pictures.
const MAX_SAVED_BYTES: u64 = 1 << 30;

pub enum Next {
    Ask(Box<Request>),
    Read,
    Leave,
}

type Change = Box<dyn Fn(Request) -> Request>;

pub struct Conversation {
    options: ChatOptions,
    speculation: SpeculativeConfig,
    turns: Vec<Message>,
    /// For the next message.
    images: Vec<Image>,
    /// By name, each with its value as it was typed.
    settings: BTreeMap<String, (String, Change)>,
}

impl Conversation {
    pub fn new(options: ChatOptions, speculation: SpeculativeConfig) -> Self {
        Self { options, speculation, turns: Vec::new(), images: Vec::new(), settings: BTreeMap::new() }
    }

    /// Takes what the user typed.
    pub fn take(&mut self, line: String, engine: &Engine) -> Outcome<Next> {
        let (word, rest) = split(&line);
        // A path such as /etc/hosts is no command.
        match word.strip_prefix('/').filter(|name| !name.contains('/')) {
            None if word.is_empty() => {}
            None => {
                let unescaped = line.strip_prefix('/').filter(|rest| rest.starts_with('/'));
                self.turns.push(question(self.images.drain(..), unescaped.unwrap_or(&line)));
                return Ok(Next::Ask(Box::new(self.options.request(&self.turns))));
            }
            Some("exit" | "quit") => return Ok(Next::Leave),
            Some("help") => remark(COMMANDS),
            Some("clear") => (self.turns, self.images) = Default::default(),
            Some("image") => self.attach(rest, engine)?,
            Some("system") => {
                self.options.system = Some(rest.to_owned()).filter(|text| !text.is_empty());
                remark(if rest.is_empty() { "there is no system message now" } else { "the system message is set" });
            }
            Some("set") => self.set(rest)?,
            Some("save") => self.save(rest.trim_matches(['"', '\'']))?,
            Some("load") => self.load(rest.trim_matches(['"', '\'']))?,
            Some(_) => return Err(Failure::Usage(format!("unknown command {word}; /help lists the commands"))),
        }
        Ok(Next::Read)
    }

    /// Applies what `/set` has changed.
    pub fn adjust(&self, request: Request) -> Request {
        self.settings.values().fold(request, |request, (_, change)| change(request))
    }

    /// Without an answer, the question is forgotten.
    pub fn answered(&mut self, answer: Option<Message>) {
        match answer {
            Some(answer) => self.turns.push(answer),
            None => drop(self.turns.pop()),
        }
    }

    pub fn has_images(&self) -> bool {
        self.turns.iter().any(|turn| turn.images().len() > 0)
    }

    fn attach(&mut self, line: &str, engine: &Engine) -> Outcome {
        if line.is_empty() {
            self.images.clear();
            remark("the next message has no pictures; /image FILE adds one");
            return Ok(());
        }
        if !engine.sees_images() {
            let remedy = "if it has a tower in a file of its own, name that with --mmproj";
            return Err(Failure::Failed(format!("the model takes no images; {remedy}")));
        }
        let images = input::dropped_paths(line).into_iter().map(|path| input::read_image(&path));
        for image in images.collect::<Outcome<Vec<_>>>()? {
            let ((width, height), number) = (image.size(), self.images.len() + 1);
            remark(&format!("picture {number} of the next message has {width} x {height} pixels"));
            self.images.push(image);
        }
        Ok(())
    }

    fn set(&mut self, text: &str) -> Outcome {
        let (name, value) = text.split_once('=').map_or(split(text), |(name, value)| (name.trim(), value.trim()));
        let (name, speculation) = (name.replace('_', "-"), self.speculation);
        let drafts = move |draft_len| SpeculativeConfig { draft_len, ..speculation };
        let change = match (&*name, value) {
            ("", _) => {
                self.settings.iter().for_each(|(name, (value, _))| remark(&format!("{name} is {value}")));
                remark(&format!("the settings are {SETTINGS}"));
                return Ok(());
            }
            ("temperature", _) => number(value, 0.0..=100.0, Request::temperature),
            ("top-k", _) => number(value, 0..=usize::MAX, Request::top_k),
            ("top-p", _) => number(value, 0.0..=1.0, Request::top_p),
            ("min-p", _) => number(value, 0.0..=1.0, Request::min_p),
            ("seed", _) => number(value, 0..=u64::MAX, Request::seed),
            ("repetition-penalty", _) => number(value, 0.01..=100.0, Request::repetition_penalty),
            ("presence-penalty", _) => number(value, -100.0..=100.0, Request::presence_penalty),
            ("frequency-penalty", _) => number(value, -100.0..=100.0, Request::frequency_penalty),
            ("max-tokens", _) => number(value, 1..=u32::MAX as usize, Request::max_tokens),
            ("draft", _) => match value.parse() {
                Ok(DraftLen::Fixed(16..)) | Err(_) => Err("auto, a number from 0 to 15, or tree:N up to 63".into()),
                Ok(length) => Ok(Box::new(move |it: Request| it.speculation(drafts(length))) as Change),
            },
            ("thinking", "on" | "true" | "off" | "false") => {
                let is_on = matches!(value, "on" | "true");
                Ok(Box::new(move |it: Request| it.template_arg("enable_thinking", is_on)) as Change)
            }
            ("thinking", _) => Err("on or off".into()),
            _ => return Err(Failure::Usage(format!("unknown setting {name}; the settings are {SETTINGS}"))),
        };
        let change = change.map_err(|wanted| Failure::Usage(format!("{name} must be {wanted}")))?;
        remark(&format!("{name} is {value}"));
        self.settings.insert(name, (value.into(), change));
        Ok(())
    }

    fn save(&self, path: &str) -> Outcome {
        if path.is_empty() {
            return Err(Failure::Usage("/save needs the name of a file".into()));
        }
        let system = self.options.system.iter().map(Message::system);
        let messages: Vec<Message> = system.chain(self.turns.iter().cloned()).collect();
        // A slip must not cost the user a file, but a conversation may be saved again as it grows.
        let is_conversation =
            |bytes: Vec<u8>| bytes.is_empty() || serde_json::from_slice::<Vec<Message>>(&bytes).is_ok();
        let may_replace = std::path::Path::new(path).is_file() && std::fs::read(path).is_ok_and(is_conversation);
        let file = if may_replace { std::fs::File::create(path) } else { std::fs::File::create_new(path) };
        let written = file.and_then(|mut file| writeln!(file, "{:#}", serde_json::json!(messages)));
        written.map_err(|error| Failure::Failed(format!("cannot save to {path}: {error}")))?;
        remark(&format!("saved {} messages to {path}", messages.len()));
        Ok(())
    }

    /// The file's system message, or its lack of one, replaces the present one.
    fn load(&mut self, path: &str) -> Outcome {
        if path.is_empty() {
            return Err(Failure::Usage("/load needs the name of a file".into()));
        }
        let messages = serde_json::from_str::<Vec<Message>>(&input::read_file_within(path.as_ref(), MAX_SAVED_BYTES)?);
        let mut turns = messages.map_err(|error| Failure::Failed(format!("{path} is no conversation: {error}")))?;
        remark(&format!("loaded {} messages from {path}", turns.len()));
        let has_system = turns.first().is_some_and(|first| first.role == Role::System);
        self.options.system = has_system.then(|| turns.remove(0).content);
        self.turns = turns;
        Ok(())
    }
}

/// The first word, and the rest.
fn split(text: &str) -> (&str, &str) {
    text.trim().split_once(char::is_whitespace).map_or((text.trim(), ""), |(word, rest)| (word, rest.trim_start()))
}

/// The error says what was wanted.
fn number<T: FromStr + PartialOrd + Copy + std::fmt::Display + 'static>(
    text: &str,
    range: RangeInclusive<T>,
    set: impl Fn(Request, T) -> Request + 'static,
) -> Result<Change, String> {
    let value = text.parse().ok().filter(|value| range.contains(value));
    let value = value.ok_or_else(|| format!("a number from {} to {}", range.start(), range.end()))?;
    Ok(Box::new(move |request| set(request, value)))
}
