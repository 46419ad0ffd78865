package spec

import (
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// NestedField is the path of Spec.Nested in a request, for errors.
const NestedField = "spec.nested"

// normalizeNested leaves a nested sandbox nothing of the host's to write. From a mount namespace of
// its own a workload could get past the guard, and make a setuid file without calling chmod.
func (s *Spec) normalizeNested(problems *errdefs.Problems) {
	if !s.Nested {
		return
	}
	nested := advice.Field("nested", "")
	switch w := &s.Workspace; {
	case w.Source == "":
	case w.ReadOnly:
		problems.Addf(WorkspaceField+".read_only", "with %w the workspace is copy-on-write, which keeps its secrets hidden and leaves the host's files alone; leave this out", nested)
	case w.Git == GitShared:
		problems.Addf(WorkspaceField+".git", "with %w nothing on the host is writable; use sync or private in place of shared", nested)
	default:
		w.CopyOnWrite = true
	}
	for _, g := range s.Grants() {
		if g.Writable && g.Field != WorkspaceField {
			problems.Addf(g.Field, "with %w nothing on the host is writable, and %.200q would be; make it read-only, or write to the workspace or to %w",
				nested, g.Source, advice.Field("volumes", ""))
		}
	}
}
