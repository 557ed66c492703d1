//! The engine as its users hold it.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::cache::PrefixCache;
use super::job::Job;
use super::prepare::Preparer;
use super::queue::Queue;
use super::scheduler::Scheduler;
use super::vision::Vision;
use super::{Backend, EngineBuilder, MemoryPlan, Reply, Request, Stream};
use crate::Result;
use crate::error::{ensure, error};
use crate::speculate::Decoder;
use crate::text::Text;
use crate::weights::{SamplingDefaults, Source};

/// A user's drafter runs on the engine's thread, and Python's limits on recursion count on a main thread's stack.
const STACK_BYTES: usize = 8 << 20;
const MAX_BATCH_REPLIES: usize = 1024;
const MAX_BATCH_TOKENS: usize = 4 << 20;

/// A loaded model that serves requests. Clones share it, and it stops when the last clone and stream are dropped.
///
/// ```
/// use redraft::{Engine, Message, Request};
///
/// let engine = Engine::demo().slots(2).build()?;
/// let reply = engine.generate(Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]))?;
/// assert!(reply.text.starts_with("Ada the fox lived in the forest."));
/// assert_eq!(engine.decode(&engine.encode("Ada")?), "Ada");
/// engine.shutdown();
/// assert!(engine.health().is_err());
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    info: Info,
    text: Arc<Text>,
    preparer: Preparer,
    queue: Arc<Queue>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What an [`Engine`] has loaded, and where.
///
/// ```
/// let engine = redraft::Engine::demo().backend(redraft::Backend::Cpu).context(512).build()?;
/// assert_eq!((engine.info().context, engine.info().max_drafts), (512, 15));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The target's name.
    pub model: String,
    /// The drafter's name, `mtp`, `copy` or `custom`.
    pub drafter: Option<String>,
    /// The most drafts in a round; 0 without a drafter.
    pub max_drafts: usize,
    /// The most drafts in a tree; 0 without a drafter.
    pub max_tree_drafts: usize,
    /// [`Backend::Vulkan`] or [`Backend::Cpu`].
    pub backend: Backend,
    /// The device's name.
    pub device: String,
    /// The length of a row of logits.
    pub vocabulary: usize,
    /// The most tokens in one request, prompt and reply together.
    pub context: usize,
    /// The most requests that run at once.
    pub slots: usize,
    /// What was allocated.
    pub memory: MemoryPlan,
    /// What a user should be told: why this device and this drafter were chosen, and what runs elsewhere.
    pub notes: Vec<String>,
}

/// How busy an [`Engine`] is.
///
/// ```
/// let engine = redraft::Engine::demo().build()?;
/// assert_eq!((engine.status().active, engine.status().queued), (0, 0));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Replies that have a slot.
    pub active: usize,
    /// Replies that wait for one.
    pub queued: usize,
    /// Prefixes in the cache.
    pub checkpoints: usize,
}

impl Engine {
    /// Starts from a GGUF file, a Hugging Face folder, or `hf:OWNER/REPO[/FILE]`.
    pub fn builder(model: impl AsRef<Path>) -> EngineBuilder {
        EngineBuilder::new(Source::Path(model.as_ref().into()), None)
    }

    /// Starts from the built-in toy model and its drafter.
    #[cfg(any(test, feature = "demo"))]
    pub fn demo() -> EngineBuilder {
        EngineBuilder::new(Source::DEMO, Some(Source::DEMO))
    }

    pub(super) fn start(
        info: Info,
        (text, vision): (Arc<Text>, Vision),
        sampling: SamplingDefaults,
        (decoder, cache): (Decoder, PrefixCache),
        waiting: usize,
        recalls: bool,
    ) -> Result<Self> {
        let queue = Arc::new(Queue::new(info.slots.saturating_add(waiting)));
        let scheduler = Scheduler::new(decoder, cache, text.clone(), queue.clone(), vision.turns.clone(), recalls);
        let thread =
            std::thread::Builder::new().name("redraft".into()).stack_size(STACK_BYTES).spawn(move || scheduler.run());
        let thread = thread.map_err(|cause| error!(Internal, "the engine's thread did not start: {cause}"))?;
        let preparer = Preparer::new(text.clone(), vision, sampling, &info);
        Ok(Self(Arc::new(Inner { info, text, preparer, queue, thread: Mutex::new(Some(thread)) })))
    }

    /// Generates a whole reply. An error carries the tokens produced before it.
    pub fn generate(&self, request: Request) -> Result<Reply> {
        self.stream(request)?.wait()
    }

    /// Checks and tokenizes a request on this thread, compiles its constraint there, and queues it.
    pub fn stream(&self, request: Request) -> Result<Stream> {
        Ok(self.stream_batch([request], 1)?.remove(0))
    }

    /// Queues `choices` replies to each request, or none if one is refused. The streams are in that order, and a
    /// request's choices have consecutive seeds. Together they take one place in the queue, and take turns
    /// at the slots with other calls.
    pub fn stream_batch(&self, requests: impl IntoIterator<Item = Request>, choices: usize) -> Result<Vec<Stream>> {
        self.health()?;
        let (mut jobs, mut streams, mut tokens) = (Vec::new(), Vec::new(), 0);
        for request in requests {
            let fits = choices <= MAX_BATCH_REPLIES - jobs.len();
            ensure!(fits, InvalidInput, "a batch may have at most {MAX_BATCH_REPLIES} replies");
            let prepared = self.0.preparer.prepare(request)?;
            tokens += prepared.ids.len() * choices;
            ensure!(
                tokens <= MAX_BATCH_TOKENS,
                InvalidInput,
                "a batch may have at most {MAX_BATCH_TOKENS} prompt tokens"
            );
            for choice in 0..choices {
                let (sender, stream) = Stream::new(self.clone(), prepared.ids.clone());
                jobs.push(Job::new(&prepared, choice, sender));
                streams.push(stream);
            }
        }
        self.0.queue.submit(jobs)?;
        Ok(streams)
    }

