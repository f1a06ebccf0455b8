//! The time of one placement decision, by the size of the machine and of the ledger.
//!
//! Exits with 1 if a ratio misses its target. `docs/placement.md` describes the rows.

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use cgpin::internals::model::{Config, Cpu, Id, Ledger, Machine, Node, Supply, Workload};
use cgpin::internals::placement::Placer;
use serde_json::{Value, json};

const GI: u64 = 1 << 30;
const CORES_A_NODE: u32 = 8;
const ROUNDS: usize = 400;
const BATCH: u32 = 20;
/// Each size, and the most that it may cost as a multiple of the first.
const SIZES: [(u32, f64); 5] = [(2, 1.0), (4, 8.0), (8, 8.0), (34, 100.0), (64, 100.0)];
const MOST_FOR_MANY_WORKLOADS: f64 = 1.5;

/// Two sockets, and two threads a core.
fn machine(nodes: u32) -> Machine {
    let cores = nodes * CORES_A_NODE;
    let cpu = |id: u32| {
        let node = id % cores / CORES_A_NODE;
        Cpu { id, core: id % cores, socket: node * 2 / nodes, node, l3: node, kind: None }
    };
    let node = |id| Node {
        id,
        memory_bytes: 64 * GI,
        hugepages: [("2Mi".parse().expect("a page size"), 1024)].into(),
        distances: (0..nodes).map(|to| if to == id { 10 } else { 20 }).collect(),
    };
    Machine {
        cpus: (0..cores * 2).map(cpu).collect(),
        nodes: (0..nodes).map(node).collect(),
        ..Machine::default()
    }
}

fn workload(name: &str, align: &str, resources: Value) -> Workload {
    let spec = json!({"name": name, "policy": {"align": align}, "members": [{"resources": resources}]});
    let spec = serde_json::from_value(spec).expect("a specification");
    Workload::new(&spec, Id::default(), 0).expect("a valid workload")
}

struct Case {
    placer: Placer,
    ledger: Ledger,
    request: Workload,
    /// Microseconds a decision, for each batch.
    times: Vec<f64>,
}

impl Case {
    fn new(nodes: u32, align: &str) -> Case {
        let asked = json!({"exclusiveCpus": 4, "memory": 4 * GI, "hugepages": {"2Mi": GI / 4}});
        let placer = Placer::new(&machine(nodes), &Config::default()).expect("a valid machine");
        Case { placer, ledger: Ledger::default(), request: workload("new", align, asked), times: Vec::new() }
    }

    fn hold(&mut self, resources: Value) {
        let holder = workload(&format!("w{}", self.ledger.len()), "best-effort", resources);
        let placed = self.placer.admit(&self.ledger, &Supply::default(), holder).expect("room for a holder");
        self.ledger.insert(Arc::new(placed));
    }

    /// Books memory on the first `nodes` nodes, and leaves each three CPUs, one too few.
    fn fragmented(mut self, nodes: u32) -> Case {
        for node in 0..nodes {
            self.hold(json!({"exclusiveCpus": 13 - u32::from(node == 0), "memory": GI, "cpusetMems": node.to_string()}));
        }
        self
    }

    fn crowded(mut self, workloads: usize) -> Case {
        (0..workloads).for_each(|_| self.hold(json!({"memory": 1 << 20, "cpusetMems": "0"})));
        self
    }

    fn time_a_batch(&mut self) {
        let (requests, supply) = (vec![self.request.clone(); BATCH as usize], Supply::default());
        let start = Instant::now();
        for request in requests {
            black_box(self.placer.admit(&self.ledger, &supply, request).expect("room for the request"));
        }
        self.times.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(BATCH));
    }

    fn percentile(&self, percent: usize) -> f64 {
        self.times[self.times.len() * percent / 100]
    }
}

/// Times the cases in turn, so that other load falls on all alike. Whether each met its target.
fn compare(cases: impl IntoIterator<Item = (String, Case, f64)>) -> bool {
    let mut cases: Vec<_> = cases.into_iter().collect();
    (0..ROUNDS).for_each(|_| cases.iter_mut().for_each(|(_, case, _)| case.time_a_batch()));
    cases.iter_mut().for_each(|(_, case, _)| case.times.sort_by(f64::total_cmp));
    let base = cases[0].1.percentile(50);
    let mut met = true;
    for (label, case, most) in &cases {
        let (median, p99) = (case.percentile(50), case.percentile(99));
        let verdict = if median / base <= *most { "" } else { "  MISSED" };
        println!("{label:<24}{median:>10.2}{p99:>10.2}{:>8.2}{most:>8.1}{verdict}", median / base);
        met &= verdict.is_empty();
    }
    met
}

fn main() -> ExitCode {
    println!("{:<24}{:>10}{:>10}{:>8}{:>8}", "CASE", "MEDIAN-US", "P99-US", "RATIO", "AT-MOST");
    let by_size = |state: &str, case: fn(u32) -> Case| {
        compare(SIZES.map(|(nodes, most)| (format!("{nodes} nodes, {state}"), case(nodes), most)))
    };
    let crowd = |count, most| (format!("{count} workloads"), Case::new(2, "restricted").crowded(count), most);
    let met = [
        by_size("empty", |nodes| Case::new(nodes, "restricted")),
        by_size("fragmented", |nodes| Case::new(nodes, "restricted").fragmented(nodes - 1)),
        by_size("no node fits", |nodes| Case::new(nodes, "best-effort").fragmented(nodes)),
        compare([crowd(100, 1.0), crowd(10_000, MOST_FOR_MANY_WORKLOADS)]),
    ];
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
