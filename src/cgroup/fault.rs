//! Points at which the project's tests make a transaction fail or die. Release builds have none.
//!
//! `CGPIN_FAULT=KIND:N` acts at the process's Nth point, counted from 1. `fail` makes that point an
//! error, `fail-from` every later one too (so the undo fails), `kill` ends the process there, and
//! `stall` waits there for as long as the file named by `CGPIN_FAULT_FILE` exists, having made it.

use std::fmt::Debug;

use crate::model::Result;

#[cfg(not(all(feature = "internals", debug_assertions)))]
pub fn point(_place: impl Debug) -> Result<()> {
    Ok(())
}

#[cfg(all(feature = "internals", debug_assertions))]
pub fn point(place: impl Debug) -> Result<()> {
    use std::sync::atomic::{AtomicU32, Ordering};

    use nix::sys::signal::{Signal, kill};

    static PASSED: AtomicU32 = AtomicU32::new(0);

    let Ok(fault) = std::env::var("CGPIN_FAULT") else { return Ok(()) };
    let Some((kind, Ok(at))) = fault.split_once(':').map(|(kind, at)| (kind, at.parse::<u32>())) else {
        return Ok(());
    };
    let this = PASSED.fetch_add(1, Ordering::Relaxed) + 1;
    match kind {
        "kill" if this == at => {
            let _ = kill(nix::unistd::getpid(), Signal::SIGKILL);
            std::process::exit(137)
        }
        "stall" if this == at => {
            let file = std::path::PathBuf::from(std::env::var_os("CGPIN_FAULT_FILE").unwrap_or_default());
            let _ = std::fs::write(&file, "");
            while file.exists() {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            Ok(())
        }
        "fail" if this == at => Err(crate::model::Error::kernel(format!("injected fault at {place:?}"))),
        "fail-from" if this >= at => Err(crate::model::Error::kernel(format!("injected fault at {place:?}"))),
        _ => Ok(()),
    }
}
