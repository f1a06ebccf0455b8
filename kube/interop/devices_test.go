package interop

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
)

const gpu = "vendor.example/gpu"

// gpuPlugin prefers its highest ids.
type gpuPlugin struct {
	deviceplugin.UnimplementedDevicePluginServer
	lists  chan []*deviceplugin.Device
	lock   sync.Mutex
	calls  []string
	broken bool
}

func (p *gpuPlugin) note(call string, ids []string) error {
	p.lock.Lock()
	defer p.lock.Unlock()
	if p.broken {
		return errors.New("the card is on fire")
	}
	p.calls = append(p.calls, fmt.Sprint(call, slices.Sorted(slices.Values(ids))))
	return nil
}

func (*gpuPlugin) GetDevicePluginOptions(context.Context, *deviceplugin.Empty) (*deviceplugin.DevicePluginOptions, error) {
	return &deviceplugin.DevicePluginOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true}, nil
}

func (p *gpuPlugin) ListAndWatch(_ *deviceplugin.Empty, stream deviceplugin.DevicePlugin_ListAndWatchServer) error {
	return relay(stream.Context(), p.lists, func(devices []*deviceplugin.Device) error {
		return stream.Send(&deviceplugin.ListAndWatchResponse{Devices: devices})
	})
}

func relay[T any](ctx context.Context, from chan T, send func(T) error) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case message := <-from:
			if err := send(message); err != nil {
				return err
			}
		}
	}
}

func (*gpuPlugin) GetPreferredAllocation(_ context.Context, request *deviceplugin.PreferredAllocationRequest) (*deviceplugin.PreferredAllocationResponse, error) {
	choice := request.ContainerRequests[0]
	sorted := slices.Sorted(slices.Values(choice.AvailableDeviceIDs))
	return &deviceplugin.PreferredAllocationResponse{ContainerResponses: []*deviceplugin.ContainerPreferredAllocationResponse{
		{DeviceIDs: sorted[len(sorted)-int(choice.AllocationSize):]},
	}}, nil
}

func (p *gpuPlugin) Allocate(_ context.Context, request *deviceplugin.AllocateRequest) (*deviceplugin.AllocateResponse, error) {
	ids := slices.Sorted(slices.Values(request.ContainerRequests[0].DevicesIds))
	return &deviceplugin.AllocateResponse{ContainerResponses: []*deviceplugin.ContainerAllocateResponse{{
		Envs:        map[string]string{"VISIBLE": strings.Join(ids, ",")},
		Mounts:      []*deviceplugin.Mount{{ContainerPath: "/lib/gpu", HostPath: "/opt/gpu", ReadOnly: true}},
		Devices:     []*deviceplugin.DeviceSpec{{ContainerPath: "/dev/gpu", HostPath: "/dev/" + ids[0], Permissions: "rw"}},
		Annotations: map[string]string{"a": "b"},
		CdiDevices:  []*deviceplugin.CDIDevice{{Name: gpu + "=" + ids[0]}},
	}}}, p.note("Allocate", ids)
}

func (p *gpuPlugin) PreStartContainer(_ context.Context, request *deviceplugin.PreStartContainerRequest) (*deviceplugin.PreStartContainerResponse, error) {
	return &deviceplugin.PreStartContainerResponse{}, p.note("PreStart", request.DevicesIds)
}

// list has g0 on node 0 and the others on node 1.
func (p *gpuPlugin) list(healths ...string) {
	var devices []*deviceplugin.Device
	for i, health := range healths {
		topology := &deviceplugin.TopologyInfo{Nodes: []*deviceplugin.NUMANode{{ID: int64(min(i, 1))}}}
		devices = append(devices, &deviceplugin.Device{ID: fmt.Sprint("g", i), Health: health, Topology: topology})
	}
	p.lists <- devices
}

func (n *node) healths() (healths []string) {
	for _, device := range n.devices() {
		healths = append(healths, strings.TrimSpace(device.ID+"="+device.Health+" "+device.Message))
	}
	return healths
}

