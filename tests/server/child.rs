//! The binary as a process.

use std::fs::File;
use std::process::{Child, Command};

use tempfile::NamedTempFile;

use crate::http::{Client, wait_until};

/// A child that does not outlive its test.
pub struct Process {
    pub child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdout(file()).stderr(file()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {command:?}; is it installed? {error}")), log }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn assert_running(&mut self) {
        assert!(self.child.try_wait().unwrap().is_none(), "it has exited:\n{}", self.log());
    }

    #[cfg(target_os = "linux")]
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits until it has logged a port after this text.
    pub fn port_after(&mut self, text: &str) -> u16 {
        let mut port = None;
        wait_until("it says that it listens on loopback", || {
            self.assert_running();
            let log = self.log();
            port = log
                .split_once(text)
                .and_then(|(_, rest)| rest.split_once(|c: char| !c.is_ascii_digit())?.0.parse().ok());
            port.is_some()
        });
        port.unwrap()
    }

    #[cfg(target_os = "linux")]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("the server exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn redraft<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_redraft"));
    command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR"));
    command.env_remove("REDRAFT_API_KEY").env_remove("REDRAFT_API_KEYS").env("REDRAFT_WORKER_KEY", "open sésame");
    command
}

pub fn replica(arguments: &[&str]) -> (Process, Client) {
    let mut process = Process::spawn(redraft("serve --port 0 --backend cpu --threads 1".split(' ')).args(arguments));
    let client = Client(([127, 0, 0, 1], process.port_after("http://127.0.0.1:")).into());
    client.get("/health").json(200);
    (process, client)
}
