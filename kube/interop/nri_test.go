package interop

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/net/multiplex"
	"github.com/containerd/ttrpc"
)

func TestNRIFollowsAContainerThroughItsLife(t *testing.T) {
	r := newRuntime(t)
	r.plug()
	web := r.run(r.runPod("web", burstable, nil), "app", 2000)
	equal(t, "a Burstable container's CPUs", r.cpu(web).Cpus, allCPUs)

	pod := r.runPod("db", guaranteed, nil)
	db := newContainer(pod, "app", 2000)
	reply, err := r.create(pod, db)
	must(t, err)
	placed := reply.Adjust.Linux.Resources.Cpu
	equal(t, "nodes and quota", []any{placed.Mems, placed.Quota.Value}, "[0 -1]")
	equal(t, "updates in the same reply", len(reply.Update), 1)
	apart(t, placed.Cpus, 2, reply.Update[0].Linux.Resources.Cpu.Cpus)
	equal(t, "the neighbour's quota", r.cpu(web).Quota.Value, 200000)
	// Only a bound member's cgroup is written: this runtime writes none.
	r.startContainer(pod, db)
	equal(t, "the bound cgroup", effectiveCPUs(db), placed.Cpus)
	apart(t, effectiveCPUs(db), 2, effectiveCPUs(web))

	log := r.run(pod, "log", 500)
	equal(t, "a fractional sibling", []any{r.cpu(log).Cpus, r.cpu(log).Quota.Value}, []any{r.cpu(web).Cpus, 50000})

	r.exit(pod, db, 1)
	r.checkHealth()
	r.admit("intruder", object{"exclusiveCpus": 2})
	r.awaitCPUs(web, effectiveCPUs(web))
	apart(t, placed.Cpus+","+r.member("", "main").ExclusiveCpus, 4, r.cpu(web).Cpus)
	again := r.run(pod, "app", 2000)
	r.exit(pod, db, 1)
	r.remove(pod, db)
	equal(t, "after a restart and late notices", r.member("db", "app"), member{"app", placed.Cpus, "0", again.Linux.CgroupsPath, nil})
	r.call("Release", object{"name": "intruder"}, nil)

	must(t, r.resize(pod, again, 3000))
	apart(t, r.cpu(again).Cpus, 3, r.cpu(log).Cpus)
	refused(t, r.resize(pod, again, 9000), "Infeasible")
	apart(t, effectiveCPUs(again), 3, effectiveCPUs(web))
	must(t, r.resize(pod, again, 1500))
	equal(t, "back in the pool", []any{r.cpu(again).Cpus, r.cpu(again).Quota.Value}, []any{allCPUs, 150000})
	must(t, r.resize(pod, again, 1000))

	r.exit(pod, log, 0)
	r.remove(pod, log)
	equal(t, "members", r.members(), "[db/app web/app]")
	r.stopPod(pod)
	equal(t, "members", r.members(), "[web/app]")
	r.awaitCPUs(web, allCPUs)

	r.run(r.runPod("db", guaranteed, nil), "app", 1000)
	must(t, r.nri.RemovePodSandbox(t.Context(), &api.RemovePodSandboxRequest{Pod: pod}))
	equal(t, "after the old sandbox is removed", r.members(), "[db/app web/app]")
	r.checkHealth()
}

func TestNRIPolicyComesFromAnnotations(t *testing.T) {
	r := newRuntime(t)
	r.plug()
	type notes = map[string]string

	pod := r.runPod("nic", guaranteed, notes{"cgpin.io/near.fast": cardOnNode1})
	fast, slow := r.cpu(r.run(pod, "fast", 2000)), r.cpu(r.run(pod, "slow", 1000))
	equal(t, "near the card, and not", []string{fast.Cpus, fast.Mems, slow.Mems}, "[4-5 1 0]")
	r.stopPod(pod)

	pod = r.runPod("strict", guaranteed, notes{"cgpin.io/align": "single-numa-node", "cgpin.io/cpu-option": "full-pcpus-only"})
	for _, millicores := range []int{6000, 1000} {
		_, err := r.create(pod, newContainer(pod, "app", millicores))
		refused(t, err, "Infeasible")
	}
	equal(t, "members after refusals", r.members(), "[]")
	r.stopPod(pod)

	pod = r.runPod("modest", guaranteed, notes{"cgpin.io/shared-only": "true"})
	equal(t, "shared only", r.cpu(r.run(pod, "app", 2000)).Cpus, allCPUs)
	r.stopPod(pod)

	// The first container alone would fit node 0, which has three CPUs to give.
	pod = newPod("whole", guaranteed, notes{"cgpin.io/scope": "workload", "cgpin.io/align": "single-numa-node"})
	pod.Linux.PodResources = limits(4000)
	pod.Linux.PodResources.Memory.Limit.Value *= 2
	must(t, r.tryPod(pod))
	equal(t, "one node for the pod", []string{r.cpu(r.run(pod, "a", 1000)).Mems, r.cpu(r.run(pod, "b", 3000)).Mems}, "[1 1]")
	r.stopPod(pod)

	refused(t, r.tryPod(newPod("typo", guaranteed, notes{"cgpin.io/allign": "none"})), `"cgpin.io/allign" is unknown`)
	refused(t, r.tryPod(newPod("typo", guaranteed, notes{"cgpin.io/align": "tight"})), "tight")
	equal(t, "grants", r.grants(), "[]")
}

