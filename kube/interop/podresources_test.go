package interop

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/containerd/nri/pkg/api"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
)

func nodesOf(topology *podresources.TopologyInfo) (nodes []int64) {
	for _, node := range topology.GetNodes() {
		nodes = append(nodes, node.ID)
	}
	return nodes
}

func describe(pods ...*podresources.PodResources) (lines []string) {
	for _, pod := range pods {
		for _, container := range pod.Containers {
			line := fmt.Sprint(pod.Namespace, "/", pod.Name, "/", container.Name, container.CpuIds)
			for _, memory := range container.Memory {
				line += fmt.Sprint(memory.MemoryType, "=", memory.Size/mib, nodesOf(memory.Topology))
			}
			for _, devices := range container.Devices {
				line += fmt.Sprintf("%s=%v%v", devices.ResourceName, devices.DeviceIds, nodesOf(devices.Topology))
			}
			lines = append(lines, line)
		}
	}
	return lines
}

func TestPodResourcesListsLivePodsOnly(t *testing.T) {
	const pool = "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"
	r := newRuntime(t)
	must(t, os.WriteFile(pool, []byte("4"), 0))
	defer os.WriteFile(pool, []byte("0"), 0)
	r.plug("--pod-resources", r.path("pods/kubelet.sock"))
	client := podresources.NewPodResourcesListerClient(dial(t, r.path("pods/kubelet.sock")))
	list := func() []string {
		reply, err := client.List(t.Context(), &podresources.ListPodResourcesRequest{})
		must(t, err)
		return describe(reply.PodResources...)
	}
	get := func(namespace, name string) (*podresources.GetPodResourcesResponse, error) {
		return client.Get(t.Context(), &podresources.GetPodResourcesRequest{PodName: name, PodNamespace: namespace})
	}

	db := r.runPod("db", guaranteed, nil)
	app := newContainer(db, "app", 2000)
	app.Linux.Resources.HugepageLimits = []*api.HugepageLimit{{PageSize: "2MB", Limit: 4 * mib}, {PageSize: "1GB"}}
	_, err := r.create(db, app)
	must(t, err)
	r.run(r.runPod("web", burstable, nil), "app", 500)
	r.admit("not-a-pod", object{"exclusiveCpus": 1})
	r.call("Admit", object{"workload": object{
		"name": "static", "enforcement": "external", "labels": object{"io.kubernetes.pod.namespace": "host"},
		"members": []object{{"name": "init", "role": "init"}, {"name": "app"}, {"name": "side", "role": "sidecar"}},
	}}, nil)
	const dbLine, others = "shop/db/app[4 5]memory=64 [1]hugepages-2Mi=4 [1]", "shop/web/app[] host/static/side[] host/static/app[]"
	equal(t, "the list", list(), []string{dbLine, others})
	reply, err := get("shop", "db")
	must(t, err)
	equal(t, "one pod", describe(reply.PodResources), []string{dbLine})

	allocatable, err := client.GetAllocatableResources(t.Context(), &podresources.AllocatableResourcesRequest{})
	must(t, err)
	equal(t, "allocatable CPUs", allocatable.CpuIds, ids("1-7"))
	var kinds []string
	for _, memory := range allocatable.Memory {
		kinds = append(kinds, fmt.Sprint(memory.MemoryType, nodesOf(memory.Topology), memory.Size > 1024*mib || memory.Size == 8*mib))
	}
	equal(t, "allocatable memory", kinds, "[memory[0] true memory[1] true hugepages-2Mi[1] true]")

	r.stopPod(db)
	equal(t, "the list", list(), []string{others})
	for _, pod := range [][2]string{{"shop", "db"}, {"other", "web"}, {"", "not-a-pod"}, {"é\n%", ""}} {
		_, err = get(pod[0], pod[1])
		equal(t, "the code", status.Code(err), codes.NotFound)
		refused(t, err, fmt.Sprintf("pod %s in namespace %s not found", pod[1], pod[0]))
	}

	_ = r.daemon.stop(syscall.SIGKILL)
	_, err = get("shop", "web")
	equal(t, "without a daemon", status.Code(err), codes.Unavailable)
	r.startDaemon()
	equal(t, "after its restart", list(), []string{others})
}

func TestALiveKubeletKeepsItsSockets(t *testing.T) {
	n := newNode(t)
	sockets := []string{n.path("pods/kubelet.sock"), n.path("plugins/kubelet.sock"), n.path("plugins/gpu.sock")}
	files := func() (inodes []any) {
		for _, socket := range sockets {
			var file syscall.Stat_t
			inodes = append(inodes, syscall.Stat(socket, &file), file.Ino)
		}
		return inodes
	}
	var servers []*grpc.Server
	for _, socket := range sockets {
		servers = append(servers, serve(t, socket, func(*grpc.Server) {}))
	}
	before := files()
	bridge := n.bridge("--pod-resources", sockets[0], "--device-plugins", n.path("plugins"), "--provider-socket", n.path("provider"))
	for _, socket := range sockets[:2] {
		bridge.awaitLog(t, socket+` message="another program, such as kubelet, serves this socket`)
	}
	equal(t, "the sockets", files(), before)

	// Once the kubelet has gone, the plugins lose their sockets, which makes them register.
	servers[1].Stop()
	await(t, "the plugin's socket is gone", func() bool { _, err := os.Stat(sockets[2]); return os.IsNotExist(err) }, true)

	// A kubelet that starts replaces the socket, and the bridge leaves the new one alone.
	serve(t, n.path("plugins/new"), func(*grpc.Server) {})
	must(t, os.Rename(n.path("plugins/new"), sockets[1]))
	before = files()
	bridge.awaitLog(t, "removed or replaced")
	must(t, bridge.stop(syscall.SIGTERM))
	equal(t, "the sockets", files(), before)
}
