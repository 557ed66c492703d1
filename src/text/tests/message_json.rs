use serde_json::{Value, json};

use super::*;

fn read(json: Value) -> Result<Message, String> {
    serde_json::from_value(json).map_err(|error| error.to_string())
}

#[test]
fn openai_messages_are_read_as_sdks_dump_them() {
    let call =
        |arguments: Value| json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let calling = |arguments: &str| Message {
        tool_calls: vec![ToolCall { id: Some("1".into()), ..ToolCall::from_json("f", arguments) }],
        ..Message::assistant("")
    };
    let long = r#"{"n": 123456789012345678901234567890}"#;
    let parts = json!([{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]);
    for (json, expected) in [
        (json!({"role": "developer", "content": parts}), Message::system("ab")),
        (json!({"role": "user", "name": "Ada", "content": "a"}), Message::user("a")),
        (json!({"role": "user"}), Message::user("")),
        (
            json!({"content": "a", "refusal": null, "role": "assistant", "annotations": [], "audio": null,
                   "function_call": null, "tool_calls": null, "reasoning": "Hm.", "reasoning_content": "Hm."}),
            Message { reasoning: Some("Hm.".into()), ..Message::assistant("a") },
        ),
        (json!({"role": "assistant", "content": null, "refusal": "No."}), Message::assistant("No.")),
        (json!({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}), Message::assistant("No.")),
        (json!({"role": "assistant", "content": null, "tool_calls": [call(long.into())]}), calling(long)),
        (json!({"role": "assistant", "tool_calls": [call(json!({"n": 1}))]}), calling(r#"{"n":1}"#)),
        (json!({"role": "assistant", "tool_calls": [call("".into())]}), calling("{}")),
        (
            json!({"role": "tool", "tool_call_id": "1", "name": "f", "content": "a"}),
            Message { tool_call_id: Some("1".into()), ..Message::tool("a") },
        ),
    ] {
        assert_eq!(read(json.clone()).as_ref(), Ok(&expected), "{json}");
        assert_eq!(read(json!(expected)), Ok(expected));
    }
}

#[test]
fn what_would_be_lost_is_refused() {
    let with_part = |part: Value| json!({"role": "user", "content": [part]});
    for (json, cause) in [
        (json!("hello"), "expected a message"),
        (json!({"role": "king"}), "unknown variant `king`"),
        (json!({"role": "user", "content": 1}), "a string or a list of parts"),
        (json!({"role": "assistant", "audio": {"id": "1"}}), "unknown field `audio`"),
        (json!({"role": "assistant", "function_call": {"name": "f"}}), "unknown field `function_call`"),
        (json!({"role": "assistant", "tool_calls": [{"function": {}}]}), "missing field `name`"),
        (json!({"role": "assistant", "tool_calls": [{"function": {"name": "f"}, "args": 1}]}), "unknown field `args`"),
        (with_part(json!({"type": "input_audio"})), "unknown variant `input_audio`"),
        (with_part(json!({"type": "text"})), "missing field `text`"),
    ] {
        let error = read(json).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[cfg(feature = "images")]
#[test]
fn images_are_written_as_parts_and_read_back() {
    let dot = Image::from_rgb(1, 1, [0; 3]).unwrap();
    let part = json!({"type": "image_url", "image_url": {"url": dot.to_data_url()}});
    let mut message = Message::user("").with_image(dot.clone()).with_text("ab").with_image(dot.clone());
    assert_eq!(json!(message), json!({"role": "user", "content": [part, {"type": "text", "text": "ab"}, part]}));
    assert_ne!(message, Message::user("ab").with_image(dot.clone()).with_image(dot));
    for content in ["ab", "€", "", "abc"] {
        message.content = content.into();
        assert_eq!(read(json!(message)).as_ref(), Ok(&message));
    }
    let linked = json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]});
    assert!(read(linked).unwrap_err().contains("no file is opened"));
}
