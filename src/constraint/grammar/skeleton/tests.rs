use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo};

use super::*;

/// Pairs of these, and their bytes, are the tokens. Kelvin's sign, the long s and U+0345 fold to letters.
const PIECES: &str =
    "a|b|x|z|A|K|Z|0|7|9| |,|.|_|-|\"|\\|\n|{|}|:|the|Ada|true|END|é|É|ж|я|中|٣|\u{212a}|ſ|\u{345}|\u{a0}|€|😀";

fn vocabulary() -> TokEnv {
    let pairs = PIECES.split('|').flat_map(|first| PIECES.split('|').map(move |second| [first, second].concat()));
    let mut words = Vec::from_iter((0..=254).map(|byte| vec![byte]));
    for pair in pairs.map(String::into_bytes) {
        words.extend([pair[1..].into(), pair[..pair.len() - 1].into(), [b" ", &pair[..]].concat(), pair]);
    }
    words.sort();
    words.dedup();
    words.extend([&b""[..], b"\xff<|tag7|>", b"\xff<|tag9|>", b"\xff<|end|>"].map(Vec::from));
    let info = TokRxInfo::new(words.len() as u32, words.len() as u32 - 1);
    Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)))
}

/// Compares the masks along random replies. Returns the share of them for which no token was tried one by one.
fn share_by_skeletons(factory: &ParserFactory, skeletons: &Arc<Skeletons>, source: &str) -> f32 {
    let start = || factory.create_parser(TopLevelGrammar::from_lark(source.into())).unwrap();
    let (mut masks, mut by_skeletons) = (0, 0);
    for seed in 0..4 {
        let (mut expected, mut parser) = (start(), start());
        parser.bias_computer = Arc::new(SkeletonMasks::new(skeletons.clone(), factory.slicer(), source));
        expected.start_without_prompt();
        parser.start_without_prompt();
        for position in 0..12 {
            let allowed = parser.compute_mask().unwrap().to_list();
            assert_eq!(allowed, expected.compute_mask().unwrap().to_list(), "{source}, {seed}, {position}");
            masks += 1;
            by_skeletons += u8::from(parser.last_step_stats().trie_nodes_walked == 0);
            let token = allowed[crate::backend::mix(100 * seed + position + 1) as usize % allowed.len()];
            let stops = [&mut expected, &mut parser].map(|it| it.consume_token(token).and_then(|_| it.check_stop()));
            if stops.into_iter().any(Result::unwrap) {
                break;
            }
        }
    }
    f32::from(by_skeletons) / masks as f32
}

#[test]
fn skeletons_give_the_masks_that_tokens_give() {
    let vocabulary = vocabulary();
    let (mut factory, skeletons) =
        (ParserFactory::new_simple(&vocabulary).unwrap(), Arc::new(Skeletons::new(vocabulary.tok_trie())));
    factory.quiet();
    let share = |source: &str| share_by_skeletons(&factory, &skeletons, source);
    for pattern in [r"([a-zA-Z ,.]{1,3} ?){1,60}", r"(\w{1,4}[ ,.]{1,2}){1,60}", r"(\p{L}{1,9}\s\d{0,2}){30}"] {
        assert_eq!(share(&format!("start: /{pattern}/")), 1.0, "{pattern}");
    }
    for source in [
        r"start: /[a-zA-Z ]{1,9}(\S{2}\D){9}/",
        r"start: /([a-z]{1,2}[0-8][^x]){9}/",
        r"start: /[a-zA-Z ж]{40}/",
        r"start: /[a-zA-Z \u0436]{40}/",
        r"start: /[a-zA-Z \xe9]{40}/",
        r"start: /[a-z \p{Lu}]{40}/",
        r"start: /[\p{Cyrillic}\w]{2}[\P{L}]{9}/",
        r"start: /[a-j ]{1,3}[k-z ]{40}/i",
        r"start: /[a-z ]{40}/i",
        r"start: /[\p{L} ]{40}/i",
        "%llguidance {\"allow_invalid_utf8\": true}\nstart: /(?-u:.){7}/",
        "start: (WORD \",\" /[0-9]+/ | WORD \".\" /[0-9]+/ \"A\" | \"the\" \"-\" | NAME)+\nWORD: /[a-z]+/\nNAME: /[A-Z]\\w/",
        "start: (\",\" NUMBER /[A-Z]+/ | \".\" NUMBER /[a-z]+/)+\nNUMBER: /[0-9 ]+/",
        "start: \",\" text /[a-m]+/\ntext[stop=/[a-z]/]: /[A-Z0-9 ]*/",
        "start: \",\" text /[a-z ]+/\ntext[lazy]: /[a-zA-Z ]*END/",
        "start: (/[a-zA-Z ]{1,3}/ <|tag7|>)+",
        r#"start: %json {"type": "array", "items": {"pattern": "^(\\w{1,4}[ ,.]{0,2}){1,3}$"}, "minItems": 9}"#,
        r#"start: %json {"type": "object", "properties": {"the": {"maxLength": 5}}, "required": ["the", "é"]}"#,
    ] {
        share(source);
    }
}
