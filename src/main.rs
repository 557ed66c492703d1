//! The `redraft` command. Its code is in the library, so that the Python package can run it too.

fn main() -> std::process::ExitCode {
    let commit = git_version::git_version!(args = ["--always", "--dirty", "--exclude=*"], fallback = "unknown");
    redraft::cli::run(std::env::args_os().collect(), commit).into()
}
