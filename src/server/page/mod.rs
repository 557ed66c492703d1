//! The chat page, as one document.

use axum::http::header;
use axum::response::{Html, IntoResponse};

use crate::Info;

/// The page may run its own script and ask its own server, and nothing else.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                      connect-src 'self'; img-src data:; frame-ancestors 'none'";
const SCRIPT: &str = concat!(
    include_str!("client.js"),
    include_str!("text.js"),
    include_str!("pictures.js"),
    include_str!("turn.js"),
    include_str!("chat.js")
);
/// The built-in model's name, and the size of its vocabulary.
const TOY: (&str, usize) = ("demo", 768);

pub(super) fn response(info: &Info) -> impl IntoResponse + Clone + use<> {
    let is_toy = (&*info.model, info.vocabulary) == TOY;
    let page = include_str!("index.html")
        .replace("/* style */", include_str!("style.css"))
        .replace("/* script */", &format!("const IS_TOY = {is_toy};\n{SCRIPT}"));
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(page))
}
