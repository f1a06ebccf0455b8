package interop

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	resource "k8s.io/api/resource/v1"
	dra "k8s.io/kubelet/pkg/apis/dra/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const driverSocket = "dra.cgpin.io-reg.sock"

// capacities lists one capacity of each device.
func capacities(name resource.QualifiedName, slices ...resource.ResourceSlice) (values []string) {
	for _, slice := range slices {
		for _, device := range slice.Spec.Devices {
			value := device.Capacity[name].Value
			values = append(values, value.String())
		}
	}
	return values
}

// driverArgs gives the bridge a kubeconfig, and returns the flags of its DRA driver.
func (n *node) driverArgs(name, registry string, cluster, user object) []string {
	n.t.Setenv("KUBECONFIG", n.kubeconfig("driver", cluster, user))
	return []string{"--dra", name, "--dra-registry", registry}
}

func (n *node) kubeconfig(name string, cluster, user object) string {
	text, _ := json.Marshal(object{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"contexts": []object{{"name": "c", "context": object{"cluster": "c", "user": "u"}}},
		"clusters": []object{{"name": "c", "cluster": cluster}}, "users": []object{{"name": "u", "user": user}}})
	must(n.t, os.WriteFile(n.path(name+".kubeconfig"), text, 0o600))
	return n.path(name + ".kubeconfig")
}

// prepare calls the driver as kubelet does.
func prepare(t *testing.T, client dra.DRAPluginClient, claim *dra.Claim) *dra.NodePrepareResourceResponse {
	reply, err := client.NodePrepareResources(t.Context(), &dra.NodePrepareResourcesRequest{Claims: []*dra.Claim{claim}})
	must(t, err)
	return reply.Claims[claim.Uid]
}

func unprepare(t *testing.T, client dra.DRAPluginClient, claim *dra.Claim) {
	reply, err := client.NodeUnprepareResources(t.Context(), &dra.NodeUnprepareResourcesRequest{Claims: []*dra.Claim{claim}})
	must(t, err)
	equal(t, "the error of unpreparing", reply.Claims[claim.Uid].Error, "")
}

// apiServer stands in for the real one of TestKubelet. It keeps the slices, and has each claim allocated on node 1.
type apiServer struct {
	sync.Mutex
	slices  []resource.ResourceSlice
	writes  int
	deleted string
	// moved is a claim that is allocated on node 0.
	moved string
	// deallocated is a claim that exists, and has no allocation.
	deallocated string
}

func (a *apiServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Query().Get("watch") == "true" {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		return
	}
	a.Lock()
	defer a.Unlock()
	name := path.Base(r.URL.Path)
	reply := any(object{"metadata": object{"name": name, "uid": "uid-" + name}})
	switch {
	case r.Method != http.MethodGet:
		var slice resource.ResourceSlice
		_ = json.NewDecoder(r.Body).Decode(&slice)
		if at := slices.IndexFunc(a.slices, func(old resource.ResourceSlice) bool { return old.Name == slice.Name }); at >= 0 {
			a.slices[at] = slice
		} else {
			a.slices = append(a.slices, slice)
		}
		reply, a.writes = slice, a.writes+1
	case name == "resourceslices":
		reply = object{"metadata": object{"resourceVersion": "1"}, "items": a.slices}
	case name == a.deleted:
		w.WriteHeader(http.StatusNotFound)
		reply = object{"status": "Failure", "reason": "NotFound", "code": 404}
	case strings.Contains(r.URL.Path, "/resourceclaims/") && name != a.deallocated:
		share := object{"request": "r", "driver": "dra.cgpin.io", "pool": "a/numa-1", "device": "numa-1",
			"consumedCapacity": object{"exclusiveCpus": "2", "memory": "64Mi"}}
		if name == a.moved {
			share["pool"], share["device"] = "a/numa-0", "numa-0"
		}
		reply.(object)["status"] = object{"allocation": object{"devices": object{"results": []object{share}}}}
	}
	_ = json.NewEncoder(w).Encode(reply)
}

func (a *apiServer) state() string {
	a.Lock()
	defer a.Unlock()
	return fmt.Sprint(capacities("exclusiveCpus", a.slices...), " after writes: ", a.writes)
}

