//! From a chat to its prompt, in a shape that the model's template takes.

use super::markup::{END_THINK, THINK};
use super::output::Section;
use super::template::{Failure, Template};
use super::vocabulary::{BREAK, Vocabulary};
use super::{Chat, Message, Role};
use crate::error::{Result, ensure, error};

/// Marks where a reply that is to be continued stops. It starts with a noncharacter, so no text has it.
const CUT: &str = "\u{fdd1}cut";
const MAX_TEMPLATE_ARGS_BYTES: usize = 64 << 10;

/// A rendered chat.
pub(crate) struct Prompt {
    /// It may hold [`BREAK`]s.
    pub(super) text: String,
    pub(super) has_breaks: bool,
    /// Where the reply begins.
    pub section: Section,
    /// Whether the prompt has closed the reply's reasoning, so that the model is not to open any.
    pub skips_reasoning: bool,
}

impl Prompt {
    pub fn len(&self) -> usize {
        self.text.len()
    }

    pub fn into_text(self) -> String {
        if self.has_breaks { self.text.replace(BREAK, "") } else { self.text }
    }
}

pub(super) fn build(template: &Template, vocabulary: &Vocabulary, mut chat: Chat) -> Result<Prompt> {
    ensure!(!chat.messages.is_empty(), InvalidInput, "the chat has no messages");
    let size = serde_json::to_string(&chat.template_args).map_or(0, |text| text.len());
    ensure!(
        size <= MAX_TEMPLATE_ARGS_BYTES,
        InvalidInput,
        "the template's arguments (chat_template_kwargs) have {size} bytes; the limit is {MAX_TEMPLATE_ARGS_BYTES}"
    );
    if let Some(effort) = chat.effort {
        template.set_effort(effort, &mut chat.template_args);
    }
    let has_breaks = chat.escapes_special_tokens;
    if has_breaks {
        break_tokens(&mut chat, vocabulary);
    }
    if !chat.continues {
        let text = render_adapted(template, chat)?;
        let section = if text.trim_end().ends_with(THINK) { Section::Reasoning } else { Section::Undecided };
        return Ok(Prompt { skips_reasoning: text.trim_end().ends_with(END_THINK), text, has_breaks, section });
    }

    let last = chat.messages.last_mut().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let last =
        last.ok_or_else(|| error!(InvalidInput, "only an assistant's message without calls can be continued"))?;
    let is_reasoning = last.content.rfind(THINK) > last.content.rfind(END_THINK);
    last.content += CUT;
    let mut text = render_adapted(template, chat)?;
    let end = text.rfind(CUT).ok_or_else(|| error!(InvalidInput, "the chat template leaves the last message out"))?;
    text.truncate(end);
    let section = if is_reasoning { Section::Reasoning } else { Section::Answer };
    Ok(Prompt { text, has_breaks, section, skips_reasoning: !is_reasoning })
}

/// An agent sends its history again with every request, so a refusal would end its session. Each change here is made
/// only if the template refuses the conversation, or leaves a system message out, without it.
fn render_adapted(template: &Template, chat: Chat) -> Result<String> {
    let mut first = None;
    let has_parallel_calls = chat.messages.iter().any(|message| message.tool_calls.len() > 1);
    let in_turns = has_parallel_calls.then(|| Chat { messages: one_call_a_turn(&chat.messages), ..chat.clone() });
    for mut chat in [chat].into_iter().chain(in_turns) {
        let changes: [fn(&mut Vec<Message>); 4] =
            [late_instructions_to_user, open_with_user, only_two_roles, merge_turns];
        let mut changes = changes.into_iter();
        loop {
            first.get_or_insert(match template.try_render(&chat) {
                Ok(text) if has_all_instructions(template, &chat) => return Ok(text),
                Ok(text) => Ok(text),
                Err(Failure::Refused(error)) => Err(error),
                Err(Failure::Other(error)) => return Err(error),
            });
            let before = chat.messages.clone();
            let has_effect = |change: fn(&mut Vec<Message>)| {
                change(&mut chat.messages);
                chat.messages != before
            };
            if !changes.any(has_effect) {
                break;
            }
        }
    }
    first.expect("the chat as it came has been tried")
}

/// A template may trim or escape a message, so this renders the chat again with a plain word in each instruction.
fn has_all_instructions(template: &Template, chat: &Chat) -> bool {
    const PROBE: &str = "Qx7instruction7xQ";
    let count = chat.messages.iter().filter(|message| message.role == Role::System).count();
    count == 0 || {
        let mut chat = chat.clone();
        chat.messages.iter_mut().filter(|message| message.role == Role::System).for_each(|it| it.content += PROBE);
        !template.try_render(&chat).is_ok_and(|text| text.matches(PROBE).count() < count)
    }
}

