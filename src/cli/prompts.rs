//! What the built-in model can be asked. Any chat model can answer the same.

pub const STORY: &str = "Tell a story about Ada the fox in the forest.";
/// How the built-in model starts its answer to [`STORY`].
pub const STORY_OPENING: &str = "Ada the fox lived in the forest.";

/// One prompt of each kind, with a short name.
pub const BUILT_IN: [(&str, &str); 4] = [
    ("story", STORY),
    ("table", "Write the 7 times table up to 12."),
    ("JSON", "Convert to JSON: Nora is a pilot in Lima; Ben is a judge in Paris; Iris is a potter in Quito."),
    ("Python", "Write a Python class Sensor with fields count, price, speed."),
];

/// The user's prompts, or else the built-in ones, each with a name for a table.
pub fn named(own: &[String]) -> Vec<(String, String)> {
    if own.is_empty() {
        return BUILT_IN.map(|(name, prompt)| (name.into(), prompt.into())).into();
    }
    own.iter().zip(1..).map(|(prompt, number)| (format!("prompt {number}"), prompt.clone())).collect()
}

pub fn about_the_demo() -> String {
    let examples: String = BUILT_IN.iter().map(|(_, prompt)| format!("  {prompt}\n")).collect();
    format!(
        "This is the demo model, a toy of 4 million parameters. It knows four tasks:\n{examples}\
         Stories come out right; the others have the right form and often wrong details.\n\
         For a real model, add -m MODEL -d DRAFTER."
    )
}
