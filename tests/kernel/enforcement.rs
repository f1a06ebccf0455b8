//! What a grant makes the kernel enforce, in own, adopted and external cgroups.

use std::os::unix::process::ExitStatusExt;

use cgpin::internals::model::{ErrorKind, GrantReply, ReleaseReply};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::probe::{self, Mapping, Report};
use crate::support::process::Process;
use crate::support::rig::{Rig, Way, assert_refused, both_ways, cgroup, workload};
use crate::support::{GIB, MIB, guest, read, view, write};

#[test]
fn a_command_sees_its_cpus_its_node_and_enomem_beyond_its_hugepages() {
    let Some(guest) = guest::enter() else { return };
    // The pool has pages to spare, so that only the limit can refuse the second mapping.
    let _pool = guest.hugepages(1, 2 * MIB, 40);
    both_ways(guest, |rig| {
        let mut command = rig.command(&["run", "--exclusive-cpus", "4", "--memory", "1Gi"]);
        command.args(["--hugepages", "2Mi=64Mi", "--"]).arg(probe::path());
        command.args([probe::huge(2 * MIB, 64 * MIB), probe::huge(2 * MIB, 2 * MIB), probe::touch(MIB)]);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");

        let report = Report::parse(output.stdout);
        assert_eq!([report.cpus, report.mems], ["8-11", "1"]);
        assert_eq!([report.env_cpus.unwrap(), report.env_mems.unwrap()], ["8-11", "1"]);
        assert_eq!(
            report.mappings,
            [Mapping::OnNodes(vec![1]), Mapping::enomem(), Mapping::OnNodes(vec![1])]
        );
        assert_eq!(rig.names(), [""; 0]);
        rig.check();
    });
}

#[test]
fn every_value_reaches_an_own_and_an_adopted_cgroup() {
    let Some(guest) = guest::enter() else { return };
    let _pool = guest.hugepages(1, 2 * MIB, 2);
    let resources = json!({
        "exclusiveCpuset": "9-10", "cpusetMems": "1",
        "cpuQuota": 30_000, "cpuPeriod": 20_000, "cpuBurst": 5000, "cpuShares": 512,
        "memory": 64 * MIB, "memorySwap": 96 * MIB, "hugepages": {"2Mi": 4 * MIB},
    });
    both_ways(guest, |rig| {
        for adopted in [None, Some(guest.make_cgroup("runtime/a"))] {
            let process = Process::sleeper();
            let pid = process.pid();
            let member = json!({"resources": resources, "cgroup": adopted, "pid": pid});
            rig.try_admit(json!({"name": "a", "members": [member]})).unwrap();

            assert_eq!([view::cpus(pid), view::mems(pid)], ["9-10", "1"]);
            assert_eq!(guest.written_cpus(pid), [(9, 10)]);
            assert_eq!(guest.bandwidth(pid), (Some(30_000), 20_000));
            assert_eq!(guest.cgroup_file(pid, guest.either("cpu.cfs_burst_us", "cpu.max.burst")), "5000");
            assert_eq!(guest.shares_or_weight(pid), guest.either(512, 59));
            assert_eq!(guest.memory_limit(pid), Some(64 * MIB));
            let (file, swap) = guest.either(("memory.memsw.limit_in_bytes", 96), ("memory.swap.max", 32));
            assert_eq!(view::limit(&guest.cgroup_file(pid, file)), Some(swap * MIB));
            assert_eq!(guest.hugetlb_limits(pid, "2MB"), (Some(4 * MIB), Some(4 * MIB)));
            // A size that is not named gets nothing, unless the cgroup is somebody else's.
            let unnamed = adopted.is_none().then_some(0);
            assert_eq!(guest.hugetlb_limits(pid, "1GB"), (unnamed, unnamed));
            rig.check();

            drop(process);
            rig.release("a");
            rig.check();
            assert!(adopted.is_none_or(|cgroup| guest.has_cgroup(&cgroup)));
        }
    });
}

