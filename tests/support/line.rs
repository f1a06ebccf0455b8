//! Varlink calls that are never retried, so that a test knows which ones were answered.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::{Value, json};

use super::process::Process;
use super::rig::Rig;
use super::{PATIENCE, probe};

pub struct Line(BufReader<UnixStream>);

impl Line {
    fn new(stream: UnixStream) -> Line {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Line(BufReader::new(stream))
    }

    pub fn to_daemon(rig: &Rig) -> Line {
        Line::new(UnixStream::connect(&rig.socket).unwrap())
    }

    /// Starts `tests/guest/caller.rs` with the value of `CGPIN_FAULT`.
    pub fn to_caller(rig: &Rig, fault: &str) -> (Line, Process) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(probe::path().with_file_name("caller"));
        command.arg(&rig.state).arg(&rig.config).env("CGPIN_FAULT", fault);
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
        (Line::new(ours), Process::spawn_as_is(&mut command))
    }

    /// The parameters of the reply, which must be no error. `None` if the other side died first.
    #[track_caller]
    pub fn call(&mut self, method: &str, parameters: &Value) -> Option<Value> {
        let call = json!({"method": format!("io.cgpin.{method}"), "parameters": parameters});
        self.0.get_mut().write_all(format!("{call}\0").as_bytes()).ok()?;
        let mut reply = Vec::new();
        if let Err(error) = self.0.read_until(0, &mut reply) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "{call}: {error}");
        }
        let mut reply: Value = serde_json::from_slice(reply.strip_suffix(&[0])?).unwrap();
        assert!(reply.get("error").is_none(), "{call}: {reply}");
        Some(reply["parameters"].take())
    }
}
