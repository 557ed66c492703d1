//! The routes and what they share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Instant;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::access::{self, Arrival, Caller, Intake};
use super::backlog::Backlog;
use super::call::{Call, Context, unix_time};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::generation::Generation;
use super::metrics::{self, Metrics};
use super::origin::Allowed;
use super::sight::{Sight, TOWER_WANTED, TowerOpener};
use super::{ServerConfig, anthropic, infill, openai, page, responses, tokens};
use crate::Engine;

const MAX_LOGGED_NAME: usize = 80;

struct Server {
    context: Context,
    started: u64,
    allowed: Allowed,
    intake: Intake,
    tower: TowerOpener,
    unread_bytes: Arc<AtomicUsize>,
    metrics: Arc<Metrics>,
}

type Shared = State<Arc<Server>>;
/// What a route makes of its body.
type Translate<T> = fn(Fields, &Context) -> ApiResult<T>;

/// A server that `stands_alone` also has the page, and answers for unknown routes.
pub(super) fn new(engine: Engine, config: ServerConfig, stands_alone: bool) -> Router {
    let model = config.model_name.clone().unwrap_or_else(|| engine.info().model.clone());
    let (intake, metrics, allowed) = (Intake::new(config.body_limit), Arc::new(Metrics::new()), Allowed::new(&config));
    let (cors, started) = (allowed.cors(), unix_time());
    let context = Context { engine, config: Arc::new(config), model, caller: Caller::default(), sight: Sight::Unknown };
    let (tower, unread_bytes) = Default::default();
    let server = Arc::new(Server { context, started, allowed, intake, tower, unread_bytes, metrics });
    let generates = |route| {
        post(move |State(server): Shared, Extension(caller), uri: Uri, body: Body| {
            generate(server, caller, route, uri, body)
        })
    };
    let answers = |route| post(move |State(server): Shared, uri: Uri, body: Body| answer(server, route, uri, body));
    let mut router = Router::new()
        .route("/v1/chat/completions", generates(openai::chat))
        .route("/v1/completions", generates(openai::completion))
        .route("/v1/responses", generates(responses::create))
        .route("/v1/messages", generates(anthropic::create))
        .route("/v1/messages/count_tokens", answers(anthropic::count_tokens))
        .route("/infill", generates(infill::create))
        .route("/tokenize", answers(tokens::tokenize))
        .route("/detokenize", answers(tokens::detokenize))
        .route("/apply-template", answers(tokens::apply_template))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model_by_name))
        .route("/metrics", get(metrics_page))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize))
        .route("/health", get(health));
    if stands_alone {
        let page = page::response(server.context.engine.info());
        router = router.route("/", get(page)).fallback(async |State(server): Shared, uri: Uri| {
            server.refuse(ApiError::new(StatusCode::NOT_FOUND, "unknown_url", "there is no such route"), &uri)
        });
    }
    let router = router.method_not_allowed_fallback(async |State(server): Shared, uri: Uri| {
        let error =
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route takes another method");
        server.refuse(error, &uri)
    });
    let router = router.layer(middleware::from_fn_with_state(server.clone(), screen));
    cors.into_iter().fold(router.with_state(server), Router::layer)
}

/// A route or a parameter as the log may have it. The client chose it, so anything but a plain name is left out.
fn loggable(name: &str) -> &str {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_-.[]".contains(&byte));
    if is_plain && name.len() <= MAX_LOGGED_NAME { name } else { "(unusual)" }
}

impl Server {
    fn refuse(&self, error: ApiError, uri: &Uri) -> Response {
        self.metrics.count_refusal(error.code);
        let (route, param) = (loggable(uri.path()), error.param.as_deref().map(loggable));
        tracing::info!(status = error.status.as_u16(), code = %error.code, route, param, "request refused");
        error.respond(uri.path())
    }

    /// Hands a request on, unless its check has failed.
    async fn pass(&self, checked: ApiResult<()>, request: Request, next: Next) -> Response {
        let Err(error) = checked else { return next.run(request).await };
        let response = self.refuse(error, request.uri());
        access::discard(request.into_body().into_data_stream());
        response
    }

