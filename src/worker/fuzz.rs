//! A worker's session, fed with a real client's requests in which some bytes are changed.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::session::{Budget, Session};
use crate::Result;
use crate::backend::cpu::{self, CpuBackend};
use crate::backend::{Backend, Devices, KvFormat, Op};
use crate::model::{Capacity, Input, Kept, LayerSides, Loader, Model, Placement, Requested};
use crate::remote::backend::RemoteBackend;
use crate::remote::link::Link;
use crate::remote::protocol::{Frame, Operations, Request};
use crate::weights::{self, Source};

/// A session that has loaded a model, and what its client has sent.
pub(super) struct Conversation {
    pub session: Session,
    pub frames: Vec<Frame>,
}

/// A link to a session in this process.
struct Direct {
    conversation: Arc<Mutex<Conversation>>,
    answers: VecDeque<Result<Frame>>,
}

impl Link for Direct {
    fn send(&mut self, frame: Frame) {
        let mut conversation = self.conversation.lock();
        conversation.frames.push(frame.clone());
        self.answers.extend(conversation.session.handle(frame).transpose());
    }

    fn receive(&mut self, _: Duration) -> Result<Option<Frame>> {
        self.answers.pop_front().transpose()
    }
}

pub(super) fn cpu() -> Box<dyn Backend> {
    Box::new(CpuBackend::new(&cpu::Options { threads: Some(1), ..Default::default() }).unwrap())
}

impl Conversation {
    /// Has all layers of a hybrid with experts loaded, and ends with a tree of 4 rows and its rollback.
    pub fn new((backend, is_vulkan): (Box<dyn Backend>, bool)) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/gguf/qwen3-next-bf16.gguf");
        let own = weights::open_target(&Source::Path(path), &|_, _, _| {}).unwrap();
        let target = weights::quantize_target(own.clone(), weights::Recipe::Q8_0, None).unwrap();
        let budget = Arc::new(Budget { memory_bytes: 1 << 28, used_bytes: 0.into() });
        let session = Session::new(budget, backend, is_vulkan, (own, None));
        let welcome = Frame::new(&session.welcome, Vec::new());
        let conversation = Arc::new(Mutex::new(Self { session, frames: Vec::new() }));

        let other = conversation.clone();
        let dial = move || Ok(Box::new(Direct { conversation: other.clone(), answers: [welcome.clone()].into() }) as _);
        let mut devices = Devices::new(cpu());
        let remote = devices.add(Box::new(RemoteBackend::connect("here", Box::new(dial), &target).unwrap()));
        let placement =
            Placement { layers: vec![LayerSides::both(remote); target.layers.len()], ..Placement::on_main(0) };
        let mut sizing = Loader::dry(&mut devices, Capacity::minimal(KvFormat::F16));
        Model::load(&mut sizing, target.clone(), &placement).unwrap();
        let (kv_format, cache_bytes) = (KvFormat::F16, 1 << 20);
        let requested = Requested {
            slots: 2,
            context: 100,
            prefill_chunk: 4,
            kv_format,
            cache_bytes,
            trees: false,
            saves_pages: false,
        };
        let capacity = Capacity::fit(&sizing.footprint, requested, usize::MAX).unwrap();
        let mut loader = Loader::new(&mut devices, capacity, None, &|_| {});
        let mut model = Model::load(&mut loader, target, &placement).unwrap();
        model.finish_loading(&mut loader).unwrap();

        let (state, tokens) = (&mut model.open(1, false), &[5, 6, 7, 8]);
        model
            .record_forward(&mut [Input { state, tokens, parents: &[0, 0, 0, 2], tentative: true, logits: 4 }])
            .unwrap();
        model.commit(&mut [Kept { state, tokens: &[5, 7, 8], path: &[0, 2, 3], redecode: false }]);
        model.save(state).unwrap();
        model.run(&mut devices).unwrap();
        drop(devices);
        Arc::into_inner(conversation).unwrap().into_inner()
    }

    /// Sends the last pass again. Each three bytes of `changes` give a place in it and a new byte for that place.
    pub fn send_changed(&mut self, changes: &[u8]) -> Result<()> {
        let mut frame = self.frames[self.frames.len() - 1].clone();
        let Request::Execute(Operations { mut ops, segments }) = frame.head()? else { unreachable!() };
        // The first of each kind is enough, and keeps a run short.
        let is_kept = |index: usize| {
            let earlier =
                ops[..index].iter().filter(|op| std::mem::discriminant(*op) == std::mem::discriminant(&ops[index]));
            earlier.count() < if matches!(ops[index], Op::ExpertMatMul(_)) { 3 } else { 1 }
        };
        ops = (0..ops.len()).filter(|&index| is_kept(index)).map(|index| ops[index]).collect();
        let tables: Vec<usize> =
            segments.iter().flat_map(|it| [it.pages, it.parents, it.path]).flat_map(|list| list.range()).collect();
        frame = Frame::new(&Request::Execute(Operations { ops, segments }), frame.words)?;
        for &[low, high, byte] in changes.as_chunks().0 {
            let place = usize::from(u16::from_le_bytes([low, high])) % (frame.head.len() + tables.len());
            match place.checked_sub(frame.head.len()) {
                Some(entry) => frame.words[tables[entry]] = u32::from(byte).pow(2 - u32::from(byte < 128)),
                None => frame.head[place] = byte,
            }
        }
        self.session.handle(frame).map(drop)
    }
}

/// Takes `data` as changes to a pass, and as a whole request.
#[cfg(fuzzing)]
pub fn worker(data: &[u8]) {
    static CONVERSATION: Mutex<Option<Conversation>> = Mutex::new(None);
    let mut conversation = CONVERSATION.lock();
    let own = conversation.get_or_insert_with(|| Conversation::new((cpu(), false)));
    let _ = own.send_changed(data);
    let _ = own.session.handle(Frame { head: data.into(), words: vec![1; 64] });
}
