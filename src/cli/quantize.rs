//! `redraft quantize`.

use std::path::PathBuf;

use clap::ValueHint;
use indicatif::HumanBytes;
use redraft::{Engine, EngineBuilder, Quantization};

use super::failure::Outcome;
use super::meter::Meter;
use super::options::{one_of, positive};
use super::terminal::{inline, remark};

const TYPES: [(&str, Option<Quantization>); 3] =
    [("q4_k_m", Some(Quantization::Q4_K_M)), ("q8_0", Some(Quantization::Q8_0)), ("float", None)];

#[derive(clap::Args)]
pub struct Args {
    /// An unquantised model: a Hugging Face folder, a GGUF file or hf:OWNER/REPO [default: the built-in toy]
    #[arg(short, long, value_hint = ValueHint::AnyPath)]
    model: Option<PathBuf>,
    /// The mix of types, as llama.cpp names it; `float` keeps the model's own floats
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_k_m", value_parser = one_of(&TYPES))]
    // The full path keeps clap from taking the option for one that may be absent.
    quantization: std::option::Option<Quantization>,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: PathBuf,
    /// Merge this PEFT adapter into the weights first
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    lora: Option<PathBuf>,
    /// A Jinja chat template or a tokenizer_config.json, in place of the model's own
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    chat_template_file: Option<PathBuf>,
    /// The threads that quantise [default: one per processor]
    #[arg(long, value_name = "N", value_parser = positive())]
    threads: Option<usize>,
}

pub fn run(args: Args) -> Outcome {
    let builder = args.model.map_or_else(Engine::demo, Engine::builder);
    let builder = args.quantization.into_iter().fold(builder, EngineBuilder::quantize);
    let builder = args.lora.iter().fold(builder, EngineBuilder::lora);
    let builder = args.chat_template_file.iter().fold(builder, EngineBuilder::chat_template_file);
    let builder = args.threads.into_iter().fold(builder, EngineBuilder::threads);
    let meter = Meter::new();
    let working = meter.clone();
    let written = builder.on_progress(move |progress| working.loading(progress)).write_gguf(&args.output);
    meter.clear();
    written?;
    let bytes = args.output.metadata().map_or(0, |file| file.len());
    remark(&format!("wrote {}, {}", inline(&args.output.to_string_lossy()), HumanBytes(bytes)));
    Ok(())
}
