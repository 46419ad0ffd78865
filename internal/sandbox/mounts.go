package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	hostname        = "cordon"
	maxKernelMounts = 2048
)

// plannedMount is a mount, with its tree if it is a rootplan.Grant.
type plannedMount struct {
	rootplan.Mount
	tree *os.File
}

// plan adds a mount and takes over its tree. Mounts are made outermost first,
// and at one depth in the order of the calls.
func (b *builder) plan(m rootplan.Mount, tree *os.File) {
	b.planned = append(b.planned, plannedMount{m, tree})
}

// planPlaces plans the workspace, the mounts, the roles and the tmpfs.
func (b *builder) planPlaces() error {
	for _, g := range b.grants {
		makeTree := b.grantTree
		if g.Field == spec.WorkspaceField && b.spec.Workspace.CopyOnWrite {
			makeTree = b.copyOnWriteTree
		}
		tree, err := makeTree(g)
		if err != nil {
			return err
		}
		b.plan(rootplan.Mount{Kind: rootplan.Grant, Target: g.Target, Writable: g.Writable, Field: g.Field + ".target"}, tree)
	}
	for _, p := range b.spec.Places() {
		if p.Source != "" {
			continue
		}
		kind := rootplan.Private
		if !p.Writable {
			kind = rootplan.Staged
		}
		b.plan(rootplan.Mount{Kind: kind, Target: p.Target, Writable: p.Writable, Field: p.Field + ".target"}, nil)
	}
	b.planTmpfs()
	return nil
}

// finishPlan completes the plan of the root, and lines up its trees for init.
func (b *builder) finishPlan() error {
	b.planTime = fileTime()
	b.root.Hostname, b.root.Resolver, b.root.Full = hostname, egress.ResolverAddr, b.spec.FullFilesystem

	depth := func(path string) int { return strings.Count(path, "/") }
	slices.SortStableFunc(b.planned, func(x, y plannedMount) int { return cmp.Compare(depth(x.Target), depth(y.Target)) })
	for _, m := range b.planned {
		m.Tree = b.forInit.Add(m.tree)
		b.root.Mounts = append(b.root.Mounts, m.Mount)
	}
	b.planned = nil

	// Covers come last, so that no mount undoes one, and innermost first, while
	// their targets can still be seen.
	var covers []rootplan.Mount
	for i, target := range b.spec.Protect {
		covers = append(covers, rootplan.Mount{Kind: rootplan.Protect, Target: target, Field: fmt.Sprintf("spec.protect[%d]", i)})
	}
	for i, target := range b.guard.Hidden {
		// The spec's own come first.
		field := "spec"
		if i < len(b.spec.Hide) {
			field = fmt.Sprintf("spec.hide[%d]", i)
		}
		covers = append(covers, rootplan.Mount{Kind: rootplan.Hide, Target: target, Field: field})
	}
	slices.SortStableFunc(covers, func(x, y rootplan.Mount) int { return cmp.Compare(depth(y.Target), depth(x.Target)) })
	b.root.Mounts = append(b.root.Mounts, covers...)
	return nil
}

// grantTree returns a detached mount of a grant, as the workload is to see it.
func (b *builder) grantTree(g openGrant) (*os.File, error) {
	tree, err := rootfs.Tree(g.source, g.Writable)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", g.Source, err)
	}
	if err := b.mapOwners(tree, g.Grant); err != nil {
		_ = tree.Close()
		return nil, err
	}
	return tree, nil
}

// checkMounts asks the kernel whether each grant is there with the access that
// was asked for, and keeps the answer for the isolation report to compare with.
func (b *builder) checkMounts() (err error) {
	if b.mounts, err = procfs.ReadMounts(b.init.Proc(".")); err != nil {
		return err
	}
	// Each directory above a cover repeats the mounts beneath it, and every
	// command pays for reading them all.
	if len(b.mounts) > maxKernelMounts {
		return errdefs.New(errdefs.QuotaExceeded, "spec", "its mounts and covers come to %d mounts in the kernel; at most %d", len(b.mounts), maxKernelMounts)
	}
	for _, t := range b.guard.Trees {
		if t.Guarded && !slices.ContainsFunc(b.mounts, func(m procfs.Mount) bool { return m.Target == t.Target && !m.Writable }) {
			return errdefs.New(errdefs.LaunchFailed, "", "the kernel does not show %s as guarded", t.Target)
		}
	}
	for _, want := range b.root.Mounts {
		if want.Kind == rootplan.Private || want.Kind == rootplan.Mask || want.Kind == rootplan.Link {
			continue
		}
		if !slices.ContainsFunc(b.mounts, func(m procfs.Mount) bool { return m.Target == want.Target && (want.Writable || !m.Writable) }) {
			return errdefs.New(errdefs.LaunchFailed, want.Field, "the kernel does not show %s as it was asked for", want.Target)
		}
	}
	return nil
}
