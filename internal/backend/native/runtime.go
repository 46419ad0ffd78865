package native

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// An Enclosure is an instance whose spec asks for gVisor. It has the sandbox's root, cgroups and
// network namespace, and no guard. Its commands are runsc, and never the workload's.
type Enclosure interface {
	backend.Instance
	// PlanRoot returns what the plan of the root will be.
	PlanRoot(*backend.Plan) rootplan.Plan
	// Boot comes between Start and Configure. It builds the link, applies the limits, and has runsc boot a kernel whose first process has
	// stdin and output. It does not wait: see Booted.
	Boot(kernel runscmsg.Kernel, programs []backend.Mount, stdin, output *os.File) error
	// Booted waits until runsc has ended. It can be repeated.
	Booted(context.Context) error
	// Reboot ends the kernel, so that Boot can be called again.
	Reboot() error
	// RootPlan returns the plan of the root, from Configure on.
	RootPlan() rootplan.Plan
	// NetworkNamespace opens the namespace that commands enter. It serves from Boot until Connect.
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
	if i.booted.network != nil {
		return i.booted.network.Namespace()
	}
	return os.Open(i.init.Proc("ns/net"))
}

func (i *instance) isEnclosure() bool { return i.sandbox.Spec.Isolation == spec.GVisor }

// booted is what an Enclosure has from Boot on.
type booted struct {
	// network is empty after Connect.
	network *egress.Spare
	// leaf has the kernel's processes. It is nil once runsc has ended.
	leaf *cgroup.Leaf
}

func (i *instance) PlanRoot(plan *backend.Plan) rootplan.Plan {
	return planRoot(plan, i.sandbox.Spec, new(ipc.Files))
}

// enclosureSetup returns what both of an enclosure's set-ups have.
func (i *instance) enclosureSetup() initmsg.Setup {
	filters := &i.backend.filters
	return initmsg.Setup{RealUID: cmp.Or(i.FirstID, account.InitID), Filter: filters.runtimeInit, CommandFilter: filters.runtimeCommand}
}

func (i *instance) Boot(kernel runscmsg.Kernel, programs []backend.Mount, stdin, output *os.File) error {
	setup := i.enclosureSetup()
	userns, network, err := idmap.ForRuntime(kernel.User, setup.RealUID, i.FirstID)
	if err != nil {
		return explainNoUserNamespace(spec.IsolationField, err)
	}
	defer userns.Close()
	topology := egress.TopologyOf(policy.Allowlist, i.backend.Config().Network.StandInRange)
	topology.OwnStack = true
	if i.booted.network, err = i.backend.Networks.NewSpare(topology, network); err != nil {
		return fmt.Errorf("build the network: %w", err)
	}
	if network, err = i.NetworkNamespace(); err != nil {
		return err
	}
	defer network.Close()
	if err := i.cgroup.Limit(cgroup.Limits(i.hostLimits())); err != nil {
		return err
	}
	var placement cgroup.Placement
	if i.booted.leaf, placement, err = i.cgroup.NewLeaf(); err != nil {
		return err
	}
	defer placement.Close()
	var files ipc.Files
	setup.Boot = &initmsg.Boot{Kernel: kernel, UserNamespace: files.Add(userns), NetworkNamespace: files.Add(network)}
	for _, m := range programs {
		m.Tree = files.Add(m.File)
		setup.Boot.Programs = append(setup.Boot.Programs, m.Mount)
	}
	for _, file := range append([]*os.File{stdin, output, output, placement.Dir}, placement.Tasks...) {
		setup.Boot.Files = append(setup.Boot.Files, files.Add(file))
	}
	return i.init.Configure(setup, files)
}

func (i *instance) Booted(ctx context.Context) error {
	if i.booted.leaf == nil {
		return nil
	}
	defer i.booted.leaf.Release()
	i.booted.leaf = nil
	return i.init.Prepared(ctx)
}

func (i *instance) Reboot() error {
	return errors.Join(i.booted.network.Close(), i.replaceInit())
}

// configureEnclosure has init build the root, and show it to the kernel.
func (i *instance) configureEnclosure(broker *os.File, files *ipc.Files) error {
	host, err := os.Open("/proc/self/ns/mnt")
	if err != nil {
		return err
	}
	defer host.Close()
	setup := i.enclosureSetup()
	setup.Root, setup.BrokerListener = i.Root, files.Add(broker)
	setup.Shown = &initmsg.Shown{HostMounts: files.Add(host), Mounts: ShownMounts(&i.Root, i.sandbox.Spec)}
	return i.init.Configure(setup, *files)
}

// ShownMounts returns the mounts that gVisor makes for a root.
func ShownMounts(root *rootplan.Plan, sp *spec.Spec) []runscmsg.Mount {
	if sp.Workspace.CopyOnWrite {
		return runscmsg.Mounts(root, sp.Workspace.Target)
	}
	return runscmsg.Mounts(root, "")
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
