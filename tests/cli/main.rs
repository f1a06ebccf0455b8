//! The `cgpin` command on the host. It reads files or talks to a stand-in daemon, and changes no cgroup.

#[path = "../support/mod.rs"]
mod support;

mod calls;
mod devices;
mod files;
mod metrics;
mod signals;
mod stand_in;
mod usage;

use std::process::{Command, Output};

use serde_json::Value;

/// `cgpin` among the fixtures, with the words of `line`.
fn cgpin(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cgpin"));
    command.current_dir(fixture("")).args(line.split_whitespace());
    command
}

fn fixture(name: &str) -> String {
    format!("{}/tests/cli/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[derive(Debug, PartialEq)]
struct Ran {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    fn of(command: &mut Command) -> Ran {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { status: status.code(), out, err }
    }

    #[track_caller]
    fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.out
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    fn assert_failed(&self, status: i32, words: &str) {
        assert!(
            self.status == Some(status) && self.err.contains(words),
            "not {status} with {words:?}: {self:?}"
        );
        assert_eq!(self.out, "");
    }
}
