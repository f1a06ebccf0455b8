//! Bad usage, and output that nobody reads.

use std::fs::File;
use std::io;

use serde_json::Value;

use crate::{Ran, cgpin};

/// Nothing listens there, so whatever gets as far as a call fails with status 1.
const NOWHERE: &str = "--socket no-daemon";

#[test]
fn bad_input_is_named_before_any_call() {
    for (line, words) in [
        ("admit ../x", "bad name"),
        ("admit a --exclusive-cpuset 5-2", "5-2"),
        ("admit a --cpuset-cpus 0-99999999", "65535"),
        ("admit a --memory 99999999999Ti", "too large"),
        ("admit a --memory 512", "is a unit missing"),
        ("admit a --hugepages 3Mi=3Mi", "not a page size"),
        ("admit a --exclusive-cpus 1 --cpuset-cpus 1", "--exclusive-cpus and --cpuset-cpus exclude"),
        ("admit a --cpu-weight 10001", "--cpu-weight is 10001"),
        ("admit a --align tight", "single-numa-node"),
        ("admit a --wait 25h", "the longest wait"),
        ("admit a --wait soon", "bad duration"),
        ("admit -f pod.yaml --cpus 1", "cannot be used with"),
        ("admit -f pod.yaml -f pod.json", "db is in the files twice"),
        ("admit -f absent.yaml", "cannot read absent.yaml"),
        ("admit -f /dev/zero", "longer than"),
        ("admit -f kubelet.yaml", "holds no Pod"),
        ("attach a 0", "<PID>"),
        ("resize a", "nothing to change"),
        ("resize a --set cpus=1", "names no member"),
        ("remove-member a", "a/MEMBER"),
        ("bind a", "--cgroup"),
        ("simulate", "files or resource flags"),
        ("topology --sysroot absent", "absent"),
    ] {
        Ran::of(&mut cgpin(&format!("{NOWHERE} {line}"))).assert_failed(2, words);
    }
}

#[test]
fn run_keeps_125_for_all_its_own_failures() {
    for (line, words) in [
        ("run", "<COMMAND>"),
        ("run --cpsu 1 -- true", "--cpsu"),
        ("run --cpus x true", "bad CPU amount"),
        ("run --cpu-burst 5 -- true", "--cpu-burst needs a quota"),
        ("run -- echo ran", "no-daemon"),
    ] {
        Ran::of(&mut cgpin(&format!("{NOWHERE} {line}"))).assert_failed(125, words);
    }
    assert!(Ran::of(&mut cgpin("run --help")).text().contains("Examples:"));
}

#[test]
fn a_usage_error_is_json_on_request() {
    let ran = Ran::of(&mut cgpin("release --json"));
    ran.assert_failed(2, "<NAME>");
    assert_eq!(ran.err.parse::<Value>().unwrap()["error"], "InvalidInput");
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    for line in ["topology --machine machine.json", "--help"] {
        let (_, writer) = io::pipe().unwrap();
        let ran = Ran::of(cgpin(line).stdout(writer));
        assert_eq!((ran.status, ran.err.as_str()), (Some(0), ""));
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    Ran::of(cgpin("topology --machine machine.json").stdout(full)).assert_failed(1, "standard output");
}