#[test]
fn a_process_that_outgrows_its_memory_is_killed() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    rig.admit("a", json!({"memory": 8 * MIB}));
    let mut process = probe::spawn(&[probe::WAIT, &probe::touch(32 * MIB)]);
    rig.attach("a", process.pid()).unwrap();
    process.write_line("");
    assert_eq!(process.wait().signal(), Some(libc::SIGKILL));
}

#[test]
fn shared_workloads_are_off_exclusive_cpus_on_return_and_get_them_back() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        rig.admit("whole", json!({"millicores": 500}));
        rig.admit("confined", json!({"cpusetCpus": "3-5"}));
        rig.try_admit(json!({"name": "grouped", "sharedOnly": true, "members": [{}]})).unwrap();
        rig.try_admit(json!({"name": "adopted", "members": [{"cgroup": guest.make_cgroup("a")}]})).unwrap();
        let processes = ["whole", "confined", "grouped", "adopted"].map(|name| rig.sleeper_in(name));
        let cpus = || processes.each_ref().map(|process| view::cpus(process.pid()));

        assert_eq!(rig.admit("pinned", json!({"exclusiveCpus": 2})).exclusive_cpus.to_string(), "2-3");
        assert_eq!(cpus(), ["0-1,4-15", "4-5", "0-1,4-15", "0-1,4-15"]);
        rig.check();

        let starving = rig.try_admit(workload("greedy", json!({"exclusiveCpuset": "4-5"})));
        assert_refused(starving, ErrorKind::Deferred, &["confined"]);

        rig.release("pinned");
        assert_eq!(cpus(), ["0-15", "3-5", "0-15", "0-15"]);
        rig.check();
    });
}

#[test]
fn an_adopted_cgroup_keeps_its_other_values_and_its_tasks_follow_the_pool_afterwards() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        let adopted = guest.make_cgroup("runtime/a");
        let process = Process::sleeper();
        let pid = process.pid();
        guest.join(&adopted, pid);
        write(guest.file(&adopted, guest.either("memory.limit_in_bytes", "memory.max")), "48M");
        write(guest.file(&adopted, guest.either("cpu.cfs_quota_us", "cpu.max")), "70000");
        write(guest.file(&adopted, "cpuset.mems"), "1");

        let member = json!({"pid": pid, "resources": {"exclusiveCpuset": "2-3"}});
        let grant =
            rig.try_admit(json!({"name": "a", "enforcement": "adopted", "members": [member]})).unwrap();
        assert_eq!(cgroup(&grant), adopted);
        assert_eq!([view::cpus(pid), view::mems(pid)], ["2-3", "1"]);
        assert_eq!((guest.memory_limit(pid), guest.bandwidth(pid).0), (Some(48 * MIB), Some(70_000)));
        let twice = rig.try_admit(json!({"name": "b", "members": [{"cgroup": adopted}]}));
        assert_refused(twice, ErrorKind::Conflict, &[&adopted]);

        assert!(rig.try_release(json!({"name": "a"})).unwrap());
        assert_eq!(view::cpus(pid), "0-15");
        assert_eq!(rig.names(), [""; 0]);
        rig.restart();
        rig.admit("next", json!({"exclusiveCpuset": "2-3"}));
        assert_eq!(view::cpus(pid), "0-1,4-15");
        assert_eq!(guest.memory_limit(pid), Some(48 * MIB));
        rig.check();
    });
}