    fn model_json(&self) -> Value {
        let (id, context) = (&self.context.model, self.context.engine.info().context);
        json!({"id": id, "object": "model", "created": self.started, "owned_by": "redraft", "max_model_len": context})
    }

    /// Runs `translate` on a body in the arrival's turn, and once more if that has asked for the tower.
    async fn translate<T: Send + 'static>(
        &self,
        (arrival, body): (&Arrival<'_>, Vec<u8>),
        caller: Caller,
        translate: impl Fn(Fields, &Context) -> ApiResult<T> + Send + Sync + 'static,
    ) -> ApiResult<T> {
        let work = Arc::new(move |context: Context| translate(Fields::parse(&body)?, &context));
        let run = |sight| {
            let (work, context) = (work.clone(), Context { caller: caller.clone(), sight, ..self.context.clone() });
            arrival.run(false, move || work(context))
        };
        match run(self.tower.known()).await {
            Err(error) if error.code == TOWER_WANTED => run(self.tower.open(self.context.engine.clone()).await?).await,
            translated => translated,
        }
    }

    /// Whatever has stopped the engine's service, it is a 503: another replica can answer.
    fn health(&self) -> ApiResult<()> {
        self.context.engine.health().map_err(|error| {
            let mut error = ApiError::from(error);
            error.status = StatusCode::SERVICE_UNAVAILABLE;
            error
        })
    }
}

async fn screen(State(server): Shared, request: Request, next: Next) -> Response {
    server.pass(server.allowed.check(request.headers()), request, next).await
}

async fn authorize(State(server): Shared, mut request: Request, next: Next) -> Response {
    let caller = Caller::identify(request.headers(), &server.context.config);
    let checked = caller.map(|caller| drop(request.extensions_mut().insert(caller)));
    server.pass(checked, request, next).await
}

async fn generate(server: Arc<Server>, caller: Caller, translate: Translate<Call>, uri: Uri, body: Body) -> Response {
    let arrived = Instant::now();
    let queued = async {
        let (arrival, body) = server.intake.take(body).await?;
        server.health()?;
        let call = server.translate((&arrival, body), caller, translate).await?;
        let (Call { requests, choices, stream, is_constrained, awaits_prompt, writer }, engine) =
            (call, server.context.engine.clone());
        let streams = arrival.run(is_constrained, move || Ok(engine.stream_batch(requests, choices)?)).await?;
        let backlog = Backlog::new(server.context.config.unread_limit, server.unread_bytes.clone());
        Ok((Generation::new(streams, writer, backlog, (server.metrics.clone(), arrived)), stream, awaits_prompt))
    };
    match queued.await {
        Ok((mut generation, true, awaits_prompt)) => {
            let keep_alive = server.context.config.keep_alive;
            if awaits_prompt && let Err(error) = generation.await_prompt(keep_alive).await {
                return error.respond(uri.path());
            }
            generation.streamed(keep_alive)
        }
        Ok((generation, false, _)) => generation.whole().await.unwrap_or_else(|error| error.respond(uri.path())),
        Err(error) => server.refuse(error, &uri),
    }
}

async fn answer(server: Arc<Server>, translate: Translate<Value>, uri: Uri, body: Body) -> Response {
    let answered = async {
        let (arrival, body) = server.intake.take(body).await?;
        let backlog = Backlog::new(server.context.config.unread_limit, server.unread_bytes.clone());
        let held = move |fields, context: &Context| backlog.hold(translate(fields, context)?.to_string().into());
        server.translate((&arrival, body), Caller::default(), held).await
    };
    match answered.await {
        Ok(body) => ([(header::CONTENT_TYPE, "application/json")], body).into_response(),
        Err(error) => server.refuse(error, &uri),
    }
}

async fn models(State(server): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [server.model_json()]}))
}

async fn model_by_name(State(server): Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    if name.is_ok_and(|name| *name == server.context.model) {
        return Ok(Json(server.model_json()));
    }
    Err(ApiError::new(
        StatusCode::NOT_FOUND,
        "model_not_found",
        format!("this server has only {:?}", server.context.model),
    ))
}

async fn health(State(server): Shared) -> ApiResult<Json<Value>> {
    server.health().map(|()| Json(json!({"status": "ok"})))
}

async fn metrics_page(State(server): Shared) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.page(&server.context.engine)).into_response()
}