func TestNRIFreesAFinishedInitButNotACrashedApp(t *testing.T) {
	r := newRuntime(t)
	r.plug()
	pod := r.runPod("db", guaranteed, nil)
	r.run(pod, "sidecar", 1000)
	r.exit(pod, r.run(pod, "init", 6000), 0)
	r.exit(pod, r.run(pod, "crashing", 2000), 1)
	r.run(pod, "app", 2000)
	equal(t, "members", r.members(), "[db/sidecar db/crashing db/app]")
}

// The stand-in runtime gives no time of an exit, so the code 0 is as none.
func TestNRIKeepsACrashedAppWithoutExitCodes(t *testing.T) {
	r := newRuntime(t)
	r.plug()
	start := func(name string, millicores int) *api.PodSandbox {
		pod := newPod(name, guaranteed, nil)
		pod.Linux.PodResources = limits(millicores)
		must(t, r.tryPod(pod))
		return pod
	}
	pod := start("db", 4000)
	r.exit(pod, r.run(pod, "init", 1000), 0)
	r.exit(pod, r.run(pod, "crashing", 2000), 0)
	r.run(pod, "app", 2000)
	equal(t, "members", r.members(), "[db/crashing db/app]")

	// Three CPUs are left, and the pod's request is larger only for a container in the shared pool.
	pod = start("tight", 4500)
	r.exit(pod, r.run(pod, "init", 2000), 0)
	r.run(pod, "app", 2000)
	equal(t, "members", r.members(), "[db/crashing db/app tight/app]")
}

func TestNRIReservesThePodsHugepages(t *testing.T) {
	r := newRuntime(t)
	pool := func(pages int) {
		r.call("SetHugePages", object{"pools": []object{{"node": 1, "size": "2Mi", "pages": pages}}}, nil)
	}
	pool(4)
	r.plug()
	pod := newPod("db", guaranteed, map[string]string{"cgpin.io/scope": "workload", "cgpin.io/align": "single-numa-node"})
	pod.Linux.PodResources = limits(2000)
	pod.Linux.PodResources.Memory.Limit.Value *= 2
	makeCgroup(t, pod.Linux.CgroupParent)
	must(t, os.WriteFile(cgroupRoot+pod.Linux.CgroupParent+"/hugetlb.2MB.max", []byte("8M"), 0))
	must(t, r.tryPod(pod))
	plain, huge := r.run(pod, "plain", 1000), newContainer(pod, "huge", 1000)
	huge.Linux.Resources.HugepageLimits = []*api.HugepageLimit{{PageSize: "2MB", Limit: 8 * mib}}
	_, err := r.create(pod, huge)
	must(t, err)
	equal(t, "the nodes", []string{r.cpu(plain).Mems, r.cpu(huge).Mems}, "[1 1]")
	r.stopPod(pod)
	pool(0)
}

func TestNRIKeepsCRIOsPodsThatHaveNoProcess(t *testing.T) {
	r := newRuntimeNamed(t, "cri-o")
	bridge := r.plug()
	crashing, ended := r.runPod("crashing", guaranteed, nil), r.runPod("ended", guaranteed, nil)
	r.exit(crashing, r.run(crashing, "app", 2000), 1)
	r.exit(ended, r.run(ended, "app", 2000), 0)
	_ = bridge.stop(syscall.SIGKILL)
	r.change(func() { crashing.Pid, ended.Pid = 0, 0 })
	must(t, os.Remove(cgroupRoot+ended.Linux.CgroupParent))
	r.plug()
	await(t, "members", r.members, "[crashing/app]")
}

