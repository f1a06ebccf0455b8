//! Devices in the command's output, in `run`'s environment and in simulations.

use std::fs;

use serde_json::{Value, json};

use crate::stand_in::{ID, StandIn, grant, refusal, released, reply};
use crate::{Ran, cgpin};

fn with_gpus(prepare: Option<&StandIn>) -> Value {
    let prepare = prepare.map(|provider| provider.directory.path().join("socket"));
    let gpu = |id: &str, health: &str, message: Option<&str>| {
        json!({"resource": "a.io/gpu", "id": id, "nodes": "1", "health": health, "message": message,
               "expose": {"env": {"EACH": id, "SAME": "1", "LATER": "old"}}, "prepare": prepare})
    };
    let mut grant = grant("w");
    grant["members"][0]["devices"] =
        json!([gpu("g0", "healthy", None), gpu("g;1", "unhealthy", Some("hot"))]);
    grant
}

#[test]
fn get_and_list_show_each_devices_health() {
    let found = reply(json!({"grant": with_gpus(None)}));
    let daemon = StandIn::new([found.clone(), found, reply(json!({"grants": [with_gpus(None)]}))]);
    assert!(daemon.run("get w").text().ends_with("\nmain    a.io/gpu  g;1     1      unhealthy  hot\n"));
    assert!(daemon.run("get w --env").text().ends_with("\nCGPIN_DEVICES_A_IO_GPU='g0,g;1'\n"));
    assert!(daemon.run("list").text().ends_with("  g0,g;1(unhealthy)\n"));
}

#[test]
fn run_has_the_provider_prepare_and_passes_on_its_variables() {
    let provider = StandIn::new([reply(json!({"expose": {"env": {"LATER": "a\nb=c", "CGPIN_CPUS": "9"}}}))]);
    let daemon = StandIn::new([reply(json!({"grant": with_gpus(Some(&provider))})), released(true)]);
    let script = r#"printf '%s|' "$CGPIN_DEVICES" "$EACH" "$SAME" "$LATER" "$CGPIN_CPUS""#;
    let ran = Ran::of(daemon.command("run --claim a.io/gpu=2 sh -c").arg(script));
    assert_eq!(ran.text(), "g0,g;1|g0,g;1|1|a\nb=c|2-3|");
    assert_eq!(provider.expect("provider.Prepare"), json!({"name": "w", "id": ID, "member": "main"}));
}

#[test]
fn run_releases_and_runs_nothing_if_the_provider_fails() {
    let bad_name = reply(json!({"expose": {"env": {"A=B": ""}}}));
    for (answer, words) in
        [(refusal("Unavailable", "no plugin"), "no plugin"), (json!([]), "hung up"), (bad_name, "A=B")]
    {
        let provider = StandIn::new([answer]);
        let daemon = StandIn::new([reply(json!({"grant": with_gpus(Some(&provider))})), released(true)]);
        daemon.run("run --claim a.io/gpu=2 echo ran").assert_failed(125, words);
        daemon.expect("Admit");
        assert_eq!(daemon.expect("Release")["id"], ID);
    }
}

#[test]
fn a_machine_file_carries_its_devices_into_a_simulation() {
    let directory = tempfile::tempdir().unwrap();
    let [config, machine] = ["config", "machine"].map(|name| directory.path().join(name));
    fs::write(&config, "[[devices]]\nresource = 'gpu'\nids = ['g0', 'g1']\nnodes = '1'").unwrap();
    let topology = format!("topology --machine machine.json --config {}", config.display());
    assert!(
        Ran::of(&mut cgpin(&topology)).text().ends_with("\ngpu       g1      1      healthy  -        -\n")
    );
    fs::write(&machine, Ran::of(cgpin(&topology).arg("--json")).text()).unwrap();

    let simulate = format!("simulate --config /dev/null --machine {} --exclusive-cpus 1", machine.display());
    let ran = Ran::of(&mut cgpin(&format!("{simulate} --claim gpu=1 --count 3")));
    assert!(ran.status == Some(3) && ran.out.contains("  g1\n") && ran.out.contains("0 of 2"), "{ran:?}");
    let placed = |flag: &str| {
        Ran::of(&mut cgpin(&format!("{simulate} --json --memory 1Gi {flag}"))).json()["steps"][0]["containers"]["main"].take()
    };
    let (claimed, near) = (placed("--claim gpu=1"), placed("--near g1"));
    assert_eq!(
        (&claimed["devices"], &claimed["mems"], &near["mems"]),
        (&json!({"gpu": ["g0"]}), &json!("1"), &json!("1"))
    );
}