func TestTheDriverAdmitsClaimsAndNRIPutsContainersOnThem(t *testing.T) {
	r, api := newRuntime(t), &apiServer{}
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	args := append(r.driverArgs("a", r.dir, object{"server": server.URL}, object{}), "--cdi-dir", r.path("cdi"))
	bridge := r.plug(args...)
	await(t, "the slice", api.state, "[3 4] after writes: 2")
	conn := dial(t, r.path(driverSocket))
	info, err := registration.NewRegistrationClient(conn).GetInfo(t.Context(), &registration.InfoRequest{})
	must(t, err)
	equal(t, "the registration", []any{info.Type, info.SupportedVersions}, []any{registration.DRAPlugin, []string{dra.DRAPluginService}})

	client := dra.NewDRAPluginClient(conn)
	claim := func(name string) *dra.Claim { return &dra.Claim{Namespace: "shop", Name: name, Uid: "uid-" + name} }
	for _, name := range []string{"db", "db", "cache"} {
		equal(t, "the devices", prepare(t, client, claim(name)).GetDevices()[0].CdiDeviceIds, "[dra.cgpin.io/claim=uid-"+name+"]")
	}
	equal(t, "a third claim", strings.Contains(prepare(t, client, claim("late")).Error, "Deferred"), true)

	var spec struct {
		Devices []struct{ ContainerEdits struct{ Env []string } }
	}
	must(t, json.Unmarshal([]byte(read(r.path("cdi/dra.cgpin.io-uid-db.json"))), &spec))
	pod, stranger := r.runPod("db", guaranteed, nil), newPod("db", burstable, nil)
	db := newContainer(pod, "app", 1000)
	db.Env, stranger.Namespace = spec.Devices[0].ContainerEdits.Env, "other"
	_, err = r.create(stranger, db)
	refused(t, err, "no prepared claim of this namespace")
	_, err = r.create(pod, db)
	must(t, err)
	r.startContainer(pod, db)
	equal(t, "the container", []any{r.cpu(db).Cpus, r.cpu(db).Mems, effectiveCPUs(db)}, "[4-5 1 4-5]")
	r.run(r.runPod("plain", guaranteed, nil), "app", 2000)
	await(t, "the slice", api.state, "[1 4] after writes: 3")

	_ = bridge.stop(syscall.SIGKILL)
	api.Lock()
	api.deleted = "cache"
	api.Unlock()
	bridge = r.plug(args...)
	await(t, "the members", r.members, "[/r-0 db/app plain/app]")
	equal(t, "the container after a restart", []any{r.cpu(db).Cpus, effectiveCPUs(db)}, "[4-5 4-5]")
	other := r.runPod("borrower", burstable, nil)
	borrower := newContainer(other, "app", 500)
	borrower.Env = db.Env
	_, err = r.create(other, borrower)
	must(t, err)
	r.startContainer(other, borrower)
	quota := func() int64 { return r.cpu(borrower).GetQuota().GetValue() }
	equal(t, "the quota on a claim's CPUs", quota(), -1)
	r.exit(pod, db, 0)
	for range 2 {
		unprepare(t, dra.NewDRAPluginClient(dial(t, r.path(driverSocket))), claim("db"))
	}
	equal(t, "the members", r.members(), "[borrower/app db/app plain/app]")
	await(t, "the quota after the claim", quota, 50000)
	equal(t, "the slice", api.state(), "[1 4] after writes: 3")

	client = dra.NewDRAPluginClient(dial(t, r.path(driverSocket)))
	equal(t, "a new claim", prepare(t, client, claim("late")).Error, "")
	api.Lock()
	api.moved = "late"
	api.Unlock()
	equal(t, "a claim that moves to a full node", strings.Contains(prepare(t, client, claim("late")).Error, "Deferred"), true)

	equal(t, "another claim", prepare(t, client, claim("spare")).Error, "")
	equal(t, "the members", r.members(), "[/r-0 borrower/app db/app plain/app]")
	_ = bridge.stop(syscall.SIGKILL)
	api.Lock()
	api.deallocated = "spare"
	api.Unlock()
	r.plug(args...)
	await(t, "the members without the deallocated claim", r.members, "[borrower/app db/app plain/app]")
}
