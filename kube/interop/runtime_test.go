package interop

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
)

func init() {
	logrus.SetLevel(logrus.FatalLevel)
	adaptation.SetPluginRegistrationTimeout(timeout)
	adaptation.SetPluginRequestTimeout(timeout)
}

// runtime is NRI's own runtime side, over a record of containers and empty cgroups.
type runtime struct {
	*node
	name       string
	nri        *adaptation.Adaptation
	lock       sync.Mutex
	pods       map[string]*api.PodSandbox
	containers map[string]*api.Container
	syncs      atomic.Int32
}

var lastID atomic.Int64

func newID() string { return fmt.Sprintf("%013x%051x", lastID.Add(1), 0) }

func newRuntime(t *testing.T) *runtime { return newRuntimeNamed(t, "test") }

func newRuntimeNamed(t *testing.T, name string, config ...string) *runtime {
	r := &runtime{node: newNode(t, config...), name: name, pods: map[string]*api.PodSandbox{}, containers: map[string]*api.Container{}}
	r.listen()
	return r
}

func (r *runtime) listen() {
	synchronize := func(ctx context.Context, plugin adaptation.SyncCB) error {
		var containers []*api.Container
		r.lock.Lock()
		pods := slices.Collect(maps.Values(r.pods))
		for _, container := range r.containers {
			containers = append(containers, proto.CloneOf(container))
		}
		r.lock.Unlock()
		updates, err := plugin(ctx, pods, containers)
		r.apply(updates)
		r.syncs.Add(1)
		return err
	}
	update := func(_ context.Context, updates []*api.ContainerUpdate) ([]*api.ContainerUpdate, error) {
		r.apply(updates)
		return nil, nil
	}
	nri, err := adaptation.New(r.name, "1", synchronize, update, adaptation.WithSocketPath(r.path("nri.sock")),
		adaptation.WithPluginPath(r.path("none")), adaptation.WithPluginConfigPath(r.path("none")))
	must(r.t, err)
	must(r.t, nri.Start())
	r.t.Cleanup(nri.Stop)
	r.nri = nri
}

// plug starts a bridge, and waits until the runtime has synchronised it.
func (r *runtime) plug(args ...string) *process {
	r.syncs.Store(0)
	bridge := r.bridge(append(args, "--nri", r.path("nri.sock"))...)
	r.awaitSync()
	return bridge
}

func (r *runtime) awaitSync() {
	await(r.t, "a synchronisation", func() bool { return r.syncs.Load() > 0 }, true)
	r.nri.BlockPluginSync().Unblock()
}

func (r *runtime) apply(updates []*api.ContainerUpdate) {
	r.lock.Lock()
	defer r.lock.Unlock()
	for _, update := range updates {
		if container := r.containers[update.GetContainerId()]; container != nil {
			proto.Merge(container.Linux.Resources, update.GetLinux().GetResources())
		}
	}
}

// cpu is what the runtime has on record.
func (r *runtime) cpu(container *api.Container) *api.LinuxCPU {
	r.lock.Lock()
	defer r.lock.Unlock()
	return proto.CloneOf(container.Linux.Resources.Cpu)
}

func (r *runtime) awaitCPUs(container *api.Container, want string) {
	r.t.Helper()
	await(r.t, "the CPUs of "+container.Name, func() string { return r.cpu(container).Cpus }, want)
}

// limits are kubelet's values for equal requests and limits.
func limits(millicores int) *api.LinuxResources {
	return &api.LinuxResources{
		Cpu:    &api.LinuxCPU{Shares: api.UInt64(millicores * 1024 / 1000), Quota: api.Int64(millicores * 100), Period: api.UInt64(100000)},
		Memory: &api.LinuxMemory{Limit: api.Int64(64 * mib)},
	}
}

const guaranteed, burstable = "/kubepods", "/kubepods/burstable"

func newPod(name, class string, annotations map[string]string) *api.PodSandbox {
	id := newID()
	return &api.PodSandbox{Id: id, Name: name, Namespace: "shop", Uid: "uid-" + name, Pid: 1, Annotations: annotations,
		Linux: &api.LinuxPodSandbox{CgroupParent: class + "/pod" + id}}
}

