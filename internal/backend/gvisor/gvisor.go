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
	digests digests
	// spares is nil unless some are kept.
	spares *spares
}

// New returns a back end that keeps no spares yet.
func New(host native.Host) (b *Backend, err error) {
	b = new(Backend)
	host.FreeIDs = func() { b.spares.clear() }
	b.Backend, err = native.New(host)
	return b, err
}

// KeepSpares is native's, for both kernels.
func (b *Backend) KeepSpares() {
	b.Backend.KeepSpares()
	b.spares = newSpares(b)
}

// New implements backend.Backend.
func (b *Backend) New(r backend.Request) backend.Instance {
	if r.Spec.Isolation != spec.GVisor {
		return b.Backend.New(r)
	}
	// A spare has an id of its own.
	if r.ID != "" {
		return newInstance(b, b.Backend.New(r))
	}
	i := b.spares.take(keyOf(r))
	if i == nil {
		i = newInstance(b, b.Backend.New(r))
		i.key = keyOf(r)
	}
	return i
}

// Reload implements backend.Backend. A spare's cgroups and link follow the config that it was built under.
func (b *Backend) Reload() {
	b.Backend.Reload()
	b.spares.clear()
}

// Close implements backend.Backend.
func (b *Backend) Close() {
	b.spares.close()
	b.Backend.Close()
}

// Restore implements backend.Backend.
func (b *Backend) Restore(id string, sandbox backend.Sandbox) (backend.Instance, error) {
	outer, err := b.Backend.Restore(id, sandbox)
	if sandbox.Spec.Isolation != spec.GVisor {
		return outer, err
	}
	i := newInstance(b, outer)
	i.sandbox = sandbox
	return i, err
}
