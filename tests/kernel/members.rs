//! Workloads of several members: pods, inits, late arrivals and restarts.

use cgpin::internals::model::{ErrorKind, Grant};
use serde_json::{Value, json};

use crate::support::guest::{self, Guest};
use crate::support::probe::{self, Mapping, Report};
use crate::support::process::Process;
use crate::support::rig::{Rig, Way, assert_refused, both_ways, cgroup};
use crate::support::{MIB, read, view, write};

const POD: &str = "
apiVersion: v1
kind: Pod
metadata: {name: pod}
spec:
  overhead: {memory: 8Mi}
  initContainers:
    - name: init
      resources: {limits: {cpu: 4, memory: 96Mi}}
    - name: sidecar
      restartPolicy: Always
      resources: {limits: {cpu: 250m, memory: 16Mi}}
  containers:
    - name: app
      resources: {limits: {cpu: 2, memory: 64Mi, hugepages-2Mi: 4Mi}}
";

/// The files of the quota, the weight, the memory limit and the hugepage limit, on v1 and on v2.
const LIMITS: [(&str, &str); 4] = [
    ("cpu.cfs_quota_us", "cpu.max"),
    ("cpu.shares", "cpu.weight"),
    ("memory.limit_in_bytes", "memory.max"),
    ("hugetlb.2MB.rsvd.limit_in_bytes", "hugetlb.2MB.rsvd.max"),
];

fn limit(guest: Guest, cgroup: &str, (v1, v2): (&str, &str)) -> Option<u64> {
    let text = read(guest.file(cgroup, guest.either(v1, v2))).replace("-1", "max");
    view::limit(text.split(' ').next().unwrap())
}

fn add(rig: &Rig, member: Value) -> cgpin::internals::model::Result<Grant> {
    rig.change("AddMember", json!({"name": "w", "member": member}))
}

fn remove(rig: &Rig, member: &str, binding: Value) -> bool {
    let reply: Value =
        rig.call("RemoveMember", json!({"name": "w", "member": member, "bindingId": binding})).unwrap();
    reply["released"] == true
}

#[test]
fn a_pod_with_an_init_a_sidecar_and_an_app_has_kubelets_values() {
    let Some(guest) = guest::enter() else { return };
    let _pool = guest.hugepages(0, 2 * MIB, 4);
    both_ways(guest, |rig| {
        let manifest = rig.directory.path().join("pod.yaml");
        write(&manifest, POD);
        rig.json(&["admit", "-f", manifest.to_str().unwrap()]);
        let grant = rig.list().remove(0);
        let (name, parent) = (&grant.name, grant.cgroup.as_ref().unwrap().as_str());
        for (cgroup, quota, (shares, weight), memory, hugepages) in [
            (parent.to_owned(), None, (4096, 303), 96 + 8, 4),
            (format!("{parent}/m-init"), None, (4096, 303), 96, 0),
            (format!("{parent}/m-sidecar"), Some(25_000), (256, 35), 16, 0),
            (format!("{parent}/m-app"), None, (2048, 174), 64, 4),
        ] {
            let expected =
                [quota, Some(guest.either(shares, weight)), Some(memory * MIB), Some(hugepages * MIB)];
            assert_eq!(LIMITS.map(|files| limit(guest, &cgroup, files)), expected, "{cgroup}");
        }

        let init = rig.sleeper_in(&format!("{name}/init"));
        assert_eq!([view::cpus(init.pid()), view::mems(init.pid())], ["2-5", "0"]);
        drop(init);
        let sidecar = rig.sleeper_in(&format!("{name}/sidecar"));
        assert_eq!(view::cpus(sidecar.pid()), "0-1,6-15");
        rig.check();

        let mut app = probe::spawn(&[probe::WAIT, &probe::huge(2 * MIB, 4 * MIB), probe::HOLD]);
        assert_eq!(rig.attach(&format!("{name}/app"), app.pid()).unwrap().exclusive_cpus.to_string(), "2-3");
        assert_eq!(view::cpus(sidecar.pid()), "0-1,4-15");
        app.write_line("");
        let report = Report::of(&mut app);
        assert_eq!([report.cpus, report.mems], ["2-3", "0"]);
        assert_eq!(report.mappings, [Mapping::OnNodes(vec![0])]);
        let (file, no_swap) = guest.either(("memory.memsw.limit_in_bytes", 64 * MIB), ("memory.swap.max", 0));
        assert_eq!(view::limit(&guest.cgroup_file(app.pid(), file)), Some(no_swap));
        rig.check();
    });
}

#[test]
fn an_inits_surplus_is_freed_once_and_a_lingering_init_is_moved_off_it() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    for (init, held) in [(4, 5), (1, 3)] {
        let members = json!([
            {"name": "sidecar", "role": "sidecar", "resources": {"exclusiveCpus": 1}},
            {"name": "init", "role": "init", "resources": {"exclusiveCpus": init}},
            {"name": "app", "resources": {"exclusiveCpus": 2}},
        ]);
        let grant = rig.try_admit(json!({"name": "w", "members": members})).unwrap();
        assert_eq!(grant.exclusive_cpus.len(), held);
        let kept = grant.members[0].exclusive_cpus.clone() | &grant.members[2].exclusive_cpus;
        assert_eq!(kept.len(), 3);

        let (lingering, app) = (rig.sleeper_in("w/init"), rig.sleeper_in("w/app"));
        assert_eq!(rig.get("w").exclusive_cpus, kept);
        assert_eq!(view::cpus(lingering.pid()), rig.machine().shared_cpus.to_string());
        rig.check();

        drop(lingering);
        assert!(remove(&rig, "init", Value::Null));
        assert!(!remove(&rig, "init", Value::Null));
        assert_eq!(rig.get("w").exclusive_cpus, kept);
        assert_eq!(view::cpus(app.pid()), grant.members[2].exclusive_cpus.to_string());
        rig.check();
        rig.release("w");
    }
}