func newContainer(pod *api.PodSandbox, name string, millicores int) *api.Container {
	id := newID()
	return &api.Container{Id: id, PodSandboxId: pod.Id, Name: name,
		Linux: &api.LinuxContainer{Resources: limits(millicores), CgroupsPath: pod.Linux.CgroupParent + "/" + id}}
}

func (r *runtime) change(edit func()) {
	r.lock.Lock()
	defer r.lock.Unlock()
	edit()
}

func (r *runtime) tryPod(pod *api.PodSandbox) error {
	err := r.nri.RunPodSandbox(r.t.Context(), &api.RunPodSandboxRequest{Pod: pod})
	if err == nil {
		r.change(func() { r.pods[pod.Id] = pod })
	}
	return err
}

func (r *runtime) runPod(name, class string, annotations map[string]string) *api.PodSandbox {
	r.t.Helper()
	pod := newPod(name, class, annotations)
	must(r.t, r.tryPod(pod))
	return pod
}

func (r *runtime) create(pod *api.PodSandbox, container *api.Container) (*api.CreateContainerResponse, error) {
	reply, err := r.nri.CreateContainer(r.t.Context(), &api.CreateContainerRequest{Pod: pod, Container: proto.CloneOf(container)})
	if err == nil {
		r.change(func() {
			container.State = api.ContainerState_CONTAINER_CREATED
			proto.Merge(container.Linux.Resources, reply.GetAdjust().GetLinux().GetResources())
			r.containers[container.Id] = container
		})
		r.apply(reply.Update)
	}
	return reply, err
}

func makeCgroup(t *testing.T, path string) {
	if _, err := os.Stat(cgroupRoot + path); err == nil {
		return
	}
	makeCgroup(t, filepath.Dir(path))
	must(t, os.WriteFile(cgroupRoot+filepath.Dir(path)+"/cgroup.subtree_control", []byte("+cpuset +cpu +memory +hugetlb"), 0))
	must(t, os.Mkdir(cgroupRoot+path, 0o755))
	t.Cleanup(func() { _ = os.Remove(cgroupRoot + path) })
}

func effectiveCPUs(container *api.Container) string {
	return read(cgroupRoot + container.Linux.CgroupsPath + "/cpuset.cpus.effective")
}

func (r *runtime) startContainer(pod *api.PodSandbox, container *api.Container) {
	r.t.Helper()
	makeCgroup(r.t, container.Linux.CgroupsPath)
	must(r.t, r.nri.StartContainer(r.t.Context(), &api.StartContainerRequest{Pod: pod, Container: container}))
	r.change(func() { container.State = api.ContainerState_CONTAINER_RUNNING })
}

func (r *runtime) run(pod *api.PodSandbox, name string, millicores int) *api.Container {
	r.t.Helper()
	container := newContainer(pod, name, millicores)
	_, err := r.create(pod, container)
	must(r.t, err)
	r.startContainer(pod, container)
	return container
}

func (r *runtime) resize(pod *api.PodSandbox, container *api.Container, millicores int) error {
	request := &api.UpdateContainerRequest{Pod: pod, Container: container, LinuxResources: limits(millicores)}
	reply, err := r.nri.UpdateContainer(r.t.Context(), request)
	r.apply(reply.GetUpdate())
	return err
}

func (r *runtime) exit(pod *api.PodSandbox, container *api.Container, code int32) {
	r.t.Helper()
	r.change(func() {
		container.State, container.ExitCode = api.ContainerState_CONTAINER_STOPPED, code
		delete(r.containers, container.Id)
	})
	_ = os.Remove(cgroupRoot + container.Linux.CgroupsPath)
	reply, err := r.nri.StopContainer(r.t.Context(), &api.StopContainerRequest{Pod: pod, Container: container})
	must(r.t, err)
	r.apply(reply.Update)
}

func (r *runtime) remove(pod *api.PodSandbox, container *api.Container) {
	r.t.Helper()
	must(r.t, r.nri.RemoveContainer(r.t.Context(), &api.RemoveContainerRequest{Pod: pod, Container: container}))
}

func (r *runtime) stopPod(pod *api.PodSandbox) {
	r.t.Helper()
	r.change(func() {
		delete(r.pods, pod.Id)
		maps.DeleteFunc(r.containers, func(_ string, each *api.Container) bool { return each.PodSandboxId == pod.Id })
	})
	must(r.t, r.nri.StopPodSandbox(r.t.Context(), &api.StopPodSandboxRequest{Pod: pod}))
}
