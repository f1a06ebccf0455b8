package cgpin

// DeviceHealth is what a device's provider last said of it. Only a healthy device is granted.
type DeviceHealth string

const (
	DeviceHealthy   DeviceHealth = "healthy"
	DeviceUnhealthy DeviceHealth = "unhealthy"
	DeviceUnknown   DeviceHealth = "unknown"
)

// DeviceGrant is a device that a member holds.
type DeviceGrant struct {
	Resource string `json:"resource"`
	ID       string `json:"id"`
	// Nodes is empty if the device has none.
	Nodes   IDSet        `json:"nodes"`
	Health  DeviceHealth `json:"health"`
	Message string       `json:"message,omitzero"`
	Expose  Exposure     `json:"expose"`
	// Prepare is the socket on which to call io.cgpin.provider.Prepare before the member runs, if any.
	Prepare string `json:"prepare,omitzero"`
}

// MachineDevice is a device of the machine.
type MachineDevice struct {
	Resource string       `json:"resource"`
	ID       string       `json:"id"`
	Nodes    IDSet        `json:"nodes"`
	Health   DeviceHealth `json:"health"`
	Message  string       `json:"message,omitzero"`
	// HeldBy names the workload, and is empty for a free device.
	HeldBy string `json:"heldBy,omitzero"`
}

// Exposure is what a runtime needs to give a workload access to a device.
type Exposure struct {
	Env         map[string]string `json:"env,omitzero"`
	DeviceNodes []DeviceNode      `json:"deviceNodes,omitzero"`
	Mounts      []DeviceMount     `json:"mounts,omitzero"`
	CDIDevices  []string          `json:"cdiDevices,omitzero"`
	Annotations map[string]string `json:"annotations,omitzero"`
}

// DeviceNode is a file under /dev.
type DeviceNode struct {
	HostPath      string `json:"hostPath"`
	ContainerPath string `json:"containerPath"`
	// Permissions has some of r, w and m.
	Permissions string `json:"permissions"`
}

// DeviceMount is a file or directory to bind into the container.
type DeviceMount struct {
	HostPath      string `json:"hostPath"`
	ContainerPath string `json:"containerPath"`
	ReadOnly      bool   `json:"readOnly"`
}
