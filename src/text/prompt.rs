//! From a chat to its prompt, in a shape that the model's template takes.

use std::collections::HashMap;

use super::escape::Markers;
use super::format::ChatFormat;
use super::output::Section;
use super::template::{Failure, Template};
use super::vocabulary::BREAK;
use super::{Chat, Message, Role, probe};
use crate::error::{Result, ensure, error};

/// Marks where a reply that is to be continued stops. It starts with a noncharacter, so no text has it.
const CUT: &str = "\u{fdd1}cut";
const MAX_TEMPLATE_ARGS_BYTES: usize = 64 << 10;

/// A rendered chat.
pub(crate) struct Prompt {
    /// The text may hold [`BREAK`]s.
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

pub(super) fn build(template: &Template, markers: &Markers, mut chat: Chat) -> Result<Prompt> {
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
    order_results(&mut chat.messages);
    let has_breaks = !chat.reads_special_tokens && markers.escape(&mut chat);
    let reasoning = template.format.markup().reasoning;
    if !chat.continues {
        let text = render_adapted(template, chat)?;
        let ends_with = |phrase: &str| text.trim_end().ends_with(phrase.trim_end());
        let section =
            if reasoning.is_some_and(|it| ends_with(it.opener)) { Section::Reasoning } else { Section::Undecided };
        return Ok(Prompt {
            skips_reasoning: reasoning.is_some_and(|it| ends_with(it.closer)),
            text,
            has_breaks,
            section,
        });
    }

    let last = chat.messages.last_mut().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let last =
        last.ok_or_else(|| error!(InvalidInput, "only an assistant's message without calls can be continued"))?;
    let is_reasoning = reasoning.is_some_and(|it| last.content.rfind(it.opener) > last.content.rfind(it.closer));
    last.content += CUT;
    let mut text = render_adapted(template, chat)?;
    let end = text.rfind(CUT).ok_or_else(|| error!(InvalidInput, "the chat template leaves the last message out"))?;
    text.truncate(end);
    let section = if is_reasoning { Section::Reasoning } else { Section::Answer };
    Ok(Prompt { text, has_breaks, section, skips_reasoning: !is_reasoning })
}

type Change<'a> = &'a dyn Fn(&mut Vec<Message>);

/// An agent sends its history again with every request, so a refusal would end its session. Each change here is made
/// only if the template refuses the conversation, or leaves a part of it out, without it.
fn render_adapted(template: &Template, chat: Chat) -> Result<String> {
    let mut first = None;
    let has_parallel_calls = chat.messages.iter().any(|message| message.tool_calls.len() > 1);
    let in_turns = has_parallel_calls.then(|| Chat { messages: one_call_a_turn(&chat.messages), ..chat.clone() });
    for mut chat in [chat].into_iter().chain(in_turns) {
        let calls_to_text = |messages: &mut Vec<Message>| calls_to_text(&*template.format, messages);
        let changes: [Change; 4] = [&late_instructions_to_user, &open_with_user, &only_two_roles, &merge_turns];
        let mut changes = (!template.reads_calls).then_some(&calls_to_text as Change).into_iter().chain(changes);
        loop {
            first.get_or_insert(match template.try_render(&chat) {
                Ok(text) if shows_everything(template, &chat) => return Ok(text),
                Ok(text) => Ok(text),
                Err(Failure::Refused(error)) => Err(error),
                Err(Failure::Other(error)) => return Err(error),
            });
            let before = chat.messages.clone();
            let has_effect = |change: Change| {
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

/// A template may trim or escape a message, so this renders the chat again with a plain word in each that is at risk.
fn shows_everything(template: &Template, chat: &Chat) -> bool {
    if !template.reads_calls && chat.messages.iter().any(|message| !message.tool_calls.is_empty()) {
        return false;
    }
    let is_at_risk = |role| role == Role::System || role == Role::Tool && !template.reads_calls;
    let count = chat.messages.iter().filter(|message| is_at_risk(message.role)).count();
    count == 0 || {
        let mut chat = chat.clone();
        chat.messages.iter_mut().filter(|message| is_at_risk(message.role)).for_each(|it| it.content += probe::WORD);
        !template.try_render(&chat).is_ok_and(|text| text.matches(probe::WORD).count() < count)
    }
}

/// Most templates write no ids, so only its place tells the model which call a result answers.
fn order_results(messages: &mut [Message]) {
    for exchange in messages.chunk_by_mut(|last, next| next.role != Role::Assistant || last.role == Role::Assistant) {
        let ids: Vec<_> = exchange.iter().flat_map(|turn| &turn.tool_calls).map(|call| call.id.clone()).collect();
        let places: HashMap<_, _> = ids.iter().zip(0..).collect();
        let mut results: Vec<_> = exchange.iter_mut().filter(|message| message.role == Role::Tool).collect();
        if places.len() == ids.len() && results.iter().all(|result| places.contains_key(&result.tool_call_id)) {
            let mut ordered: Vec<_> = results.iter_mut().map(|it| std::mem::replace(*it, Message::tool(""))).collect();
            ordered.sort_by_key(|result| places[&result.tool_call_id]);
            results.into_iter().zip(ordered).for_each(|(place, result)| *place = result);
        }
    }
}

/// Writes the calls into their turn's text.
fn calls_to_text(format: &dyn ChatFormat, messages: &mut [Message]) {
    for message in messages {
        for call in std::mem::take(&mut message.tool_calls) {
            let gap = if message.content.is_empty() { "" } else { "\n" };
            message.content.extend([gap, &format.call_as_text(&call)]);
        }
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
