//! Tasks for people who work on Redraft: `cargo xtask shaders` and `cargo xtask amd`.

mod fingerprint;
mod shaders;

use std::path::Path;
use std::process::{Command, ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("shaders") => shaders::compile_all(&root.join("shaders")),
        Some("amd") => amd_table(&root),
        _ => Err("usage: cargo xtask shaders | amd".into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Prints what AMD's compiler makes of every pipeline. Mesa's driver can compile for a GPU that is not there.
fn amd_table(root: &Path) -> Result<()> {
    for family in ["navi21", "gfx1100"] {
        let status = Command::new(env!("CARGO"))
            .args(["test", "--quiet", "--lib", "amd_compiler_table", "--", "--ignored", "--nocapture"])
            .env("RADV_FORCE_FAMILY", family)
            // These would hide the driver.
            .env_remove("VK_ICD_FILENAMES")
            .env_remove("VK_DRIVER_FILES")
            .current_dir(root)
            .status()?;
        if !status.success() {
            return Err(format!("the table for {family} failed").into());
        }
    }
    Ok(())
}
