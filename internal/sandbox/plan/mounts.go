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

// AddMounts adds the workspace, the other grants, the private directories and the tmpfs to a
// plan. treeOf makes a grant's detached mount.
func (r Request) AddMounts(p *backend.Plan, grants Grants, treeOf func(Grant) (*os.File, error)) error {
	add := func(m rootplan.Mount, tree *os.File) {
		p.Mounts = append(p.Mounts, backend.Mount{Mount: m, File: tree})
	}
	if source := r.Spec.Workspace.Source; p.Workspace != "" {
		add(rootplan.Mount{Kind: rootplan.Link, Target: spec.DefaultWorkspace}, nil)
		if source != p.Workspace && spec.CanHoldWorkspace(source) {
			add(rootplan.Mount{Kind: rootplan.Link, Target: source}, nil)
		}
	}
	for _, g := range grants {
		tree, err := treeOf(g)
		if err != nil {
			return err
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
	return nil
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
