package plan

import (
	"fmt"
	"os"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

// Mounts plans the workspace, the other grants, the private directories and the tmpfs.
// hostPath is from PlaceWorkspace, and treeOf makes a grant's detached mount. The
// caller closes the plan, even after an error.
func (r Request) Mounts(grants Grants, hostPath string, treeOf func(Grant) (*os.File, error)) (*backend.Plan, error) {
	p := &backend.Plan{Workspace: hostPath}
	add := func(m rootplan.Mount, tree *os.File) {
		p.Mounts = append(p.Mounts, backend.Mount{Mount: m, File: tree})
	}
	if source := r.Spec.Workspace.Source; hostPath != "" {
		add(rootplan.Mount{Kind: rootplan.Link, Target: spec.DefaultWorkspace}, nil)
		if source != hostPath && spec.CanHoldWorkspace(source) {
			add(rootplan.Mount{Kind: rootplan.Link, Target: source}, nil)
		}
	}
	for _, g := range grants {
		tree, err := treeOf(g)
		if err != nil {
			return p, err
		}
		add(rootplan.Mount{Kind: rootplan.Grant, Target: g.Target, Writable: g.Writable, Field: g.Field + ".target"}, tree)
	}
	for _, place := range r.Spec.Places() {
		if place.Source != "" {
			continue
		}
		kind := rootplan.Private
		if !place.Writable {
			kind = rootplan.Staged
		}
		add(rootplan.Mount{Kind: kind, Target: place.Target, Writable: place.Writable, Field: place.Field + ".target"}, nil)
	}
	var sizes []uint64
	sizes, p.PrivateBytes = r.dividePrivateRoom()
	for i, t := range r.Spec.Tmpfs {
		add(rootplan.Mount{Kind: rootplan.Tmpfs, Target: t.Target, Writable: true, Size: sizes[i], Field: fmt.Sprintf("spec.tmpfs[%d].target", i)}, nil)
	}
	return p, nil
}

// dividePrivateRoom returns the size of each of the spec's tmpfs, and what is left for the
// root. Private files count as memory, which the kernel cannot take back. With a quarter left
// over, a full /tmp is an error and not a sandbox where nothing can run.
func (r Request) dividePrivateRoom() (sizes []uint64, rest uint64) {
	rest = r.Spec.Limits.MemoryBytes / 4 * 3
	most, asked := float64(rest/8*7), 0.0
	for _, t := range r.Spec.Tmpfs {
		asked += float64(t.SizeBytes)
	}
	for _, t := range r.Spec.Tmpfs {
		size := t.SizeBytes
		if asked > most {
			size = max(uint64(float64(size)*most/asked), 1)
			r.Notice("%s holds %s, not %s: private files count as memory, so raise %w for more",
				t.Target, humanize.IBytes(size), humanize.IBytes(t.SizeBytes), advice.Field("limits.memory_bytes", ""))
		}
		sizes, rest = append(sizes, size), rest-size
	}
	return sizes, rest
}
