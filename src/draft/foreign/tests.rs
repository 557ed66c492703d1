use approx::assert_abs_diff_eq;

use super::*;
use crate::Message;
use crate::text::{Chat, TextSpec};
use crate::weights::{self, Source};

const STORY: &str = "Ada the fox lived in the forest.\n\n    Zoë is a judge in 東京, 12 x 7 = 84.<|im_end|>\n";

fn toy(change: impl FnOnce(&mut TextSpec)) -> Text {
    let mut spec = weights::open_target(&Source::DEMO, &|_, _, _| {}).unwrap().text;
    change(&mut spec);
    Text::new(spec).unwrap()
}

/// As a target would write it whose tokens are single bytes.
fn in_bytes(text: &Text, story: &str) -> Vec<u32> {
    story.bytes().map(|byte| text.id_of_bytes(&[byte]).unwrap()).collect()
}

#[test]
fn a_text_that_comes_byte_by_byte_gets_the_tokens_of_the_whole() {
    let text = toy(|_| {});
    let (texts, story) = (Texts { own: &text, target: &text }, STORY.replace("<|im_end|>", ""));
    let tokens = in_bytes(&text, &story);
    let mut transcript = Transcript::open(texts, &tokens[..1], None, 500);
    for end in 2..=tokens.len() {
        let settled = transcript.tokens[..transcript.settled].to_vec();
        transcript.read(texts, &tokens[..end]);
        assert_eq!(text.bytes_of(&transcript.tokens), story.as_bytes()[..end], "half a character is kept too");
        assert!(transcript.tokens.starts_with(&settled));
    }
    assert_eq!(transcript.tokens, text.encode(&story, false).unwrap());
}

#[test]
fn only_the_end_is_tokenised_again_and_the_window_holds() {
    let text = toy(|_| {});
    let texts = Texts { own: &text, target: &text };
    let mut tokens = text.encode(&STORY.repeat(200), false).unwrap();
    tokens.extend([text.id_of_bytes(&[0x80]).unwrap(); 50]);
    let mut transcript = Transcript::open(texts, &tokens[..1000], None, 100);
    for end in (1000..=tokens.len()).step_by(3) {
        transcript.read(texts, &tokens[..end]);
        assert!((25..=100).contains(&transcript.tokens.len()) && transcript.tokens.len() - transcript.settled <= 16);
        assert!(text.bytes_of(&tokens[..end]).ends_with(&text.bytes_of(&transcript.tokens)));
    }
}

#[test]
fn a_chat_is_read_in_the_drafters_template_with_the_targets_open_reasoning() {
    let with = |template: &str| toy(|spec| spec.chat_template = Some(template.into()));
    let (target, chat) = (toy(|_| {}), Chat { messages: vec![Message::user("Hi")], ..Chat::default() });
    let read = |own: &Text, is_reasoning| {
        let prompt = target.encode("as the target has it", false).unwrap();
        own.decode(&Transcript::open(Texts { own, target: &target }, &prompt, Some((&chat, is_reasoning)), 99).tokens)
    };
    let (plain, reasoning) =
        (with("Q: {{ messages[0].content }} A:"), with("Q: {{ messages[0].content }} A:<think>\n"));
    assert_eq!([read(&plain, false), read(&reasoning, false)], ["Q: Hi A:"; 2]);
    assert_eq!([read(&plain, true), read(&reasoning, true)], ["Q: Hi A:<think>"; 2]);
    assert_eq!(read(&toy(|spec| spec.chat_template = None), true), "as the target has it");
}

#[test]
fn a_tokens_chance_is_that_of_all_ways_to_write_it() {
    let (text, mut guess) = (toy(|_| {}), Guess::new());
    let words = |tree: &Tree| (0..tree.len()).map(|node| text.decode(&tree.path(Some(node)))).collect::<Vec<_>>();
    guess.extend(&text, [(&b" ri"[..], 0.6), (b" river", 0.2), (b" fox", 0.15)]);
    guess.extend(&text, [(&b"ver"[..], 1.0)]);
    guess.extend(&text, [(&b"."[..], 0.5), (b"\xe6\x9d", 0.5)]);
    let tree = guess.tree(5, 5);
    assert_eq!(words(&tree)[..3], [" river", " river.", " fox"]);
    assert_abs_diff_eq!(tree.nodes[0].estimate, 0.8, epsilon = 1e-6);
    assert_abs_diff_eq!(tree.nodes[1].estimate, 0.3 / 0.8, epsilon = 1e-6);
    assert!(words(&tree).iter().all(|word| !word.contains('\u{fffd}')), "half a character waits for its rest");
    assert_eq!(words(&guess.tree(1, 0)), [" river"]);
}

#[test]
#[cfg(feature = "images")]
fn a_chat_with_images_is_read_without_them() {
    let text = toy(|_| {});
    let open = |message| {
        let chat = Chat { messages: vec![message], ..Chat::default() };
        Transcript::open(Texts { own: &text, target: &text }, &[1, 2, 3], Some((&chat, false)), 500).tokens
    };
    let image = crate::Image::from_rgb(1, 1, [0; 3]).unwrap();
    assert_eq!(open(Message::user("What is this?").with_image(image)), open(Message::user("What is this?")));
}
