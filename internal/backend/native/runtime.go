package native

import (
	"cmp"
	"fmt"
	"os"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// An Enclosure is an instance whose spec asks for gVisor. It has the sandbox's root, cgroups and
// network namespace, and no guard. Its commands are runsc, and never the workload's.
type Enclosure interface {
	backend.Instance
	// RootPlan returns the plan of the root, from Configure on.
	RootPlan() rootplan.Plan
	// NetworkNamespace opens the namespace that commands enter. It serves from Configure until Connect.
	NetworkNamespace() (*os.File, error)
	// InitPlacement returns init's cgroups, which are neither frozen nor under the spec's limits.
	InitPlacement() (cgroup.Placement, error)
	// Proc returns the path of an entry in init's /proc directory.
	Proc(name string) string
	// ExplainOOM says for which limit the kernel has killed a process.
	ExplainOOM() string
}

func (i *instance) RootPlan() rootplan.Plan                  { return i.Root }
func (i *instance) InitPlacement() (cgroup.Placement, error) { return i.cgroup.InitPlacement() }
func (i *instance) Proc(name string) string                  { return i.init.Proc(name) }

func (i *instance) NetworkNamespace() (*os.File, error) {
	if i.runtimeNetwork != nil {
		return os.Open(fmt.Sprint("/proc/self/fd/", i.runtimeNetwork.Fd()))
	}
	return os.Open(i.init.Proc("ns/net"))
}

func (i *instance) isEnclosure() bool { return i.sandbox.Spec.Isolation == spec.GVisor }

// configureEnclosure sends init a set-up in which commands enter the namespaces that runsc needs.
func (i *instance) configureEnclosure(broker *os.File, files *ipc.Files) error {
	user, owner := i.Root.Account.User(), cmp.Or(i.FirstID, account.InitID)
	userns, network, err := idmap.ForRuntime(user, owner, i.FirstID)
	if err != nil {
		return explainNoUserNamespace(spec.IsolationField, err)
	}
	defer userns.Close()
	i.runtimeNetwork = network
	runtime := &initmsg.Runtime{UserNamespace: files.Add(userns), NetworkNamespace: files.Add(network)}
	if i.FirstID == 0 {
		runtime.UID = user.UID
	}
	filters := &i.backend.filters
	setup := initmsg.Setup{
		Root: i.Root, RealUID: owner, Runtime: runtime, BrokerListener: files.Add(broker), Filter: filters.runtimeInit, CommandFilter: filters.runtimeCommand,
	}
	return i.init.Configure(setup, *files)
}

// Each of gVisor's processes takes several threads of the host's, and its kernel ends if it is refused one.
// So the spec's limit is enforced inside, and the host's leaves room above it.
const (
	threadsPerProcess = 6
	kernelThreads     = 1024
)

// kernelMemory is gVisor's own, beyond the spec's limit. It ends if the host kills any part of it.
const kernelMemory = 64 << 20

// hostLimits returns the limits of the commands' cgroup.
func (i *instance) hostLimits() spec.Limits {
	limits := i.sandbox.Spec.Limits
	if i.isEnclosure() {
		limits.Pids = min(limits.Pids*threadsPerProcess+kernelThreads, spec.MaxPids)
		limits.MemoryBytes += kernelMemory
	}
	return limits
}
