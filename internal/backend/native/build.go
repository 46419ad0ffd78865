package native

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/backend/native/fanotify"
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	hostname        = "cordon"
	maxKernelMounts = 2048
)

func (i *instance) Return() { i.backend.spares.put(i.spare) }

func (i *instance) Start(sandbox backend.Sandbox, user backend.Account) (err error) {
	i.sandbox, i.Root.Account, i.InheritedFilters = sandbox, user, i.backend.ownFilters
	if i.cgroup != nil {
		return nil // It is an Enclosure that has booted ahead, for the same owner and user.
	}
	var unclaimed *cgroup.Unclaimed
	if s := i.spare; s != nil {
		unclaimed, i.init, s.cgroup, s.init = s.cgroup, s.init, nil, nil
	} else if unclaimed, err = i.backend.Cgroups.NewUnclaimed(i.id); err != nil {
		return err
	}
	if image := sandbox.Spec.Image; image != nil && image.Root {
		err = i.reserveIDs()
	}
	i.cgroup = unclaimed.Claim(sandbox.Owner, i.leafOwner())
	if err == nil && i.init == nil {
		i.init, err = startInit(i.cgroup.InitPlacement)
	}
	if err == nil && len(sandbox.Spec.Secrets) > 0 && !i.isEnclosure() {
		i.expectTrust()
	}
	return err
}

func (i *instance) Configure(plan *backend.Plan) error {
	i.BuiltAt = plan.Time
	if i.FirstID != 0 {
		if err := i.fenceAll(plan.Mounts); err != nil {
			return err
		}
	}
	var files ipc.Files
	if i.Root = planRoot(plan, i.sandbox.Spec, &files); i.isEnclosure() {
		return i.configureEnclosure(plan.Broker, &files)
	}
	filters := &i.backend.filters
	setup := initmsg.Setup{RealUID: account.InitID, BrokerListener: files.Add(plan.Broker), Filter: filters.init, CommandFilter: filters.command}
	setup.Tells = i.sandbox.Spec.Network.Explain
	if i.FirstID != 0 {
		i.HasUsers = true
		userns, err := idmap.ForRoot(plan.Account.User(), i.FirstID)
		if err != nil {
			return explainNoUserNamespace(rootField, err)
		}
		defer userns.Close()
		setup.UserNamespace, setup.RealUID = files.Add(userns), i.FirstID
		setup.Filter, setup.CommandFilter = filters.rootInit, filters.rootCommand
	}
	var err error
	if i.Root.Cgroups, err = i.cgroup.View(); err != nil {
		return err
	}
	setup.Root = i.Root
	if err := i.replaceUnfitSpare(); err != nil {
		return err
	}
	if len(plan.Guard.Hidden) > 0 || slices.ContainsFunc(plan.Guard.Trees, func(t guardmsg.Tree) bool { return t.Guarded || t.Workspace }) {
		config := plan.Guard
		if plan.Journal != nil {
			// A host without fanotify gets a notice from startGuard.
			writes, _ := fanotify.NewGroup()
			defer writes.Close()
			config.Journal, config.Writes = files.Add(plan.Journal), files.Add(writes)
		}
		guardsEnd, err := i.startGuard(config, &setup, &files)
		if err != nil {
			return err
		}
		defer guardsEnd.Close()
	}
	i.allowNesting(&setup)
	return i.init.Configure(setup, files)
}

// planRoot puts a plan's mounts in the order in which init makes them, and adds their trees to files.
func planRoot(plan *backend.Plan, sp *spec.Spec, files *ipc.Files) rootplan.Plan {
	root := rootplan.Plan{
		Account: plan.Account, Hostname: hostname, Resolver: egress.ResolverAddr,
		PrivateBytes: plan.PrivateBytes, Full: sp.FullFilesystem, Workspace: plan.Workspace,
	}
	root.Runtime = sp.Isolation == spec.GVisor
	root.Nested = sp.Nested && !root.Runtime
	if sp.Image != nil {
		root.Image = &rootplan.Image{Root: sp.Image.Root, Dir: plan.ImageDir}
	}
	for _, layer := range plan.Layers {
		root.Layers = append(root.Layers, files.Add(layer))
	}
	for _, snapshot := range plan.Snapshots {
		root.Snapshots = append(root.Snapshots, files.Add(snapshot))
	}
	root.Disk = files.Add(plan.Disk)
	for _, m := range plan.Mounts {
		m.Tree = files.Add(m.File)
		root.Mounts = append(root.Mounts, m.Mount)
	}
	depth := func(m rootplan.Mount) int { return strings.Count(m.Target, "/") }
	slices.SortStableFunc(root.Mounts, func(x, y rootplan.Mount) int { return cmp.Compare(depth(x), depth(y)) })

	// Covers come last, so that no mount undoes one, and innermost first, while
	// their targets can still be seen.
	var covers []rootplan.Mount
	for n, target := range sp.Protect {
		covers = append(covers, rootplan.Mount{Kind: rootplan.Protect, Target: target, Field: fmt.Sprintf("spec.protect[%d]", n)})
	}
	for n, target := range plan.Guard.Hidden {
		// The spec's own come first.
		field := "spec"
		if n < len(sp.Hide) {
			field = fmt.Sprintf("spec.hide[%d]", n)
		}
		if !slices.Contains(plan.Guard.Absent, target) {
			covers = append(covers, rootplan.Mount{Kind: rootplan.Hide, Target: target, Field: field})
		}
	}
	slices.SortStableFunc(covers, func(x, y rootplan.Mount) int { return cmp.Compare(depth(y), depth(x)) })
	root.Mounts = append(root.Mounts, covers...)
	return root
}

