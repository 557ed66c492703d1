//! llama.cpp's route for fill-in-the-middle, which its editor plugins call.

mod request;
mod writer;

pub(super) use request::create;
