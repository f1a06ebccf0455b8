//! A failure at each point of a transaction, and of its undo.

use cgpin::internals::cgroup::fault;
use cgpin::internals::model::{Error, ErrorKind};
use serde_json::{Value, json};

use crate::scene::{Picture, Scene};
use crate::support::guest;
use crate::support::line::Line;
use crate::support::rig::{Rig, Way, assert_refused, workload};

/// Makes a call in the embedded engine with a fault such as `fail:3`. Gives the error, if that made one.
fn call_with(rig: &Rig, fault: &str, (method, parameters): &(&str, Value)) -> Option<Error> {
    fault::inject(fault);
    let outcome = rig.call::<Value>(method, parameters.clone());
    fault::inject("");
    outcome.err().inspect(|error| assert!(error.message().contains("injected fault"), "{fault}: {error}"))
}

/// Fails each point of a call in turn, and then lets it succeed. Gives the last point that failed it.
fn fail_each_point(rig: &Rig, call: &(&str, Value)) -> u32 {
    let before = Picture::of(rig);
    let mut point = 1;
    while let Some(error) = call_with(rig, &format!("fail:{point}"), call) {
        before.assert_unchanged(rig, error.message());
        point += 1;
    }
    assert!(point > 3, "{} has only {} points", call.0, point - 1);
    assert_ne!(Picture::of(rig), before);
    rig.check();
    point - 1
}

fn fail_each_point_of_a_life(enforcement: &str) {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    let mut scene = Scene::set(&rig);
    let [admit, resize, release] = scene.life(enforcement);
    fail_each_point(&rig, &admit);
    fail_each_point(&rig, &resize);
    if enforcement == "own" {
        scene.end_process();
    }
    fail_each_point(&rig, &release);
    scene.assert_neighbours_live();
}

#[test]
fn a_failure_at_any_point_restores_own_cgroups() {
    fail_each_point_of_a_life("own");
}

#[test]
fn a_failure_at_any_point_restores_an_adopted_cgroup() {
    fail_each_point_of_a_life("adopted");
}

#[test]
fn a_failure_at_any_point_restores_the_members() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    rig.try_admit(json!({"name": "w", "members": [{"name": "a", "resources": {"millicores": 100}}]}))
        .unwrap();
    let member = json!({"name": "b", "resources": {"millicores": 300, "cpusetCpus": "4"}});
    let add = json!({"name": "w", "member": member});
    let last = fail_each_point(&rig, &("AddMember", add.clone()));
    fail_each_point(&rig, &("RemoveMember", json!({"name": "w", "member": "b"})));

    // Recovery too must lower the parent's quota under that of a member that it has just removed.
    let before = Picture::of(&rig);
    let (mut line, _caller) = Line::to_caller(&rig, &format!("kill:{last}"));
    assert_eq!(line.call("AddMember", &add), None);
    before.assert_unchanged(&rig, "after the recovery");
}

#[test]
fn a_failed_undo_marks_the_workload_degraded_and_holds_its_cpus_back() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    let mut scene = Scene::set(&rig);
    let [admit, resize, release] = scene.life("own");

    let empty = Picture::of(&rig);
    let mut degraded = 0;
    // The first admission goes without the process, which a release would kill.
    let mut bare = admit.clone();
    bare.1["workload"]["members"][0]["pid"] = Value::Null;
    for point in (1..).step_by(4) {
        let error = call_with(&rig, &format!("fail-from:{point}"), &bare);
        if let (Some(_), Ok(grant)) = (&error, rig.try_get("w")) {
            degraded += 1;
            assert!(grant.degraded.is_some() && grant.exclusive_cpus.to_string() == "2-3", "{grant:?}");
            assert_refused(
                rig.try_admit(workload("x", json!({"exclusiveCpuset": "2"}))),
                ErrorKind::Deferred,
                &[],
            );
            assert!(
                rig.change(bare.0, bare.1.clone()).is_err(),
                "a retry took a failed admission for a grant"
            );
            assert!(!rig.health().healthy);
        }
        rig.try_release(release.1.clone()).unwrap();
        empty.assert_unchanged(&rig, &format!("{error:?}"));
        if error.is_none() {
            break;
        }
    }
    assert!(degraded > 2, "only {degraded} admissions left a degraded workload");

    rig.change(admit.0, admit.1).unwrap();
    for (call, held) in [(resize, "2-4"), (release, "3-4")] {
        if call.0 == "Release" {
            scene.end_process();
        }
        let (before, mut degraded) = (Picture::of(&rig), 0);
        for point in (1..).step_by(2) {
            let Some(error) = call_with(&rig, &format!("fail-from:{point}"), &call) else { break };
            if error.message().contains("degraded") {
                degraded += 1;
                // After a resize, its tasks may be on the old CPUs or on the new.
                let grant = rig.get("w");
                assert!(grant.degraded.is_some(), "{error}");
                assert_eq!(grant.exclusive_cpus.to_string(), held, "{error}");
                assert!(!rig.machine().free_cpus.intersects(&grant.exclusive_cpus));
            }
            // With the fault gone, a repair brings back the last recorded state.
            assert!(rig.health().healthy, "{error}");
            before.assert_unchanged(&rig, error.message());
        }
        assert!(degraded > 2, "only {degraded} failures of {} left a degraded workload", call.0);
    }
    scene.assert_neighbours_live();
    rig.check();
}
