//! `cgpin state dump` and `cgpin state verify`.

use std::fs;
use std::path::Path;
use std::process::Command;

use cgpin::internals::state::{Entry, Owner, Store};
use serde_json::{Value, json};

/// The exit status, the standard output and the standard error.
fn state(words: &[&str], file: &Path) -> (i32, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_cgpin")).arg("state").args(words).arg(file).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn the_state_is_read_offline_and_damage_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("state");
    let (status, _, error) = state(&["verify"], &file);
    assert!(status == 1 && error.contains("no state file"), "{error}");

    let boot = 0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f_u128.to_be_bytes();
    let mut store = Store::open(&file, Owner::Embedded, boot).unwrap();
    store.lock(None).unwrap();
    let put = |key: &str, value: &str| Entry { key: key.into(), value: Some(value.into()) };
    store.commit(&[put("w/db", r#"{"cpus": "2-3"}"#), put("w/\x1b[2J", "plain")]).unwrap();

    // The store still holds the lock.
    let (status, text, _) = state(&["verify", "--state"], &file);
    assert_eq!((status, text.matches("sound").count()), (0, 2), "{text}");
    assert!(text.contains("00010203-0405-0607-0809-0a0b0c0d0e0f") && text.contains("2 live keys"), "{text}");

    fs::write(&file, "").unwrap();
    let (status, text, error) = state(&["dump"], &file);
    assert_eq!((status, text.as_str()), (0, "w/\\u{1b}[2J \"plain\"\nw/db {\"cpus\":\"2-3\"}\n"));
    assert!(error.contains("is empty"), "{error}");
    let dump: Value = serde_json::from_str(&state(&["dump", "--json"], &file).1).unwrap();
    assert_eq!(dump["entries"]["w/db"], json!({"cpus": "2-3"}));
    let (status, text, _) = state(&["verify", "--json"], &file);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((status, &report["valid"]), (1, &json!(false)));
    assert_eq!(report["copies"][0]["damage"], "is empty");
    assert_eq!(report["copies"][1]["generation"], 1);

    fs::remove_file(directory.path().join("state.copy")).unwrap();
    let (status, text, error) = state(&["dump"], &file);
    assert!(status == 1 && text.is_empty() && error.contains("live cgroups"), "{error}");
    assert_eq!(fs::read(&file).unwrap(), b"");
}
