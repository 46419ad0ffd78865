package sandbox

import (
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// Admit holds sp to the checks with which a Launch begins, and completes it. It
// launches nothing, and opens no path.
func (m *Manager) Admit(owner caller.Identity, sp *spec.Spec) (notices []string, err error) {
	return admit(m.Config(), owner, sp)
}

// WithPath runs use with an opener that works as it would in owner's launch of sp,
// which Admit has completed. An error is classified as one about the path in field.
func (m *Manager) WithPath(owner caller.Identity, sp *spec.Spec, field string, use func(*caller.Opener) error) error {
	return owner.WithOpener(m.Config().SharedRoots, func(opener *caller.Opener) error {
		distrustWritable(opener, sp.Grants())
		if err := use(opener); err != nil {
			return pathError(field, err)
		}
		return nil
	})
}
