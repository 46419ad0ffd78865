// Package gvisor is the back end that gives a sandbox a kernel of its own. It runs in the supervisor, as root.
//
// An instance is a native one, the enclosure, whose only command is gVisor's runsc. So runsc has the
// workload's user, root, cgroups and network, and nothing else of the host's. The workload's commands
// are started by the guest, which is the first process in gVisor.
package gvisor

import (
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/model/spec"
)

// Backend adds gVisor to the native back end, for the specs that ask for it.
type Backend struct {
	*native.Backend
	Digests *Digests
}

// New implements backend.Backend.
func (b Backend) New(sp *spec.Spec, id string) backend.Instance {
	outer := b.Backend.New(sp, id)
	if sp.Isolation != spec.GVisor {
		return outer
	}
	return newInstance(b, outer)
}

// Restore implements backend.Backend.
func (b Backend) Restore(id string, sandbox backend.Sandbox) (backend.Instance, error) {
	outer, err := b.Backend.Restore(id, sandbox)
	if sandbox.Spec.Isolation != spec.GVisor {
		return outer, err
	}
	i := newInstance(b, outer)
	i.sandbox = sandbox
	return i, err
}
