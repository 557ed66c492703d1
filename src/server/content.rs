//! The text and the images of a message, as all three chat routes have them.

use std::cell::Cell;

use axum::http::StatusCode;
use serde_json::Value;

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::sight::{Sight, TOWER_WANTED};
use crate::{Image, Message};

/// Stands for what the model cannot take in a tool's result or an earlier turn. A refusal would come again with every
/// later request.
pub(super) const NOT_TEXT: &str = "[Here is an image or a file, which this model cannot see.]";

pub(super) enum Part {
    Text(String),
    Image(Image),
}

/// Reads the images of one request.
pub(super) struct Images {
    sight: Sight,
    count: Cell<usize>,
    has_refused: Cell<bool>,
}

impl Images {
    pub fn new(sight: Sight) -> Self {
        Self { sight, count: Cell::new(0), has_refused: Cell::new(false) }
    }

    /// Whether an error that is on its way out is about an image.
    pub fn has_refused(&self) -> bool {
        self.has_refused.get()
    }

    /// Takes a part whose `type` says that it is an image. One that `is_new` is in the last message, and no tool's.
    pub fn read(&self, part: Fields, is_new: bool, read: fn(&mut Fields) -> ApiResult<Image>) -> ApiResult<Part> {
        let part = match self.sight {
            Sight::Unknown => {
                Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, TOWER_WANTED, "the tower is not open"))
            }
            Sight::Blind => unreadable(&part, is_new, "is an image, and the model takes no images"),
            Sight::Seeing => self.counted(part, read),
        };
        part.inspect_err(|_| self.has_refused.set(true))
    }

    fn counted(&self, mut part: Fields, read: fn(&mut Fields) -> ApiResult<Image>) -> ApiResult<Part> {
        // The library checks this too, but only after every header has been read.
        let most = Image::MAX_PER_REQUEST;
        if self.count.replace(self.count.get() + 1) >= most {
            return Err(part.invalid("type", &format!("is one image too many; the limit is {most} in a request")));
        }
        read(&mut part).map(Part::Image)
    }
}

/// A part of a `type` that the model cannot take.
pub(super) fn unreadable(part: &Fields, is_new: bool, problem: &str) -> ApiResult<Part> {
    if is_new { Err(part.unsupported("type", problem)) } else { Ok(Part::Text(NOT_TEXT.into())) }
}

/// The field `name`, which holds an image as text.
pub(super) fn image(fields: &mut Fields, name: &str, read: fn(&str) -> crate::Result<Image>) -> ApiResult<Image> {
    let text: String = fields.required(name)?;
    read(&text).map_err(|error| fields.invalid(name, &format!("cannot be used: {error}")))
}

/// OpenAI's `image_url`. It is an object on the chat route and a string on the other, and clients mix those up.
pub(super) fn image_url(part: &mut Fields) -> ApiResult<Image> {
    if part.peek("file_id").is_some() {
        return Err(part.unsupported("file_id", "needs stored files; send the image as a data URL in `image_url`"));
    }
    if part.peek("image_url").is_some_and(Value::is_object) {
        let object = part.required("image_url")?;
        return image(&mut part.nested("image_url", object)?, "url", Image::from_data_url);
    }
    image(part, "image_url", Image::from_data_url)
}

/// Appends the parts. The `separator` goes only between two texts, since templates put nothing round an image.
pub(super) fn append(mut message: Message, parts: Vec<Part>, separator: &str) -> Message {
    let mut gap = "";
    for part in parts {
        (message, gap) = match part {
            Part::Text(text) => (message.with_text(gap).with_text(text), separator),
            Part::Image(image) => (message.with_image(image), ""),
        };
    }
    message
}

/// The parts of the field `name`, in a place that has no room for images.
pub(super) fn only_texts(parts: Vec<Part>, fields: &Fields, name: &str) -> ApiResult<Vec<String>> {
    let text = |part| match part {
        Part::Text(text) => Ok(text),
        Part::Image(_) => Err(fields.invalid(name, "cannot have an image; put it in a user's message")),
    };
    parts.into_iter().map(text).collect()
}