    /// A request's prompt as text, without running it: for a chat, what the template makes of it.
    ///
    /// ```
    /// # use redraft::{Engine, Message, Request};
    /// let (engine, request) = (Engine::demo().build()?, Request::chat([Message::user("Hello")]));
    /// assert_eq!(engine.render(&request)?, "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n");
    /// assert_eq!(engine.tokenize(&request)?, engine.generate(request.max_tokens(1))?.prompt_ids);
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn render(&self, request: &Request) -> Result<String> {
        self.0.preparer.render(request)
    }

    /// The tokens that the model would see for a request, without running it. They need not fit the context.
    pub fn tokenize(&self, request: &Request) -> Result<Vec<u32>> {
        self.0.preparer.tokenize(request)
    }

    /// The token ids of a text, with nothing added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.text.encode(text, false)
    }

    /// The text of token ids, special tokens included. A space that the tokenizer puts before a text is taken off
    /// again, so use [`token_bytes`](Self::token_bytes) for tokens from the middle of one.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.0.text.decode(ids)
    }

    /// One token's bytes, which may be part of a character. Empty for an id without text.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.text.token_bytes(id)
    }

    /// Whether a reply's text leaves this token out, as it does end tokens and the marks of turns.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.text.is_special(id) || self.0.text.end_ids().contains(&id)
    }

    /// Whether the chat template has no place for tools, so that they are written as plain text and every chat with
    /// tools compiles a grammar.
    pub fn has_plain_tools(&self) -> bool {
        self.0.text.has_plain_tools()
    }

    /// Whether the model has a tower for [`Image`](crate::Image)s. Until the first has come, this looks at the model's
    /// files, and perhaps asks the hub for their names.
    pub fn sees_images(&self) -> bool {
        self.0.text.image_pad_id().is_some() && self.0.preparer.vision.has_tower()
    }

    /// Finds, downloads and checks the tower now, which the first request with an image otherwise does on its caller's
    /// thread.
    pub fn open_tower(&self) -> Result<()> {
        ensure!(self.0.text.image_pad_id().is_some(), Unsupported, "the model takes no images");
        self.0.preparer.vision.encoder().map(drop)
    }

    /// What is loaded, and where.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// How busy the engine is just now.
    pub fn status(&self) -> Status {
        let mut state = self.0.queue.state.lock();
        state.drop_cancelled();
        Status { active: state.running(), queued: state.waiting().count(), checkpoints: state.checkpoints }
    }

    /// The reason why the engine takes no requests, if it takes none: a lost device or a shutdown, which are final,
    /// or a worker that is [`Unreachable`](crate::ErrorKind::Unreachable) just now.
    pub fn health(&self) -> Result<()> {
        self.0.queue.state.lock().health()
    }

    /// Refuses new requests, serves those already taken, and frees the device. It returns when that is done.
    pub fn shutdown(&self) {
        self.0.stop();
    }

    /// Starts a [`shutdown`](Self::shutdown), and returns at once. [`status`](Self::status) tells when nothing is left.
    pub fn close(&self) {
        self.0.queue.close();
    }

    /// Like [`close`](Self::close), and cancels the requests already taken. Unlike [`abort`](Self::abort), it lets the
    /// cache folder save what they have read.
    pub fn close_and_cancel(&self) {
        self.0.queue.close_and_cancel();
    }

    /// Refuses new requests, and ends those already taken with [`ShutDown`](crate::ErrorKind::ShutDown) and their
    /// output so far. It returns at once; the device is freed after the pass under way.
    pub fn abort(&self) {
        self.0.queue.fail(&error!(ShutDown, "the engine has shut down"));
    }

    #[cfg(all(test, feature = "images"))]
    pub(super) fn preparer(&self) -> &Preparer {
        &self.0.preparer
    }

    pub(super) fn queue(&self) -> &Arc<Queue> {
        &self.0.queue
    }

    /// Runs `task` on the engine's thread when no request is running, after emptying the prefix cache.
    pub(super) fn with_decoder<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Decoder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        let mut state = self.0.queue.state.lock();
        state.health()?;
        state.tasks.push_back(Box::new(move |decoder| drop(sender.send(task(decoder)))));
        drop(state);
        self.0.queue.changed.notify_all();
        receiver.recv().unwrap_or_else(|_| Err(error!(Internal, "the engine stopped")))
    }
}

impl Inner {
    fn stop(&self) {
        self.queue.close();
        // The lock is held throughout, so that a second caller waits too.
        let mut thread = self.thread.lock();
        // A waker or a drafter may hold the last clone, on the engine's own thread.
        if let Some(thread) = thread.take().filter(|thread| thread.thread().id() != std::thread::current().id()) {
            // A panic there has already been reported to every request.
            let _ = thread.join();
            self.preparer.vision.stop();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("model", &self.0.info.model).field("device", &self.0.info.device).finish()
    }
}