func TestNRIReconcilesOnSynchronize(t *testing.T) {
	r := newRuntime(t)
	bridge := r.plug()
	kept, gone := r.runPod("kept", guaranteed, nil), r.runPod("gone", guaranteed, nil)
	keptApp := r.run(kept, "app", 2000)
	r.run(gone, "app", 4000)
	r.admit("not-a-pod", object{})
	before := r.cpu(keptApp).Cpus
	_ = bridge.stop(syscall.SIGKILL)

	// With no plugin these go through unplaced.
	r.stopPod(gone)
	r.change(func() { gone.Pid, r.pods[gone.Id] = 0, gone })
	late := r.run(r.runPod("late", guaranteed, nil), "app", 4000)
	typo := r.run(r.runPod("typo", burstable, map[string]string{"cgpin.io/nonsense": ""}), "app", 100)
	// Enough for a list that is split, and for an answer over the runtime's 4096-byte buffer.
	crowd := r.runPod("crowd", burstable, nil)
	for i := range 56 {
		container := newContainer(crowd, fmt.Sprint("c", i), 100)
		container.Env = []string{"A=" + strings.Repeat("a", 80<<10)}
		_, err := r.create(crowd, container)
		must(t, err)
	}

	r.plug()
	equal(t, "the kept container", r.cpu(keptApp).Cpus, before)
	equal(t, "the late container", []any{effectiveCPUs(late), r.cpu(late).Quota.Value}, []any{r.cpu(late).Cpus, -1})
	apart(t, before+","+r.cpu(late).Cpus, 6, r.cpu(typo).Cpus)
	for _, container := range r.containers {
		if container.PodSandboxId == crowd.Id {
			equal(t, container.Name, r.cpu(container).Cpus, r.cpu(typo).Cpus)
		}
	}
	r.stopPod(crowd)
	equal(t, "members", r.members(), "[/main kept/app late/app typo/app]")

	// containerd reports no end for a pod that is older than its own process.
	r.exit(kept, keptApp, 0)
	r.change(func() { delete(r.pods, kept.Id) })
	await(t, "members", r.members, "[/main late/app typo/app]")
}

func TestNRILeavesAUsersWorkloadOfAPodsNameAlone(t *testing.T) {
	r := newRuntimeNamed(t, "test", "[users.4001]", "workloads = 2", "memory = 'max'", "millicores = 'max'")
	running, next := r.runPod("running", guaranteed, nil), newPod("next", guaranteed, nil)
	app := r.run(running, "app", 2000)
	must(t, os.Chmod(r.path("api"), 0o666))
	for _, pod := range []*api.PodSandbox{running, next} {
		name := "shop:" + pod.Name + ":" + pod.Id[:13]
		workload := object{"name": name, "members": []object{{"name": "app"}}}
		must(t, syscall.Seteuid(4001))
		err := varlink(r.path("api"), "Admit", object{"workload": workload}, nil)
		must(t, syscall.Seteuid(0))
		must(t, err)
		defer r.call("Release", object{"name": name}, nil)
	}
	before := r.grants()

	r.plug().awaitLog(t, "event=not-placed")
	equal(t, "the user's workloads", r.grants(), before)
	equal(t, "the running container's CPUs", r.cpu(app).Cpus, "")
	refused(t, r.tryPod(next), "belongs to user 4001")

	r.remove(running, app)
	equal(t, "the user's workloads after the container's removal", r.grants(), before)
	r.stopPod(running)
	equal(t, "the user's workloads after the pod's end", r.grants(), before)
}

func TestNRIOutlivesRestartsOfEitherSide(t *testing.T) {
	r := newRuntime(t)
	// NRI's Stop leaves a plugin's connection open, unlike the end of a process. So there is a wire to cut.
	wire, err := net.Listen("unix", r.path("wire.sock"))
	must(t, err)
	defer wire.Close()
	connect := func() net.Conn {
		r.syncs.Store(0)
		toBridge, err := wire.Accept()
		must(t, err)
		toRuntime, err := net.Dial("unix", r.path("nri.sock"))
		must(t, err)
		go func() { _, _ = io.Copy(toBridge, toRuntime) }()
		go func() { _, _ = io.Copy(toRuntime, toBridge) }()
		r.awaitSync()
		return toBridge
	}
	r.bridge("--nri", r.path("wire.sock"))
	first := connect()
	big, waiting := r.runPod("big", guaranteed, nil), r.runPod("waiting", guaranteed, nil)
	r.run(big, "app", 6000)

	// What starts while the runtime has no plugin cannot be refused. It waits in the shared pool.
	r.nri.Stop()
	first.Close()
	r.listen()
	late := r.run(waiting, "app", 2000)
	defer connect().Close()
	equal(t, "members", r.members(), "[big/app waiting/app]")
	equal(t, "its CPUs", r.cpu(late).Cpus, "0-1")

	_ = r.daemon.stop(syscall.SIGKILL)
	_, err = r.create(waiting, newContainer(waiting, "more", 100))
	refused(t, err, "is cgpind running?")
	r.stopPod(big)
	r.startDaemon()
	await(t, "members", r.members, "[waiting/app]")
	await(t, "the quota", func() int64 { return r.cpu(late).Quota.Value }, -1)
	equal(t, "exclusive CPUs", r.cpu(late).Cpus, r.member("waiting", "app").ExclusiveCpus)
}

