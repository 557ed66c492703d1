//! Changes that bring a conversation into a shape that a template takes.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::format::ChatFormat;
use super::{Message, Role};

/// Gives each tool OpenAI's wrapper and a description, which some templates cannot do without.
pub(super) fn complete_tools(tools: &mut [Value]) {
    for tool in tools.iter_mut().filter(|tool| tool.is_object()) {
        if tool.get("function").is_none() {
            *tool = json!({"type": "function", "function": tool.take()});
        }
        if tool["function"].is_object() && tool["function"]["description"].is_null() {
            tool["function"]["description"] = "".into();
        }
    }
}

/// Gives a call whose id does not `fit` one of nine characters, and its result too. The ids count up, so that a longer
/// conversation begins with the same prompt.
pub(super) fn number_calls(messages: &mut [Message], fits: fn(&str) -> bool) {
    let (mut count, mut open, mut follows_calls) = (0, VecDeque::new(), false);
    let mut fitting = |id: &Option<String>| {
        count += 1;
        id.clone().filter(|id| fits(id)).or(Some(format!("c{count:08}")))
    };
    for message in messages {
        if message.role == Role::Assistant && !follows_calls {
            open.clear();
        }
        follows_calls = message.role == Role::Assistant;
        for call in &mut message.tool_calls {
            let id = fitting(&call.id);
            open.push_back((std::mem::replace(&mut call.id, id.clone()), id));
        }
        if message.role == Role::Tool {
            let own = open.iter().position(|(given, _)| *given == message.tool_call_id).unwrap_or(0);
            message.tool_call_id = open.remove(own).map_or_else(|| fitting(&message.tool_call_id), |(_, id)| id);
        }
    }
}

/// Most templates write no ids, so only its place tells the model which call a result answers.
pub(super) fn order_results(messages: &mut [Message]) {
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

/// A result that does not follow the turn with its call becomes the user's text, where a template would drop or refuse it.
pub(super) fn stray_results_to_user(messages: &mut [Message]) {
    let mut open_calls = 0;
    for message in messages {
        match message.role {
            Role::Tool if open_calls > 0 => open_calls -= 1,
            Role::Tool => *message = Message::user(std::mem::take(&mut message.content)),
            _ => open_calls = message.tool_calls.len(),
        }
    }
}

/// Writes the calls into their turn's text.
pub(super) fn calls_to_text(format: &dyn ChatFormat, messages: &mut [Message]) {
    for message in messages {
        for call in std::mem::take(&mut message.tool_calls) {
            let gap = if message.content.is_empty() { "" } else { "\n" };
            message.content.extend([gap, &format.call_as_text(&call)]);
        }
    }
}

/// For templates that take only one call in a turn. Each is followed by its result.
pub(super) fn one_call_a_turn(messages: &[Message]) -> Vec<Message> {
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

pub(super) fn late_instructions_to_user(messages: &mut Vec<Message>) {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    for message in messages[leading..].iter_mut().filter(|message| message.role == Role::System) {
        message.role = Role::User;
    }
    if leading > 1 {
        let texts: Vec<String> = messages.drain(..leading).map(|message| message.content).collect();
        messages.insert(0, Message::system(texts.join("\n\n")));
    }
}

pub(super) fn open_with_user(messages: &mut Vec<Message>) {
    let first = usize::from(messages[0].role == Role::System);
    match messages.get(first) {
        None => messages[0].role = Role::User,
        Some(message) if message.role == Role::User && !message.content.trim_start().starts_with('<') => {}
        Some(_) => messages.insert(first, Message::user("")),
    }
}

pub(super) fn instructions_to_first_user(messages: &mut Vec<Message>) {
    if matches!(&messages[..], [first, second, ..] if (first.role, second.role) == (Role::System, Role::User)) {
        messages[0].role = Role::User;
        merge_turns(messages);
    }
}

#[allow(clippy::ptr_arg)]
pub(super) fn only_two_roles(messages: &mut Vec<Message>) {
    for message in messages.iter_mut().filter(|message| message.role != Role::Assistant) {
        (message.role, message.tool_call_id) = (Role::User, None);
    }
}

pub(super) fn merge_turns(messages: &mut Vec<Message>) {
    messages.dedup_by(|next, turn| {
        let merges = next.role == turn.role && next.role != Role::Tool;
        if merges {
            let gap = if turn.content.is_empty() || next.content.is_empty() { "" } else { "\n\n" };
            turn.content.extend([gap, &next.content]);
            turn.tool_calls.append(&mut next.tool_calls);
            turn.reasoning = turn.reasoning.take().or(next.reasoning.take());
        }
        merges
    });
}
