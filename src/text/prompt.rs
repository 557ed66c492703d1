//! From a chat to its prompt, in a shape that the model's template takes.

use super::escape::Markers;
use super::history::{
    calls_to_text, instructions_to_first_user, late_instructions_to_user, merge_turns, one_call_a_turn, only_two_roles,
    open_with_user, order_results,
};
use super::output::Section;
use super::pictures::Pictures;
use super::template::{Failure, Template};
use super::vocabulary::BREAK;
use super::{Chat, Message, Role, plain_tools, probe};
use crate::error::{Result, ensure, error};
use crate::images::Image;

/// Marks where a reply that is to be continued stops. It starts with a noncharacter, so no text has it.
const CUT: &str = "\u{fdd1}cut";
const MAX_TEMPLATE_ARGS_BYTES: usize = 64 << 10;

/// A rendered chat.
pub(crate) struct Prompt {
    /// The text may hold [`BREAK`]s.
    pub(super) text: String,
    pub(super) has_breaks: bool,
    /// One for each pad token in the text.
    pub(super) images: Vec<Image>,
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
    let pictures = Pictures::take(&mut chat, markers)?;
    let mut prompt = render(template, markers, chat)?;
    pictures.put_into(&mut prompt)?;
    Ok(prompt)
}

fn render(template: &Template, markers: &Markers, mut chat: Chat) -> Result<Prompt> {
    let has_breaks = !chat.reads_special_tokens && markers.escape(&mut chat);
    if !chat.tools.is_empty() && template.has_plain_tools() {
        plain_tools::write_as_text(&*template.format, &mut chat);
    }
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
            images: Vec::new(),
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
    Ok(Prompt { text, has_breaks, images: Vec::new(), section, skips_reasoning: !is_reasoning })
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
        let changes: [Change; 6] = [
            &late_instructions_to_user,
            &open_with_user,
            &merge_turns,
            &instructions_to_first_user,
            &only_two_roles,
            &merge_turns,
        ];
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
