//! The routes and what they share.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::ServerConfig;
use super::access::{self, Intake};
use super::error::{ApiError, ApiResult};
use super::generation::Generation;
use super::metrics::{self, Metrics};
use super::request::{self, Route};
use super::response::{Responder, unix_time};
use crate::Engine;

struct Server {
    engine: Engine,
    config: ServerConfig,
    model: String,
    started: u64,
    intake: Intake,
    metrics: Arc<Metrics>,
}

type Shared = State<Arc<Server>>;

pub(super) fn new(engine: Engine, config: ServerConfig) -> Router {
    let model = config.model_name.clone().unwrap_or_else(|| engine.info().model.clone());
    let (intake, metrics) = (Intake::new(config.body_limit), Arc::new(Metrics::new()));
    let server = Arc::new(Server { engine, config, model, started: unix_time(), intake, metrics });
    let generate_on = |route| post(move |State(server): Shared, body: Body| generate(server, route, body));
    Router::new()
        .route("/v1/chat/completions", generate_on(Route::Chat))
        .route("/v1/completions", generate_on(Route::Completion))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model_by_name))
        .route("/metrics", get(metrics_page))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize))
        .route("/health", get(health))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route takes another method")
        })
        .with_state(server)
}

impl Server {
    fn refuse(&self, error: ApiError) -> Response {
        self.metrics.count_refusal(error.code);
        tracing::info!(status = error.status.as_u16(), code = %error.code, "request refused");
        error.into_response()
    }

    fn model_json(&self) -> Value {
        let (id, context) = (&self.model, self.engine.info().context);
        json!({"id": id, "object": "model", "created": self.started, "owned_by": "redraft", "max_model_len": context})
    }

    /// Whatever has ended the engine's service, it is a 503: another replica can answer.
    fn health(&self) -> ApiResult<()> {
        self.engine.health().map_err(|error| {
            let mut error = ApiError::from(error);
            error.status = StatusCode::SERVICE_UNAVAILABLE;
            error
        })
    }
}

async fn authorize(State(server): Shared, request: Request, next: Next) -> Response {
    if let Some(Err(error)) = server.config.api_key.as_ref().map(|key| access::check_key(request.headers(), key)) {
        access::discard(request.into_body().into_data_stream());
        return server.refuse(error);
    }
    next.run(request).await
}

async fn generate(server: Arc<Server>, route: Route, body: Body) -> Response {
    let (arrived, shared) = (Instant::now(), server.clone());
    let queued = server.intake.take(body, move |body| {
        shared.health()?;
        let (request, delivery) = request::parse(route, body, shared.config.speculation)?;
        Ok((shared.engine.stream(request)?.into_async(), delivery))
    });
    match queued.await {
        Ok((events, delivery)) => {
            let responder = Responder::new(server.engine.clone(), server.model.clone(), delivery);
            Generation::new(events, responder, server.metrics.clone(), arrived).respond(server.config.keep_alive).await
        }
        Err(error) => server.refuse(error),
    }
}

async fn models(State(server): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [server.model_json()]}))
}

async fn model_by_name(State(server): Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    if name.is_ok_and(|name| *name == server.model) {
        return Ok(Json(server.model_json()));
    }
    Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format!("this server has only {:?}", server.model)))
}

async fn health(State(server): Shared) -> ApiResult<Json<Value>> {
    server.health().map(|()| Json(json!({"status": "ok"})))
}

async fn metrics_page(State(server): Shared) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.page(&server.engine)).into_response()
}
