//! Carries a chat's images through its template, and writes them into the prompt as Qwen3.5's template does.
//!
//! While a chat is adapted and rendered, each image is a numbered placeholder in its message's text. So whatever moves
//! or joins texts does the same to the images, and the prompt shows which of them arrived, and where.

use super::escape::Markers;
use super::message::Part;
use super::vocabulary::BREAK;
use super::{Chat, Prompt, Role};
use crate::error::{Result, ensure, error};
use crate::images::Image;

pub(super) const START: &str = "<|vision_start|>";
pub(super) const PAD: &str = "<|image_pad|>";
pub(super) const END: &str = "<|vision_end|>";
/// A noncharacter on both sides of a placeholder's number.
const EDGE: char = '\u{fdd2}';
/// The template argument that puts `Picture 1: ` before the first image, and so on.
const LABELS: &str = "add_vision_id";

/// The images that have been taken out of a chat.
pub(super) struct Pictures {
    images: Vec<Image>,
    has_labels: bool,
}

impl Pictures {
    /// Leaves a placeholder for each image.
    pub fn take(chat: &mut Chat, markers: &Markers) -> Result<Self> {
        let (count, most) = (chat.messages.iter().map(|it| it.images.len()).sum::<usize>(), Image::MAX_PER_REQUEST);
        ensure!(count <= most, InvalidInput, "the chat has {count} images; the limit is {most}");
        if count > 0 {
            // The replacement has as many bytes, so the images keep their places.
            markers.reserve(EDGE, chat);
        }
        let mut images = Vec::new();
        for message in chat.messages.iter_mut().filter(|message| !message.images.is_empty()) {
            ensure!(message.role != Role::System, InvalidInput, "a system message cannot have images");
            let mut content = String::new();
            for part in message.parts() {
                match part {
                    Part::Text(text) => content += text,
                    Part::Image(image) => {
                        content += &format!("{EDGE}{}{EDGE}", images.len());
                        images.push(image.clone());
                    }
                }
            }
            (message.content, message.images) = (content, Vec::new());
        }
        Ok(Self { images, has_labels: chat.template_args.get(LABELS).is_some_and(|it| it == true) })
    }

    /// Afterwards every pad token in the prompt is an image.
    pub fn put_into(self, prompt: &mut Prompt) -> Result<()> {
        if prompt.text.contains(PAD) {
            prompt.text = prompt.text.replace(PAD, &format!("{}{BREAK}{}", &PAD[..1], &PAD[1..]));
            prompt.has_breaks = true;
        }
        if self.images.is_empty() {
            return Ok(());
        }
        let rendered = std::mem::take(&mut prompt.text);
        let (mut pieces, mut is_shown) = (rendered.split(EDGE), vec![false; self.images.len()]);
        prompt.text.extend(pieces.next());
        while let Some(number) = pieces.next() {
            let index = number.parse().ok().filter(|&index: &usize| index < self.images.len());
            let (index, text) =
                index.zip(pieces.next()).ok_or_else(|| error!(InvalidInput, "the chat template cuts an image off"))?;
            is_shown[index] = true;
            prompt.images.push(self.images[index].clone());
            prompt.text.extend(self.has_labels.then(|| format!("Picture {}: ", prompt.images.len())));
            prompt.text.extend([START, PAD, END, text]);
        }
        match is_shown.iter().position(|is_shown| !is_shown) {
            Some(index) => Err(error!(InvalidInput, "the chat template leaves image {} out", index + 1)),
            None => Ok(()),
        }
    }
}
