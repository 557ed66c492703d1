//! llama.cpp's options, which people type from habit, and ours for them.

use std::ffi::OsString;

use super::failure::{Failure, Outcome};

const OPTIONS: [(&[&str], &str); 23] = [
    (&["-c", "--ctx-size"], "use --context"),
    (&["-ngl", "--n-gpu-layers"], "use --gpu-layers; without it, all layers run on the GPU"),
    (&["-md", "--model-draft", "--spec-draft-model"], "use --drafter (-d)"),
    (&["-np", "--parallel"], "use --slots"),
    (&["-hf", "-hfr", "--hf-repo"], "use --model hf:OWNER/REPO:QUANT"),
    (&["-hff", "--hf-file"], "use --model hf:OWNER/REPO/FILE"),
    (&["-hfd", "-hfrd", "--hf-repo-draft"], "use --drafter hf:OWNER/REPO"),
    (&["-a", "--alias"], "use --model-name"),
    (&["--jinja"], "leave it out: the model's Jinja template is always used, or that of --chat-template-file"),
    (&["--chat-template"], "use --chat-template-file"),
    (&["-t"], "use --threads"),
    (&["-p"], "give the prompt with no option before it"),
    (&["-sys", "--system-prompt"], "use --system"),
    (&["--temp"], "use --temperature"),
    (&["--repeat-penalty"], "use --repetition-penalty"),
    (&["--predict", "--n-predict"], "use --max-tokens (-n)"),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "use --kv"),
    (&["-b", "-ub", "--batch-size", "--ubatch-size"], "use --prefill-chunk"),
    (&["-cmoe", "-ncmoe", "--cpu-moe", "--n-cpu-moe"], "use --cpu-experts"),
    (&["--draft-max", "--draft-n", "--spec-draft-n-max"], "use --draft"),
    (&["-mm"], "use --mmproj"),
    (&["--image-max-tokens"], "use --image-tokens"),
    (&["-fa", "--flash-attn"], "leave it out: there is one kind of attention"),
];

/// The refusal comes before the parser, which would read `-hf` as `-h`, and `-md` as `-m d`.
pub fn refuse(arguments: &[OsString]) -> Outcome {
    let options = arguments.windows(2).take_while(|pair| pair[1] != "--");
    // The text of `--stop` may look like an option.
    let names = options.filter(|pair| pair[0] != "--stop").filter_map(|pair| pair[1].to_str()?.split('=').next());
    let advice = names.filter_map(|name| {
        let (_, advice) = OPTIONS.iter().find(|(names, _)| names.contains(&name))?;
        Some(format!("{name} is llama.cpp's option; {advice}"))
    });
    match advice.collect::<Vec<_>>().join("\n       ") {
        advice if advice.is_empty() => Ok(()),
        advice => Err(Failure::Usage(advice)),
    }
}
