//! Errors in OpenAI's shape, and in Anthropic's.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{Error, ErrorKind};

pub(super) type ApiResult<T> = Result<T, ApiError>;

/// On this code, Anthropic's clients go on without a stored thread.
pub(super) const NO_THREADS: &str = "thread_unsupported_request";

/// The message may quote the request, so it goes to the client and never to the log.
#[derive(Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    pub param: Option<String>,
    /// What was generated before the failure.
    partial_text: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None, partial_text: String::new() }
    }

    pub fn internal(message: &str) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// A 400 that names the parameter.
    pub fn parameter(code: &'static str, param: String, problem: impl std::fmt::Display) -> Self {
        let message = format!("`{param}` {problem}");
        Self { param: Some(param), ..Self::new(StatusCode::BAD_REQUEST, code, message) }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        if !self.partial_text.is_empty() {
            error["partial_text"] = json!(self.partial_text);
        }
        json!({"error": error})
    }

    pub fn anthropic_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code shortens its conversation on these words.
        let cue = if self.code == "context_length_exceeded" { "prompt is too long: " } else { "" };
        let mut error = json!({"type": kind, "message": format!("{cue}{}", self.message)});
        if self.code == NO_THREADS {
            error["details"] = json!({"error_code": self.code});
        }
        json!({"type": "error", "error": error})
    }

    /// The response in the shape that the clients of `path` know.
    pub fn respond(self, path: &str) -> Response {
        let body = if path.starts_with("/v1/messages") { self.anthropic_json() } else { self.json() };
        let mut response = (self.status, Json(body)).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind() {
            // Once a model is loaded, only a request can ask for what it does not have.
            ErrorKind::InvalidInput | ErrorKind::Unsupported => (StatusCode::BAD_REQUEST, "invalid_request"),
            ErrorKind::TooLong => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            ErrorKind::Busy => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            ErrorKind::DeviceLost => (StatusCode::SERVICE_UNAVAILABLE, "device_lost"),
            ErrorKind::Unreachable => (StatusCode::SERVICE_UNAVAILABLE, "worker_unreachable"),
            ErrorKind::OutOfMemory => (StatusCode::SERVICE_UNAVAILABLE, "out_of_memory"),
            ErrorKind::ShutDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            ErrorKind::NonFinite => (StatusCode::INTERNAL_SERVER_ERROR, "non_finite_logits"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        // Some clients look for these words, and not for the code, before they shorten a conversation.
        let message = match error.kind() {
            ErrorKind::TooLong => format!("the request is longer than the model's context length: {error}"),
            _ => error.to_string(),
        };
        Self { partial_text: error.text().into(), ..Self::new(status, code, message) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond("")
    }
}
