package plan

import (
	"slices"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

// CheckHidden refuses a sandbox out of the guard's reach in which a hidden path would not stay hidden. A mount over
// it is not enough there: from a mount namespace of its own, the workload can rename the file
// beneath, and that namespace gets no new mount when the host replaces the file. The workspace has
// masks for that, and in a read-only overlay neither can happen.
func (g *Guard) CheckHidden() error {
	sp := g.request.Spec
	if !sp.OutOfGuardsReach() {
		return nil
	}
	field, setting := sp.WhyOutOfReach()
	for _, name := range g.Hidden {
		innermost := sp.InnermostTarget(name)
		isMasked := innermost == sp.Workspace.Target && sp.Workspace.CopyOnWrite
		inOverlay := innermost == "" && showsItself(sp, name) &&
			(sp.FullFilesystem || slices.ContainsFunc([]string{"/etc", rootplan.OptDir}, func(dir string) bool { return spec.Within(dir, name) }))
		if !isMasked && !inOverlay {
			return errdefs.New(errdefs.InvalidArgument, field, "%q is to be hidden, which with %w works only in the workspace, /etc and /opt; "+
				"move it, or mount only what lies beside it", name, setting)
		}
	}
	return nil
}
