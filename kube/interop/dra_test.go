package interop

import (
	"context"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	health "k8s.io/kubelet/pkg/apis/dra-health/v1"
	oldhealth "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

type registrant struct {
	registration.UnimplementedRegistrationServer
	info *registration.PluginInfo
}

func (r registrant) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return r.info, nil
}

type driver struct {
	health.UnimplementedDRAResourceHealthServer
	reports chan []*health.DeviceHealth
}

func (d driver) NodeWatchResources(_ *health.NodeWatchResourcesRequest, stream health.DRAResourceHealth_NodeWatchResourcesServer) error {
	return relay(stream.Context(), d.reports, func(devices []*health.DeviceHealth) error {
		return stream.Send(&health.NodeWatchResourcesResponse{Devices: devices})
	})
}

// oldDriver has one unhealthy device.
type oldDriver struct {
	oldhealth.UnimplementedDRAResourceHealthServer
}

func (oldDriver) NodeWatchResources(_ *oldhealth.NodeWatchResourcesRequest, stream oldhealth.DRAResourceHealth_NodeWatchResourcesServer) error {
	err := stream.Send(&oldhealth.NodeWatchResourcesResponse{Devices: []*oldhealth.DeviceHealth{{
		Device: &oldhealth.DeviceIdentifier{PoolName: "old", DeviceName: "x"}, Health: oldhealth.HealthStatus_UNHEALTHY, HealthCheckTimeoutSeconds: 3600,
	}}})
	<-stream.Context().Done()
	return err
}

func TestDRAHealthReachesTheDaemon(t *testing.T) {
	n := newNode(t)
	announce := func(kind, name string, versions ...string) {
		info := &registration.PluginInfo{Type: kind, Name: name, Endpoint: n.path(name), SupportedVersions: append(versions, "v1.DRAPlugin")}
		serve(t, n.path("registry/"+name), func(server *grpc.Server) { registration.RegisterRegistrationServer(server, registrant{info: info}) })
	}
	old := func(server *grpc.Server) { oldhealth.RegisterDRAResourceHealthServer(server, oldDriver{}) }
	current := driver{reports: make(chan []*health.DeviceHealth, 1)}
	both := func(server *grpc.Server) { old(server); health.RegisterDRAResourceHealthServer(server, current) }
	entry := func(name string, status health.HealthStatus, seconds int64, message string) *health.DeviceHealth {
		return &health.DeviceHealth{Device: &health.DeviceIdentifier{PoolName: "new", DeviceName: name},
			Health: status, HealthCheckTimeoutSeconds: seconds, Message: message}
	}

	serve(t, n.path("mute.example"), func(*grpc.Server) {})
	announce(registration.DRAPlugin, "mute.example")
	serve(t, n.path("csi.example"), old)
	announce(registration.CSIPlugin, "csi.example")
	server := serve(t, n.path("new.example"), both)
	announce(registration.DRAPlugin, "new.example", oldhealth.DRAResourceHealthService, health.DRAResourceHealthService)
	bridge := n.bridge("--dra-health", n.path("registry"))
	bridge.awaitLog(t, "event=no-health-stream driver=mute.example")

	current.reports <- []*health.DeviceHealth{entry("a", health.HealthStatus_HEALTHY, 3600, ""), entry("b", health.HealthStatus_HEALTHY, 3600, "")}
	await(t, "devices", n.healths, "[new/a=healthy new/b=healthy]")
	n.admit("train", object{"claims": object{"new.example": 1}})
	held := func() device { return n.member("", "main").Devices[0] }
	current.reports <- []*health.DeviceHealth{entry("a", health.HealthStatus_UNHEALTHY, 3600, "too\nhot")}
	await(t, "the member's device", held, device{"new.example", "new/a", "", "unhealthy", "too hot"})

	serve(t, n.path("old.example"), old)
	announce(registration.DRAPlugin, "old.example", oldhealth.DRAResourceHealthService)
	const all = "[new/a=unhealthy too hot new/b=healthy old/x=unhealthy]"
	await(t, "devices", n.healths, all)
	_ = n.daemon.stop(syscall.SIGKILL)
	n.startDaemon()
	await(t, "devices after the daemon's restart", n.healths, all)

	heldHealth := func() string { return held().Health }
	server.Stop()
	await(t, "without a driver", heldHealth, "unknown")
	serve(t, n.path("new.example"), both)
	current.reports <- []*health.DeviceHealth{entry("a", health.HealthStatus_HEALTHY, 3600, "")}
	await(t, "after the driver's restart", heldHealth, "healthy")
	current.reports <- []*health.DeviceHealth{entry("a", health.HealthStatus_HEALTHY, 1, "")}
	await(t, "after the time-out", heldHealth, "unknown")
}
