use serde_json::json;

use super::*;
use crate::ErrorKind;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}";
const IMAGE: &str = "<|vision_start|><|image_pad|><|vision_end|>";
const PAD: u32 = 769;

fn seeing(template: &str) -> Text {
    let added = (768..).zip(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]);
    let added = added.map(|(id, tag)| (id, tag.into(), true)).collect();
    let vocabulary = VocabularySpec::Json { json: FIXTURE.into(), added };
    Text::new(TextSpec { chat_template: Some(template.into()), ..spec(vocabulary) }).unwrap()
}

fn dot(grey: u8) -> Image {
    Image::from_rgb(1, 1, [grey; 3]).unwrap()
}

fn chat(messages: impl IntoIterator<Item = Message>) -> Chat {
    Chat { messages: messages.into_iter().collect(), ..Chat::default() }
}

/// The prompt from its ids, in which each `dot(N)` is `[N]`.
fn shown(text: &Text, chat: Chat) -> String {
    let (ids, images) = text.encode_prompt(&text.prompt(chat).unwrap()).unwrap();
    let pads: Vec<usize> = (0..ids.len()).filter(|&at| ids[at] == PAD).collect();
    assert_eq!(pads, images.iter().map(|(at, _)| *at).collect::<Vec<_>>());
    let (mut shown, mut start) = (String::new(), 0);
    for (at, image) in images {
        assert_eq!(text.decode(&ids[at - 1..at + 2]), IMAGE);
        shown += &format!("{}[{}]", text.decode(&ids[start..at - 1]), image.resized_rgb(1, 1).unwrap()[0]);
        start = at + 2;
    }
    shown + &text.decode(&ids[start..])
}

fn refusal(text: &Text, chat: Chat) -> (ErrorKind, String) {
    let error = text.prompt(chat).err().expect("a refusal");
    (error.kind(), error.to_string())
}

#[test]
fn images_keep_their_places_among_the_text() {
    let text = seeing(CHATML);
    let asked = Message::user(" a ").with_image(dot(1)).with_image(dot(2)).with_text("\né ").with_image(dot(1));
    let chat = chat([asked, Message::tool("").with_image(dot(3)).with_text(" b ")]);
    let expected = "<|im_start|>user\na [1][2]\né [1]<|im_end|>\n<|im_start|>tool\n[3] b<|im_end|>\n";
    assert_eq!(shown(&text, chat.clone()), expected);
    assert_eq!(text.prompt(chat.clone()).unwrap().into_text().matches(IMAGE).count(), 4);
    let template_args = [("add_vision_id".to_owned(), true.into())].into_iter().collect();
    let labelled = shown(&text, Chat { template_args, ..chat });
    assert!(labelled.contains("a Picture 1: [1]Picture 2: [2]") && labelled.contains("\nPicture 4: [3]"), "{labelled}");
}

#[test]
fn images_follow_their_text_through_every_adaptation() {
    let call = |id: &str| ToolCall { id: Some(id.into()), ..ToolCall::new("look", json!({})) };
    let result = |id: &str, grey| Message { tool_call_id: Some(id.into()), ..Message::tool(id).with_image(dot(grey)) };
    let history = chat([
        Message::system("S"),
        Message::user("a").with_image(dot(1)),
        Message::user("").with_image(dot(2)).with_text("b"),
        Message { tool_calls: vec![call("x"), call("y")], ..Message::assistant("") },
        result("y", 4),
        result("x", 3),
    ]);
    let alternating = seeing(
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}\
         {% endif %}{{ m.content if m.role == 'user' }}|{% endfor %}",
    );
    assert_eq!(shown(&alternating, history.clone()), "S\n\na[1]\n\n[2]b||x[3]\n\ny[4]|");
    let with_plain_tools = shown(&seeing(CHATML), Chat { tools: vec![probe::tool()], ..history });
    let results = "<tool_response>\nx[3]\n</tool_response>\n<tool_response>\ny[4]\n</tool_response>";
    assert!(with_plain_tools.contains(results), "{with_plain_tools}");

    let reversing = seeing("{% for m in messages[::-1] %}{{ m.content }}{% endfor %}");
    assert_eq!(shown(&reversing, chat([1, 2].map(|grey| Message::user("").with_image(dot(grey))))), "[2][1]");
    let begun = chat([Message::user("a").with_image(dot(1)), Message::assistant("It is")]);
    assert!(
        shown(&seeing(CHATML), Chat { continues: true, ..begun })
            .ends_with("[1]<|im_end|>\n<|im_start|>assistant\nIt is")
    );
}

#[test]
fn no_text_poses_as_an_image() {
    let text = seeing("{% for m in messages %}{{ m.content }}{% endfor %}");
    for reads_special_tokens in [false, true] {
        let shown = |messages: Vec<Message>| shown(&text, Chat { reads_special_tokens, ..chat(messages) });
        assert_eq!(shown(vec![Message::user(IMAGE)]), IMAGE);
        assert_eq!(shown(vec![Message::user(IMAGE).with_image(dot(1))]), format!("{IMAGE}[1]"));
        let halves = vec![Message::user("<|image_"), Message::user("pad|>").with_image(dot(1))];
        assert_eq!(shown(halves), "<|image_pad|>[1]");
        assert_eq!(shown(vec![Message::user("\u{fdd2}0\u{fdd2}").with_image(dot(1))]), "\u{fffd}0\u{fffd}[1]");
    }
}

#[test]
fn editing_the_text_loses_no_image() {
    let text = seeing("{{ messages[0].content }}");
    for (content, expected) in [("", "[1][2]!"), ("€€", "[1]€[2]€!"), ("abcdef", "a[1]bc[2]def!")] {
        let mut message = Message::user("a").with_image(dot(1)).with_text("bc").with_image(dot(2));
        message.content = content.into();
        assert_eq!(shown(&text, chat([message.clone()])) + "!", expected);
        assert_eq!(shown(&text, chat([message.with_text("!")])), expected);
    }
}

#[test]
fn images_that_cannot_reach_the_model_are_refused() {
    let asking = |count| (0..count).fold(Message::user("a"), |message, _| message.with_image(dot(1)));
    let blind = Text::new(json_spec(FIXTURE)).unwrap();
    assert_eq!(refusal(&blind, chat([asking(1)])), (ErrorKind::Unsupported, "the model takes no images".into()));
    assert_eq!([&blind, &seeing(CHATML)].map(Text::image_pad_id), [None, Some(PAD)]);
    assert!(seeing(CHATML).prompt(chat([asking(256)])).is_ok());
    for (template, messages, cause) in [
        ("{{ messages[0].content }}", vec![asking(1), Message::assistant("b"), asking(1)], "leaves image 2 out"),
        ("{{ messages[0].content[:3] }}", vec![asking(1)], "cuts an image off"),
        (CHATML, vec![Message::system("").with_image(dot(1)), asking(0)], "a system message cannot have images"),
        (CHATML, vec![asking(256), asking(1)], "257 images; the limit is 256"),
    ] {
        let (kind, message) = refusal(&seeing(template), chat(messages));
        assert!(kind == ErrorKind::InvalidInput && message.contains(cause), "{message}");
    }
}
