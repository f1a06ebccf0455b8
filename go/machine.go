package cgpin

// MachineReport is the topology, what can be granted, and what is free.
type MachineReport struct {
	Machine Machine `json:"machine"`
	Cgroups Cgroups `json:"cgroups"`
	// Tree is where cgpin makes its own cgroups.
	Tree string `json:"tree"`
	// Policy holds the machine's defaults.
	Policy   Policy   `json:"policy"`
	PodRules PodRules `json:"podRules"`
	// ReservedCPUs are never granted exclusively.
	ReservedCPUs IDSet `json:"reservedCpus"`
	SharedCPUs   IDSet `json:"sharedCpus"`
	// AllocatableCPUs can be granted exclusively on the empty machine.
	AllocatableCPUs IDSet        `json:"allocatableCpus"`
	FreeCPUs        IDSet        `json:"freeCpus"`
	Memory          []NodeMemory `json:"memory"`
	// Devices is ordered by resource and id.
	Devices []MachineDevice `json:"devices"`
}

// Machine holds the online CPUs and NUMA nodes. Ids are sparse.
type Machine struct {
	CPUs             []CPU  `json:"cpus"`
	Nodes            []Node `json:"nodes"`
	BootIsolatedCPUs IDSet  `json:"bootIsolatedCpus,omitzero"`
	OfflineCPUs      IDSet  `json:"offlineCpus,omitzero"`
}

// CPU is one hardware thread. Core and L3 are unique across the machine.
type CPU struct {
	ID     int `json:"id"`
	Core   int `json:"core"`
	Socket int `json:"socket"`
	Node   int `json:"node"`
	L3     int `json:"l3"`
	// Kind is empty where all cores are alike.
	Kind CoreKind `json:"kind,omitzero"`
}

// Node is one NUMA node.
type Node struct {
	ID          int    `json:"id"`
	MemoryBytes uint64 `json:"memoryBytes"`
	// Hugepages is the number of pages in each pool.
	Hugepages map[PageSize]uint64 `json:"hugepages"`
	// Distances is in the order of the machine's nodes.
	Distances []int `json:"distances"`
}

// CgroupMode says how the host mounts its cgroups.
type CgroupMode string

const (
	CgroupModeV1     CgroupMode = "v1"
	CgroupModeV2     CgroupMode = "v2"
	CgroupModeHybrid CgroupMode = "hybrid"
)

// Cgroups describes the host's hierarchies.
type Cgroups struct {
	Mode CgroupMode `json:"mode"`
	// Controllers gives the mount point of each controller that cgpin can use.
	Controllers map[string]string `json:"controllers"`
}

// PodRules says how the machine turns a Kubernetes Pod into a workload.
type PodRules struct {
	ExclusiveCPUs bool   `json:"exclusiveCpus"`
	PinMemory     bool   `json:"pinMemory"`
	CPUQuota      bool   `json:"cpuQuota"`
	CPUPeriod     uint64 `json:"cpuPeriod"`
}

// NodeMemory is the memory that can be pinned on one node.
type NodeMemory struct {
	Node      int                   `json:"node"`
	Memory    Capacity              `json:"memory"`
	Hugepages map[PageSize]Capacity `json:"hugepages"`
}

// Capacity is in bytes.
type Capacity struct {
	Allocatable uint64 `json:"allocatable"`
	Free        uint64 `json:"free"`
}

// Health tells whether the kernel holds what cgpin has granted.
type Health struct {
	// Healthy is true exactly when there are no problems.
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems"`
	// Notes are things to know that break no promise.
	Notes []string `json:"notes"`
	// Version is the release of the engine that answered.
	Version string `json:"version"`
	// Served tells whether a daemon answered.
	Served bool `json:"served"`
	// Generation rises with every recorded change.
	Generation uint64 `json:"generation"`
	Workloads  int    `json:"workloads"`
	// Confinement is nil for the embedded engine.
	Confinement *Confinement `json:"confinement,omitzero"`
}

// Confinement is what restricts the daemon.
type Confinement struct {
	Capabilities    []string `json:"capabilities"`
	NoNewPrivileges bool     `json:"noNewPrivileges"`
	Seccomp         bool     `json:"seccomp"`
	Landlock        string   `json:"landlock"`
}