func TestDevicePluginsWorkWithoutAKubelet(t *testing.T) {
	const up, down = deviceplugin.Healthy, deviceplugin.Unhealthy
	n := newNode(t)
	flags := []string{"--device-plugins", n.path("plugins"), "--provider-socket", n.path("provider"), "--pod-resources", n.path("pods")}
	bridge := n.bridge(flags...)
	register := func(version, endpoint, resource string) error {
		client := deviceplugin.NewRegistrationClient(dial(t, n.path("plugins/kubelet.sock")))
		_, err := client.Register(t.Context(), &deviceplugin.RegisterRequest{Version: version, Endpoint: endpoint, ResourceName: resource})
		return err
	}
	refused(t, register("v1alpha", "gpu.sock", gpu), "use v1beta1")
	refused(t, register(deviceplugin.Version, "../api", gpu), "bad endpoint")
	refused(t, register(deviceplugin.Version, "gpu.sock", "gpu"), "bad resource name")
	plugin := &gpuPlugin{lists: make(chan []*deviceplugin.Device, 1)}
	startPlugin := func() *grpc.Server {
		server := serve(t, n.path("plugins/gpu.sock"), func(server *grpc.Server) { deviceplugin.RegisterDevicePluginServer(server, plugin) })
		must(t, register(deviceplugin.Version, "gpu.sock", gpu))
		plugin.list(up, up, up, up)
		await(t, "devices", n.healths, "[g0=healthy g1=healthy g2=healthy g3=healthy]")
		return server
	}
	server := startPlugin()

	run := func() (string, error) {
		output, err := exec.Command(program("cgpin"), "--socket", n.path("api"), "run", "--claim", gpu+"=2", "--exclusive-cpus", "2",
			"--", "/bin/sh", "-c", "echo $VISIBLE $CGPIN_CPUS").CombinedOutput()
		return strings.TrimSpace(string(output)), err
	}
	output, err := run()
	equal(t, "the command", []any{output, err}, "[g2,g3 4-5 <nil>]")
	plugin.lock.Lock()
	equal(t, "the plugin's calls", plugin.calls, "[Allocate[g2 g3] PreStart[g2 g3]]")
	plugin.broken = true
	plugin.lock.Unlock()
	output, err = run()
	refused(t, fmt.Errorf("%s: %w", output, err), "the card is on fire")
	equal(t, "grants", n.grants(), "[]")
	plugin.lock.Lock()
	plugin.broken = false
	plugin.lock.Unlock()

	var reply struct {
		Grant  grant
		Expose object
	}
	n.call("Admit", object{"workload": object{
		"name": "train", "enforcement": "external", "labels": object{"io.kubernetes.pod.namespace": "ml"},
		"members": []object{{"resources": object{"claims": object{gpu: 1}, "near": []string{cardOnNode1}}}},
	}}, &reply)
	held := reply.Grant.Members[0].Devices[0].ID
	prepare := func(id string) error {
		return varlink(n.path("provider"), "provider.Prepare", object{"name": "train", "id": id, "member": "main"}, &reply)
	}
	refused(t, prepare("0000000000000000"), "io.cgpin.NotFound")
	must(t, prepare(reply.Grant.ID))
	equal(t, "the exposure", reply.Expose, object{
		"env": object{"VISIBLE": held}, "annotations": object{"a": "b"}, "cdiDevices": []string{gpu + "=" + held},
		"deviceNodes": []object{{"hostPath": "/dev/" + held, "containerPath": "/dev/gpu", "permissions": "rw"}},
		"mounts":      []object{{"hostPath": "/opt/gpu", "containerPath": "/lib/gpu", "readOnly": true}},
	})

	plugin.list(up, down, down, down)
	const failed = "[g0=healthy g1=unhealthy g2=unhealthy g3=unhealthy]"
	await(t, "devices", n.healths, failed)
	agent := podresources.NewPodResourcesListerClient(dial(t, n.path("pods")))
	pods, err := agent.List(t.Context(), &podresources.ListPodResourcesRequest{})
	must(t, err)
	equal(t, "the pod", describe(pods.PodResources...), []string{"ml/train/main[]" + gpu + "=[" + held + "][1]"})
	allocatable, err := agent.GetAllocatableResources(t.Context(), &podresources.AllocatableResourcesRequest{})
	must(t, err)
	equal(t, "allocatable devices", []any{len(allocatable.Devices), allocatable.Devices[0].DeviceIds}, "[1 [g0]]")

	// The plugin says nothing more, so the bridge must tell a restarted daemon by itself.
	_ = n.daemon.stop(syscall.SIGKILL)
	n.startDaemon()
	await(t, "devices", n.healths, failed)
	heldHealth := func() string { return n.member("", "main").Devices[0].Health }
	server.Stop()
	await(t, "without a plugin", heldHealth, "unknown")
	refused(t, prepare(reply.Grant.ID), "io.cgpin.")
	server = startPlugin()
	_ = bridge.stop(syscall.SIGKILL)
	await(t, "without a bridge", heldHealth, "unknown")
	server.Stop()
	n.bridge(flags...).awaitLog(t, "event=listening socket="+n.path("plugins"))
	startPlugin()
}
