//! The options that `generate` and `verify` share.

use std::path::PathBuf;

use redraft::Engine;

use super::cache::CacheDirOptions;
use super::failure::Outcome;
use super::options::{ModelOptions, PromptOptions, ReplyOptions};
use super::transcript::LogitsFile;

#[derive(clap::Args)]
pub struct RunOptions {
    /// Print only one JSON object, also after an error
    #[arg(long)]
    pub json: bool,
    /// Write each generated token's row of logits, as little-endian f32
    #[arg(long, value_name = "FILE")]
    dump_logits: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelOptions,
    #[command(flatten)]
    pub form: PromptOptions,
    #[command(flatten)]
    pub reply: ReplyOptions,
}

impl RunOptions {
    /// Loads the model, and then creates the file for the logits, so that a failed load overwrites nothing.
    pub fn load(&self, cache: Option<&CacheDirOptions>) -> Outcome<(Engine, Option<LogitsFile>)> {
        let mut model = self.model.clone();
        if self.reply.drafts.speculation().draft_len.is_plain() {
            model.drafter = Some("none".into());
        }
        // Without a folder, no later request could use a prefix cache.
        let builder = cache.map_or_else(|| model.source().prefix_cache_bytes(0), |cache| cache.apply(model.source()));
        let engine = model.load(builder)?;
        let logits = self.dump_logits.as_deref().map(LogitsFile::create).transpose()?;
        self.model.introduce_demo();
        self.reply.drafts.mention_limit(&engine);
        Ok((engine, logits))
    }
}
