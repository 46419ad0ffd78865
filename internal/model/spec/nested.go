package spec

import (
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// NestedField is the path of Spec.Nested in a request, for errors.
const NestedField = "spec.nested"

// keepHostUnwritten leaves nothing of the host's to write to a sandbox that is out of the guard's
// reach. It could otherwise write the files that the host obeys, and make setuid ones.
func (s *Spec) keepHostUnwritten(problems *errdefs.Problems) {
	if !s.OutOfGuardsReach() {
		return
	}
	_, setting := s.WhyOutOfReach()
	switch w := &s.Workspace; {
	case w.Source == "":
	case w.ReadOnly:
		problems.Addf(WorkspaceField+".read_only", "with %w the workspace is copy-on-write, which keeps its secrets hidden and leaves the host's files alone; leave this out", setting)
	case w.Git == GitShared:
		problems.Addf(WorkspaceField+".git", "with %w nothing on the host is writable; use sync or private in place of shared", setting)
	default:
		w.CopyOnWrite = true
	}
	for _, g := range s.Grants() {
		if g.Writable && g.Field != WorkspaceField {
			problems.Addf(g.Field, "with %w nothing on the host is writable, and %.200q would be; make it read-only, or write to the workspace or to %w",
				setting, g.Source, advice.Field("volumes", ""))
		}
	}
}