// replaceUnfitSpare starts a fresh init for the rare plan that does not fit the spare's root.
func (i *instance) replaceUnfitSpare() error {
	if i.spare == nil || i.Root.FitsBase() {
		return nil
	}
	network := i.spare.network
	i.spare = nil
	return errors.Join(network.Close(), i.replaceInit())
}

func (i *instance) replaceInit() error {
	if err := i.init.Stop(); err != nil {
		return err
	}
	fresh, err := startInit(i.cgroup.InitPlacement)
	if err == nil {
		i.init = fresh
	}
	return err
}

func (i *instance) Connect(network backend.Network) error {
	i.network = network
	if i.spare != nil {
		return network.Use(i.spare.network)
	}
	if i.booted.network != nil {
		return network.Use(i.booted.network)
	}
	namespace, err := i.NetworkNamespace()
	if err != nil {
		return err
	}
	return network.Attach(namespace)
}

func (i *instance) Limit() error {
	if i.isEnclosure() {
		return nil // Boot has.
	}
	if err := i.cgroup.Limit(cgroup.Limits(i.hostLimits())); err != nil {
		return err
	}
	i.leaves.prime(i.cgroup)
	return nil
}

func (i *instance) Ready(ctx context.Context) error {
	err := i.init.Ready(ctx)
	if target, ok := errors.AsType[*rootplan.TargetError](err); ok {
		return errdefs.New(errdefs.InvalidArgument, target.Field, "%s", target.Problem)
	}
	if initproc.CannotGuard(err) {
		return errdefs.New(errdefs.HostUnsupported, "spec.unguarded",
			"this host cannot guard a writable directory: %w; review the changes with %w, or for a throwaway checkout use %w",
			err, advice.Field("workspace.copy_on_write", ""), advice.Field("unguarded", ""))
	}
	if err == nil {
		err = i.checkMounts()
	}
	if err == nil && i.HasUsers {
		err = i.checkUserNamespace()
	}
	return err
}

// checkMounts asks the kernel whether each grant is there with the access that
// was asked for, and keeps the answer for Inspect to compare with.
func (i *instance) checkMounts() (err error) {
	if i.mounts, err = procfs.ReadMounts(i.init.Proc(".")); err != nil {
		return err
	}
	// Each directory above a cover repeats the mounts beneath it, and every
	// command pays for reading them all.
	if len(i.mounts) > maxKernelMounts {
		return errdefs.New(errdefs.QuotaExceeded, "spec", "its mounts and covers come to %d mounts in the kernel; at most %d", len(i.mounts), maxKernelMounts)
	}
	shows := func(target string, mayWrite bool) bool {
		return slices.ContainsFunc(i.mounts, func(m procfs.Mount) bool { return m.Target == target && (mayWrite || !m.Writable) })
	}
	for _, t := range i.guard.Trees {
		if t.Guarded && !shows(t.Target, false) {
			return errdefs.New(errdefs.LaunchFailed, "", "the kernel does not show %s as guarded", t.Target)
		}
	}
	for _, want := range i.Root.Mounts {
		isMount := want.Kind != rootplan.Private && want.Kind != rootplan.Mask && want.Kind != rootplan.Link
		if isMount && !shows(want.Target, want.Writable) {
			return errdefs.New(errdefs.LaunchFailed, want.Field, "the kernel does not show %s as it was asked for", want.Target)
		}
	}
	return nil
}
