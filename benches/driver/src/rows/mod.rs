//! The rows of the table. `mk/bench.mk` knows the first word of each name, to build only what it needs.

mod command;
mod floor;
pub mod guest;
mod placement;
pub mod quiet;
mod rest;
mod scale;
mod set;

use crate::report::Target::{Goal, Unjudged};
use crate::rig::Mode::{Embedded, Served};
use crate::rig::Whose::{Adopted, Own};
use crate::{Bench, Result};

pub type Row = (&'static str, fn(&Bench) -> Result);

/// It takes an emulated guest too long for every run.
const ON_REQUEST: &str = "v2-10000";
const CROWD_GUEST: &[&str] = &["--kernel", "6.12", "--shape", "1x2x1", "--memory", "12"];

const ROWS: &[Row] = &[
    ("set-1", |bench| set::beside_libraries(bench, 1)),
    ("set-256", |bench| set::beside_libraries(bench, 256)),
    ("set-batch", |bench| set::batch(bench, 256)),
    ("resize-adopted-1", |bench| floor::resize(bench, Embedded, Adopted, 1, 2.0)),
    ("resize-adopted-256", |bench| floor::resize(bench, Embedded, Adopted, 256, 2.1)),
    ("resize-own-1", |bench| floor::resize(bench, Embedded, Own, 1, 1.6)),
    ("resize-own-256", |bench| floor::resize(bench, Embedded, Own, 256, 2.2)),
    ("socket-adopted-1", |bench| floor::resize(bench, Served, Adopted, 1, 2.5)),
    ("socket-adopted-256", |bench| floor::resize(bench, Served, Adopted, 256, 3.4)),
    ("socket-own-1", |bench| floor::resize(bench, Served, Own, 1, 2.3)),
    ("socket-own-256", |bench| floor::resize(bench, Served, Own, 256, 2.6)),
    ("socket-busy", |bench| floor::busy(bench, 2.2)),
    ("crowd-own-100", |bench| floor::among(bench, Own, 100, 1.55).map(drop)),
    ("crowd-own-1000", |bench| floor::among(bench, Own, 1000, 1.7).map(drop)),
    ("crowd-own-10000", |bench| floor::among(bench, Own, 10_000, 1.55).map(drop)),
    ("crowd-adopted-100", |bench| floor::among(bench, Adopted, 100, 1.55).map(drop)),
    ("crowd-adopted-1000", |bench| floor::among(bench, Adopted, 1000, 1.55).map(drop)),
    ("crowd-adopted-10000", |bench| floor::among(bench, Adopted, 10_000, 1.55).map(drop)),
    ("admit-exclusive", |bench| floor::admit(bench, "admit-exclusive", "an exclusive CPU", 1.55)),
    ("admit-quota", |bench| floor::admit(bench, "admit-quota", "a quota and a weight", 1.55)),
    ("command-embedded", |bench| command::beside_cgset(bench, Embedded, Unjudged)),
    ("command-served", |bench| command::beside_cgset(bench, Served, Goal(1.0, 1.25))),
    ("command-set", |bench| command::set_beside_cgset(bench, Goal(1.0, 1.25))),
    ("command-crowd", |bench| command::among_many(bench, Goal(2.0, 2.8))),
    ("kubelet-decision-2", |bench| placement::decision(bench, 2, 25.0)),
    ("kubelet-decision-8", |bench| placement::decision(bench, 8, 100_000.0)),
    ("kubelet-commit", placement::commit),
    ("placement-nodes", placement::by_nodes),
    ("placement-workloads", placement::by_workloads),
    ("scale-writes", scale::writes),
    ("scale-embedded", |bench| scale::calls(bench, Embedded)),
    ("scale-served", |bench| scale::calls(bench, Served)),
    ("scale-restart", scale::restart),
    ("rest", rest::footprint),
    ("guest", |bench| guest::boot(bench, "guest", &["--systemd", "--shape", "1x2x1"])),
    ("v2-crowd", |bench| guest::boot(bench, "v2-crowd", CROWD_GUEST)),
    (ON_REQUEST, |bench| guest::boot(bench, ON_REQUEST, CROWD_GUEST)),
    ("quiet", |bench| guest::boot(bench, "quiet", &["--kernel", "6.12", "--shape", quiet::SHAPE])),
];

/// The rows whose names begin with the words of one of `wanted`, or all of them.
pub fn select(wanted: &[String]) -> Result<Vec<Row>> {
    let matches = |(name, _): &Row, start: &String| format!("{name}-").starts_with(&format!("{start}-"));
    if let Some(unknown) = wanted.iter().find(|start| !ROWS.iter().any(|row| matches(row, start))) {
        let names: Vec<_> = ROWS.iter().map(|(name, _)| *name).collect();
        return Err(format!("there is no row '{unknown}'; the rows are {}", names.join(" ")).into());
    }
    let is_wanted = |row: &Row| {
        (wanted.is_empty() && row.0 != ON_REQUEST) || wanted.iter().any(|start| matches(row, start))
    };
    Ok(ROWS.iter().copied().filter(is_wanted).collect())
}