type registrar struct{ api.RuntimeService }

func (registrar) RegisterPlugin(context.Context, *api.RegisterPluginRequest) (*api.Empty, error) {
	return &api.Empty{}, nil
}

// acceptNRI takes the connection of a bridge, which tries again until somebody listens.
func (n *node) acceptNRI() net.Conn {
	listener, err := net.Listen("unix", n.path("nri.sock"))
	must(n.t, err)
	defer listener.Close()
	conn, err := listener.Accept()
	must(n.t, err)
	n.t.Cleanup(func() { conn.Close() })
	return conn
}

// pluginOn lets the bridge register, and gives its methods.
func (n *node) pluginOn(conn net.Conn) api.PluginService {
	mux := multiplex.Multiplex(conn, multiplex.WithBlockedRead())
	n.t.Cleanup(func() { mux.Close() })
	toPlugin, err := mux.Open(multiplex.PluginServiceConn)
	must(n.t, err)
	toRuntime, err := mux.Listen(multiplex.RuntimeServiceConn)
	must(n.t, err)
	server, err := ttrpc.NewServer()
	must(n.t, err)
	api.RegisterRuntimeService(server, registrar{})
	go func() { _ = server.Serve(n.t.Context(), toRuntime) }()
	mux.Unblock()
	return api.NewPluginClient(ttrpc.NewClient(toPlugin))
}

// Before NRI 0.12 a runtime sent the events without an answer through one method.
func TestNRITakesEventsThroughStateChange(t *testing.T) {
	n := newNode(t)
	n.bridge("--nri", n.path("nri.sock"))
	plugin, pod := n.pluginOn(n.acceptNRI()), newPod("db", guaranteed, nil)
	_, err := plugin.Configure(t.Context(), &api.ConfigureRequest{RequestTimeout: timeout.Milliseconds()})
	must(t, err)
	for count, event := range []api.Event{api.Event_POST_CREATE_CONTAINER, api.Event_RUN_POD_SANDBOX, api.Event_STOP_POD_SANDBOX} {
		_, err = plugin.StateChange(t.Context(), &api.StateChangeEvent{Event: event, Pod: pod})
		must(t, err)
		equal(t, "grants after "+event.String(), len(n.grants()), count%2)
	}

	// A runtime would drop a late plugin and start the container unplaced, so a stuck daemon must be an error.
	_, err = plugin.Configure(t.Context(), &api.ConfigureRequest{RequestTimeout: 400})
	must(t, err)
	must(t, n.daemon.Process.Signal(syscall.SIGSTOP))
	_, err = plugin.CreateContainer(t.Context(), &api.CreateContainerRequest{Pod: pod, Container: newContainer(pod, "app", 1000)})
	refused(t, err, "no answer within 300 ms")
}

func TestNRILiftsThePodsQuotaAndLeavesItsMemoryToKubelet(t *testing.T) {
	r := newRuntime(t)
	bridge := r.plug()
	write := func(cgroup, file, value string) { must(t, os.WriteFile(cgroupRoot+cgroup+"/"+file, []byte(value), 0)) }
	quota := func(pod *api.PodSandbox) string { return read(cgroupRoot + pod.Linux.CgroupParent + "/cpu.max") }
	db, web := r.runPod("db", guaranteed, nil), r.runPod("web", guaranteed, nil)
	for _, pod := range []*api.PodSandbox{db, web} {
		makeCgroup(t, pod.Linux.CgroupParent)
		write(pod.Linux.CgroupParent, "cpu.max", "200000")
	}
	app := r.run(db, "app", 2000)
	r.run(web, "app", 1500)
	equal(t, "the quotas at the start", []string{quota(db), quota(web)}, "[max 100000 200000 100000]")
	write(db.Linux.CgroupParent, "cpu.max", "300000")
	await(t, "the quota after kubelet's rewrite", func() string { return quota(db) }, "max 100000")

	must(t, bridge.stop(syscall.SIGTERM))
	write(app.Linux.CgroupsPath, "memory.max", "96M")
	write(app.Linux.CgroupsPath, "cpuset.cpus", allCPUs)
	await(t, "the repaired cpuset", func() string { return effectiveCPUs(app) }, r.cpu(app).Cpus)
	equal(t, "kubelet's memory limit", read(cgroupRoot+app.Linux.CgroupsPath+"/memory.max"), 96*mib)
}