/// Llama 3's template takes only one call in a turn. Each is followed by its result.
fn one_call_a_turn(messages: &[Message]) -> Vec<Message> {
    let mut turns = Vec::new();
    for run in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let (mut turn, mut results) = (run[0].clone(), run[1..].to_vec());
        let mut calls = std::mem::take(&mut turn.tool_calls).into_iter();
        turn.tool_calls.extend(calls.next());
        turns.push(turn);
        for call in calls {
            let id = turns.last().and_then(|last| last.tool_calls.first()?.id.as_ref());
            let own = results.iter().position(|result| result.tool_call_id.as_ref() == id).unwrap_or(0);
            turns.extend((own < results.len()).then(|| results.remove(own)));
            turns.push(Message { tool_calls: vec![call], ..Message::assistant("") });
        }
        turns.append(&mut results);
    }
    turns
}

fn late_instructions_to_user(messages: &mut Vec<Message>) {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    for message in messages[leading..].iter_mut().filter(|message| message.role == Role::System) {
        message.role = Role::User;
    }
    if leading > 1 {
        let texts: Vec<String> = messages.drain(..leading).map(|message| message.content).collect();
        messages.insert(0, Message::system(texts.join("\n\n")));
    }
}

fn open_with_user(messages: &mut Vec<Message>) {
    let first = usize::from(messages[0].role == Role::System);
    match messages.get(first) {
        None => messages[0].role = Role::User,
        Some(message) if message.role == Role::User && !message.content.trim_start().starts_with('<') => {}
        Some(_) => messages.insert(first, Message::user("")),
    }
}

#[allow(clippy::ptr_arg)]
fn only_two_roles(messages: &mut Vec<Message>) {
    for message in messages.iter_mut().filter(|message| message.role != Role::Assistant) {
        (message.role, message.tool_call_id) = (Role::User, None);
    }
}

fn merge_turns(messages: &mut Vec<Message>) {
    messages.dedup_by(|next, turn| {
        let merges = next.role == turn.role;
        if merges {
            let gap = if turn.content.is_empty() || next.content.is_empty() { "" } else { "\n\n" };
            turn.content.extend([gap, &next.content]);
            turn.tool_calls.append(&mut next.tool_calls);
        }
        merges
    });
}

/// Puts a [`BREAK`] into everything that could be read as a token of the template's.
fn break_tokens(chat: &mut Chat, vocabulary: &Vocabulary) {
    // The assistant's own text keeps tags such as `</think>`, which templates look for.
    let (all, special) = (vocabulary.marker_starts(false), vocabulary.marker_starts(true));
    for message in &mut chat.messages {
        break_text(&mut message.content, if message.role == Role::Assistant { &special } else { &all });
        message.reasoning.iter_mut().chain(&mut message.tool_call_id).for_each(|text| break_text(text, &all));
        for call in &mut message.tool_calls {
            call.id.iter_mut().chain([&mut call.name]).for_each(|text| break_text(text, &all));
            break_value(&mut call.arguments, &all);
        }
    }
    chat.tools.iter_mut().chain(chat.template_args.values_mut()).for_each(|value| break_value(value, &all));
}

/// `starts` are the first two characters of the tokens. The second may also come with whatever follows the text.
fn break_text(text: &mut String, starts: &[(char, char)]) {
    let (mut broken, end) = (String::with_capacity(text.len()), text.trim_end().len());
    let mut chars = text.char_indices().peekable();
    while let Some((_, c)) = chars.next() {
        broken.push(if c == BREAK { char::REPLACEMENT_CHARACTER } else { c });
        let next = chars.peek().filter(|(at, _)| *at < end).map(|&(_, next)| next);
        if starts.iter().any(|&(first, second)| c == first && next.is_none_or(|next| next == second)) {
            broken.push(BREAK);
        }
    }
    *text = broken;
}

fn break_value(value: &mut serde_json::Value, starts: &[(char, char)]) {
    match value {
        serde_json::Value::String(text) => break_text(text, starts),
        serde_json::Value::Array(items) => items.iter_mut().for_each(|item| break_value(item, starts)),
        serde_json::Value::Object(fields) => {
            for (mut key, mut item) in std::mem::take(fields) {
                break_text(&mut key, starts);
                break_value(&mut item, starts);
                fields.insert(key, item);
            }
        }
        _ => {}
    }
}