#[test]
fn an_external_grant_is_told_of_its_neighbours_and_is_enforced_once_bound() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        let admit = |name: &str, resources| -> GrantReply {
            let spec =
                json!({"name": name, "enforcement": "external", "members": [{"resources": resources}]});
            rig.call("Admit", json!({"workload": spec})).unwrap()
        };
        admit("shared", json!({}));
        let reply = admit("pinned", json!({"exclusiveCpus": 2, "memory": 32 * MIB}));
        let updates: Vec<_> =
            reply.updates.iter().map(|each| format!("{} {}", each.name, each.cpus)).collect();
        assert_eq!(updates, ["shared 0-1,4-15"]);
        assert!(!guest.has_cgroup("/cgpin/w-pinned"));

        let (made, process) = (guest.make_cgroup("runtime/pinned"), Process::sleeper());
        guest.join(&made, process.pid());
        rig.change("Bind", json!({"name": "pinned", "cgroup": made})).unwrap();
        assert_eq!([view::cpus(process.pid()), view::mems(process.pid())], ["2-3", "0"]);
        assert_eq!(guest.memory_limit(process.pid()), Some(32 * MIB));
        rig.check();

        drop(process);
        let reply: ReleaseReply = rig.call("Release", json!({"name": "pinned"})).unwrap();
        assert_eq!(reply.updates[0].cpus.to_string(), "0-15");
    });
}

#[test]
fn on_v1_a_process_leaves_its_memory_cgroup_only_for_a_named_limit() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    let (home, process) = (guest.make_cgroup("home"), Process::sleeper());
    guest.join(&home, process.pid());
    rig.admit("a", json!({"exclusiveCpus": 1}));
    rig.attach("a", process.pid()).unwrap();
    assert_eq!(guest.cgroup_of(process.pid(), "memory"), guest.directory("memory", &home));

    rig.resize("a", json!({"memory": 32 * MIB})).unwrap();
    assert_eq!(guest.memory_limit(process.pid()), Some(32 * MIB));
    rig.check();
}

#[test]
fn hugepages_are_booked_against_the_live_pool() {
    let Some(guest) = guest::enter() else { return };
    let asking = |mib: u64| json!({"exclusiveCpus": 1, "hugepages": {"2Mi": mib * MIB}});
    both_ways(guest, |rig| {
        assert!(rig.try_admit(workload("a", asking(8))).is_err());
        let _pool = guest.hugepages(1, 2 * MIB, 16);
        assert_eq!(rig.admit("a", asking(8)).members[0].pinned_mems.to_string(), "1");
        let mut outsider = probe::spawn(&[&probe::huge(2 * MIB, 18 * MIB), probe::HOLD]);
        Report::of(&mut outsider);

        // 16 - 4 - 9 pages remain, whether or not `a` has touched its own.
        let three_pages_remain = || {
            assert_refused(rig.try_admit(workload("b", asking(8))), ErrorKind::Deferred, &["2Mi"]);
            rig.change("Admit", json!({"workload": workload("b", asking(6)), "dryRun": true})).unwrap();
        };
        three_pages_remain();
        let mut holder = probe::spawn(&[probe::WAIT, &probe::huge(2 * MIB, 8 * MIB), probe::HOLD]);
        rig.attach("a", holder.pid()).unwrap();
        holder.write_line("");
        assert_eq!(Report::of(&mut holder).mappings, [Mapping::OnNodes(vec![1])]);
        three_pages_remain();
        rig.check();
    });
}

#[test]
fn memory_beyond_one_node_spans_both() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    let grant = rig.admit("a", json!({"exclusiveCpus": 2, "memory": 3 * GIB}));
    assert_eq!(grant.members[0].pinned_mems.to_string(), "0-1");
    assert_eq!(read(guest.file(cgroup(&grant), "cpuset.mems")), "0-1");
    rig.check();
}

#[test]
fn an_attached_process_loses_its_narrower_affinity() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Embedded);
    rig.admit("a", json!({"exclusiveCpuset": "2-3"}));
    // On 6.12 a mask outlasts the move to another cpuset.
    let (process, mut mask) = (Process::sleeper(), CpuSet::new());
    mask.set(2).unwrap();
    sched_setaffinity(Pid::from_raw(process.pid().cast_signed()), &mask).unwrap();
    rig.attach("a", process.pid()).unwrap();
    assert_eq!(view::cpus(process.pid()), "2-3");
    rig.resize("a", json!({"exclusiveCpuset": "2-5"})).unwrap();
    assert_eq!(view::cpus(process.pid()), "2-5");
}
