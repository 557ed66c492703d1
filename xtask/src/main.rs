//! Tasks for people who work on Redraft: `cargo xtask shaders` and `cargo xtask compilers`.

use std::path::Path;
use std::process::{Command, ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("shaders") => compile_shaders(&root),
        Some("compilers") => compiler_tables(&root),
        _ => Err("usage: cargo xtask shaders | compilers".into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn compile_shaders(root: &Path) -> Result<()> {
    let status = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--package", "xtask", "--bin", "shaders", "--features", "shaderc"])
        .current_dir(root)
        .status()?;
    if status.success() { Ok(()) } else { Err("the shaders were not compiled".into()) }
}

/// Prints what AMD's and NVIDIA's compilers make of every pipeline. Mesa's drivers compile for GPUs that are not there.
fn compiler_tables(root: &Path) -> Result<()> {
    let mut failed = Vec::new();
    for gpu in ["navi31", "strix1", "gfx1201", "ampere"] {
        let runner = format!("target.'cfg(all())'.runner = ['scripts/on-driver', '{gpu}']");
        let status = Command::new(env!("CARGO"))
            .args(["--config", &runner, "test", "--quiet", "--lib", "compiler_table", "--", "--ignored", "--nocapture"])
            .current_dir(root)
            .status()?;
        failed.extend((!status.success()).then_some(gpu));
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("the table failed for {}", failed.join(", ")).into()) }
}
