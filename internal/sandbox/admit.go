package sandbox

import (
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/admit"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// Admit holds sp to the checks with which a Launch begins, and completes it. It
// launches nothing, and opens no path.
func (m *Manager) Admit(owner caller.Identity, sp *spec.Spec) (notices []string, err error) {
	return admit.Check(m.Config(), owner, sp)
}

// WithPath runs use with an opener that works as it would in owner's launch of sp,
// which Admit has completed. An error is classified as one about the path in field.
func (m *Manager) WithPath(owner caller.Identity, sp *spec.Spec, field string, use func(*caller.Opener) error) error {
	return plan.Request{Owner: owner, Spec: sp, SharedRoots: m.Config().SharedRoots}.WithOpener(func(opener *caller.Opener) error {
		if err := use(opener); err != nil {
			return hostpath.Error(field, err)
		}
		return nil
	})
}
