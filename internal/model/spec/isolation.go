package spec

import (
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// IsolationField is the path of Spec.Isolation in a request, for errors.
const IsolationField = "spec.isolation"

// Isolation says which kernel runs a sandbox's commands. It is numbered as in the API.
type Isolation int32

const (
	// DefaultIsolation is Native, unless the operator requires GVisor.
	DefaultIsolation Isolation = iota
	// Native is the host's kernel.
	Native
	// GVisor is a kernel of the sandbox's own.
	GVisor
)

func (s *Spec) checkIsolation(problems *errdefs.Problems) {
	if s.Isolation < DefaultIsolation || s.Isolation > GVisor {
		problems.Addf(IsolationField, "use native or gvisor")
	}
}

// OutOfGuardsReach reports whether the sandbox's files are opened from a mount namespace that
// the guard cannot follow: a nested sandbox's own, or that of gVisor's file server.
func (s *Spec) OutOfGuardsReach() bool { return s.Nested || s.Isolation == GVisor }

// WhyOutOfReach returns the field that makes OutOfGuardsReach true: as a path, and as advice.
func (s *Spec) WhyOutOfReach() (field string, setting advice.Message) {
	if s.Isolation == GVisor {
		return IsolationField, advice.Field("isolation", "gvisor")
	}
	return NestedField, advice.Field("nested", "")
}
