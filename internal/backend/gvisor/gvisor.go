// Package gvisor is the back end that gives a sandbox a kernel of its own. It runs in the supervisor, as root.
package gvisor

import (
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

// Backend adds gVisor to the native back end, for the specs that ask for it.
type Backend struct{ *native.Backend }

// New implements backend.Backend.
func (b Backend) New(sp *spec.Spec, id string) backend.Instance {
	outer := b.Backend.New(sp, id)
	if sp.Isolation != spec.GVisor {
		return outer
	}
	return &instance{outer}
}

type instance struct{ backend.Instance }

func (i *instance) Configure(*backend.Plan) error {
	return errdefs.New(errdefs.HostUnsupported, spec.IsolationField, "this supervisor cannot start gVisor")
}
