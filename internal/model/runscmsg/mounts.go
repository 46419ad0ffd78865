package runscmsg

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// Paths in the root that the kernel boots on.
const (
	// RootDir is where the sandbox's root appears. gVisor caches its files, since only it changes them.
	RootDir = "/root"
	// ViewsDir has a directory for each view. gVisor checks a view's files at each use, since the host may have changed them.
	ViewsDir = "/views"
	// NoExecSuffix, after a mount's Source, names a file which says that the host runs no program from the mount.
	NoExecSuffix = ".noexec"
	// PinsFile lists the host's mount points that lie in a writable mount, each with a NUL after it. The host keeps those
	// from being moved or removed only in their own namespace, which is not the kernel's. So the guest mounts on them too.
	PinsFile = ViewsDir + "/0/pins"
)

// maxViews stays well below the descriptors that runsc can pass in one message.
const maxViews = 64

// ViewDir returns the path of a view.
func ViewDir(view int) string { return ViewsDir + "/" + strconv.Itoa(view) }

// A Mount is more to gVisor than a part of the root.
type Mount struct {
	Target string
	// Source is where the host's files at Target appear in the root that the kernel boots on, unless they are of a kind
	// that cannot be mounted. It is empty for a tmpfs of gVisor's own, which has Size bytes.
	Source   string
	Size     uint64
	Writable bool
	// View is the connection that serves Source, and so the mount's device. Mounts share one only if there are very many.
	View int
}

// Mounts lists the mounts of a plan, outermost first. The order of the plan's own has no bearing on it, since a
// checkpoint finds its files again by their Source. workspace is the target of a copy-on-write workspace, or empty.
func Mounts(plan *rootplan.Plan, workspace string) []Mount {
	byTarget := map[string]Mount{rootplan.CertificatesDir: {}}
	for n, m := range plan.Mounts {
		holds := func(other rootplan.Mount) bool { return strings.HasPrefix(other.Target, m.Target+"/") }
		switch {
		case m.Target == ImageDir:
		case m.Kind == rootplan.Tmpfs && !slices.ContainsFunc(plan.Mounts, holds):
			// One of gVisor's own is faster, and a checkpoint has its files.
			byTarget[m.Target] = Mount{Size: max(m.Size, 1)}
		case m.Kind == rootplan.Grant || m.Kind == rootplan.Tmpfs || m.Kind == rootplan.Protect:
			byTarget[m.Target] = Mount{Writable: m.Writable}
		case m.Kind == rootplan.Staged:
			byTarget[rootplan.StagingPath(n)] = Mount{Writable: true}
		}
	}
	// A mount brings along those beneath it, so a cover stays in place. But it would hide an earlier one of this list.
	targets := slices.SortedFunc(maps.Keys(byTarget), OutermostFirst)
	var first, others int
	if workspace != "" {
		first = 1
	}
	mounts := make([]Mount, len(targets))
	for n, target := range targets {
		m := byTarget[target]
		if m.Target = target; m.Size == 0 {
			if target != workspace {
				m.View = first + others%maxViews
				others++
			}
			m.Source = ViewDir(m.View) + "/" + strconv.Itoa(n)
		}
		mounts[n] = m
	}
	return mounts
}

// OutermostFirst orders paths so that each follows those above it.
func OutermostFirst(a, b string) int {
	return cmp.Or(strings.Count(a, "/")-strings.Count(b, "/"), strings.Compare(a, b))
}

// CountViews returns how many views some mounts need.
func CountViews(mounts []Mount) int {
	return 1 + slices.MaxFunc(mounts, func(a, b Mount) int { return a.View - b.View }).View
}