#[test]
fn an_app_that_joins_its_cgroup_by_itself_frees_the_surplus_too() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        let members = json!([
            {"name": "init", "role": "init", "resources": {"exclusiveCpus": 4}},
            {"name": "app", "resources": {"exclusiveCpus": 2}},
        ]);
        let grant = rig.try_admit(json!({"name": "w", "members": members})).unwrap();
        let app = Process::sleeper();
        guest.join(cgroup(&grant), app.pid());
        rig.wait_for_repair("the surplus is free", || rig.get("w").exclusive_cpus.len() == 2);
        rig.check();
    });
}

#[test]
fn members_arrive_one_at_a_time_inside_the_reserved_totals() {
    let Some(guest) = guest::enter() else { return };
    let _pool = guest.hugepages(0, 2 * MIB, 2);
    both_ways(guest, |rig| {
        let limits_of_whole = json!({"hugepages": {"2Mi": 4 * MIB}});
        let spec = json!({"name": "w", "reserve": {"exclusiveCpus": 4}, "limits": limits_of_whole});
        let reserved = rig.try_admit(spec).unwrap().exclusive_cpus;
        assert!(!rig.admit("other", json!({"exclusiveCpus": 2})).exclusive_cpus.intersects(&reserved));

        let processes = ["a", "b"].map(|name| {
            let process = Process::sleeper();
            let grant =
                add(rig, json!({"name": name, "pid": process.pid(), "resources": {"exclusiveCpus": 2}}))
                    .unwrap();
            assert_eq!(grant.exclusive_cpus, reserved);
            // Each inherits the workload's limit, though the pool has that much only once.
            assert_eq!(guest.hugetlb_limits(process.pid(), "2MB"), (Some(4 * MIB), Some(4 * MIB)));
            process
        });
        assert_eq!(processes.each_ref().map(|process| view::cpus(process.pid())), ["2-3", "4-5"]);
        let third = json!({"name": "c", "resources": {"exclusiveCpus": 1}});
        assert!(add(rig, third.clone()).is_err());
        let busy = rig.call::<Value>("RemoveMember", json!({"name": "w", "member": "a"}));
        assert_refused(busy, ErrorKind::Busy, &[]);
        rig.check();

        rig.call::<Value>("RemoveMember", json!({"name": "w", "member": "a", "kill": true})).unwrap();
        assert_eq!(rig.get("w").exclusive_cpus, reserved);
        assert_eq!(add(rig, third).unwrap().members[1].exclusive_cpus.to_string(), "2");
        assert_eq!(view::cpus(processes[1].pid()), "4-5");
        rig.check();
    });
}

#[test]
fn a_restarted_member_keeps_its_cpus_and_the_old_stop_notice_changes_nothing() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        // Once `lower` is gone, a fresh placement would take its CPUs.
        rig.admit("lower", json!({"exclusiveCpus": 2}));
        let instance = |name| json!({"name": "app", "cgroup": guest.make_cgroup(name), "resources": {"exclusiveCpus": 2}});
        let old =
            rig.try_admit(json!({"name": "w", "members": [instance("old")]})).unwrap().members[0].binding_id;
        drop(rig.sleeper_in("w"));
        rig.release("lower");

        let new = add(rig, instance("new")).unwrap().members[0].binding_id;
        let process = rig.sleeper_in("w");
        assert!(!remove(rig, "app", json!(old)));
        assert!(!rig.try_release(json!({"name": "w", "bindingId": old})).unwrap());
        guest.remove_cgroup("/scratch/old");
        assert_eq!(guest.cgroup_of(process.pid(), "cpuset"), guest.directory("cpuset", "/scratch/new"));
        assert_eq!(view::cpus(process.pid()), "4-5");
        rig.check();

        assert!(remove(rig, "app", json!(new)));
        assert_eq!(view::cpus(process.pid()), "0-15");
    });
}

#[test]
fn a_pinned_member_and_its_parent_are_not_throttled_but_others_are() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    let sidecar = json!({"name": "sidecar", "role": "sidecar", "resources": {"millicores": 200}});
    rig.try_admit(json!({"name": "w", "members": [sidecar]})).unwrap();
    let quota = |below: &str| limit(guest, &format!("/cgpin/w-w{below}"), LIMITS[0]);
    assert_eq!(["", "/m-sidecar"].map(quota), [Some(20_000); 2]);

    add(&rig, json!({"name": "app", "resources": {"exclusiveCpus": 2}})).unwrap();
    assert_eq!(["", "/m-sidecar", "/m-app"].map(quota), [None, Some(20_000), None]);
    assert!(remove(&rig, "app", Value::Null));

    // v1 refuses a parent under its child, even under one that was just removed.
    add(&rig, json!({"name": "big", "resources": {"millicores": 4096}})).unwrap();
    assert_eq!(["", "/m-big"].map(quota), [Some(429_600), Some(409_600)]);
    assert!(remove(&rig, "big", Value::Null));
    assert_eq!(quota(""), Some(20_000));
    rig.check();
}
