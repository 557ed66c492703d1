//! What a worker refuses. `tests/server/workers.rs` has real processes.

use tonic::metadata::MetadataValue;

use super::fuzz::{Conversation, cpu};
use super::{Worker, WorkerConfig};
use crate::backend::vulkan::{self, VulkanBackend};
use crate::backend::{Backend, Buffer, Op, Segment, mix};
use crate::remote::protocol::{self, Frame, Operations, Request};
use crate::{Engine, ErrorKind};

fn changed_passes_are_refused_or_run(backend: (Box<dyn Backend>, bool), count: u32) {
    let mut conversation = Conversation::new(backend);
    conversation.send_changed(&[]).unwrap();
    let mut refused = 0;
    for seed in 0..count {
        let change = |nth| {
            let [low, high, byte, kind] = mix(4 * seed + nth).to_le_bytes();
            [low, high, [byte, byte % 4, byte % 64, byte % 128][usize::from(kind % 4)]]
        };
        let changes: Vec<u8> = (0..1 + seed % 2).flat_map(change).collect();
        if let Err(error) = conversation.send_changed(&changes) {
            // A backend's own bounds would give another kind.
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{changes:?}: {error}");
            refused += 1;
        }
    }
    assert!((count / 2..count * 19 / 20).contains(&refused), "{refused}");
}

#[test]
fn changed_passes_never_break_the_cpus_bounds() {
    changed_passes_are_refused_or_run((cpu(), false), 30_000);
}

#[test]
fn changed_passes_never_break_vulkans_bounds() {
    let backend = VulkanBackend::new(&vulkan::Options { validate: true, ..Default::default() }).unwrap();
    changed_passes_are_refused_or_run((Box::new(backend), true), 1500);
}

#[test]
fn each_fault_of_a_pass_is_named() {
    type Change<'a> = &'a dyn Fn(&mut Op, &mut [Segment], &mut [u32]);
    let Conversation { mut session, frames } = Conversation::new((cpu(), false));
    let last = frames.last().unwrap();
    let mut refused = |cause: &str, change: Change| {
        let (Ok(Request::Execute(mut pass)), mut words) = (last.head(), last.words.clone()) else { panic!() };
        pass.ops.iter_mut().for_each(|op| change(op, &mut pass.segments, &mut words));
        let error = session.handle(Frame::new(&Request::Execute(pass), words).unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause), "{cause}: {error}");
    };
    macro_rules! refused {
        ($cause:literal, $pattern:pat => $change:expr) => {
            refused($cause, &|op, _, _| {
                if let $pattern = op {
                    $change
                }
            })
        };
    }
    refused!("no buffer 9999", Op::Norm(norm) => norm.input = Buffer(9999));
    refused!("also uses it", Op::Norm(norm) => norm.output.values = norm.input);
    refused!("words of buffer", Op::Norm(norm) => norm.rows = 500);
    refused!("of that shape", Op::MatMul(product) => product.weights.shape.rows += 1);
    refused!("words of buffer", Op::Read { offset, .. } => *offset = usize::MAX);
    refused!("words of buffer", Op::Write { offset, .. } => *offset = usize::MAX);
    refused!("words of buffer", Op::Write { part, .. } => *part = 1);
    refused!("overlap", Op::Copy { from, to, .. } => *to = *from + 1);
    refused!("not made in this pass", op @ Op::Route(_) => *op = Op::Mark);
    refused!("no layer has", op @ Op::SwiGlu(_) => *op = Op::Fill { buffer: Buffer(0), word: 0 });
    refused("names a page past", &|_, segments, words| words[segments[0].pages.start as usize] = 1000);
    refused("words of buffer", &|_, segments, _| segments[0].state = 1000);
    refused("do not hold its rows", &|_, segments, _| segments[0].position = 62);
}

#[test]
fn limits_are_kept() {
    let mut session = Conversation::new((cpu(), false)).session;
    let mut refusal = |request| session.handle(Frame::new(&request, Vec::new()).unwrap()).unwrap_err();
    assert_eq!(refusal(Request::Alloc { parts: 8, part_bytes: 1 << 60 }).kind(), ErrorKind::OutOfMemory);
    assert_eq!(refusal(Request::Alloc { parts: usize::MAX, part_bytes: 4 }).kind(), ErrorKind::InvalidInput);
    let many = Operations { ops: vec![Op::Mark; 3 << 20], segments: Vec::new() };
    assert!(refusal(Request::Execute(many)).to_string().contains("the limit is 2097152"));
}

/// If this changes, so must the number in `protocol::VERSION`.
#[test]
fn the_messages_are_those_of_this_version() {
    let heads: Vec<u8> = Conversation::new((cpu(), false)).frames.pop().unwrap().head;
    let digest = ring::digest::digest(&ring::digest::SHA256, &heads);
    insta::assert_snapshot!(format!("{}: {digest:?}", protocol::VERSION.rsplit_once('/').unwrap().1));
}

#[test]
fn another_protocol_version_is_refused_by_name_and_health_needs_no_key() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let config = WorkerConfig { key: Some("sesame".into()), ..WorkerConfig::default() };
    let worker = Worker::new(Engine::demo().backend(crate::Backend::Cpu), config).unwrap();
    std::thread::spawn(|| worker.serve(listener));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let channel = tonic::transport::Endpoint::from_shared(address).unwrap().connect().await.unwrap();
        let mut health = tonic_health::pb::health_client::HealthClient::new(channel.clone());
        let answer = health.check(tonic_health::pb::HealthCheckRequest { service: protocol::SERVICE.into() }).await;
        assert_eq!(answer.unwrap().get_ref().status().as_str_name(), "SERVING");

        let mut request = tonic::Request::new(futures_util::stream::pending::<Frame>());
        request.metadata_mut().insert(protocol::VERSION_HEADER, MetadataValue::from_static("0.0.1/0"));
        request.metadata_mut().insert_bin(protocol::KEY_HEADER, MetadataValue::from_bytes(b"sesame"));
        let (mut client, codec) =
            (tonic::client::Grpc::new(channel), tonic_prost::ProstCodec::<Frame, Frame>::default());
        client.ready().await.unwrap();
        let status = client.streaming(request, protocol::METHOD.parse().unwrap(), codec).await.unwrap_err();
        assert_eq!(
            status.message(),
            format!(
                "it is build {}, and the client is 0.0.1/0; both ends need the same release and kernels",
                protocol::VERSION
            )
        );
    });
}
