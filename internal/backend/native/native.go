// Package native is the back end that isolates a sandbox with the host's own kernel:
// namespaces, cgroups and seccomp, around an init. It runs in the supervisor, as root.
package native

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/tmpfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/seccomp"
)

// Host is what the back end shares with the rest of the supervisor.
type Host struct {
	Log *slog.Logger
	// Config returns the operator's policy as it stands.
	Config   func() *config.Config
	Cgroups  *cgroup.Root
	Networks *egress.Builder
	// RootMap shows root's files as account.WorkloadID's.
	RootMap *backend.RootMap
	// FreeIDs, unless nil, is called when no block of ids is left, to remove the spares that have one.
	FreeIDs func()
}

// Backend implements backend.Backend.
type Backend struct {
	Host
	filters filters
	// ownFilters counts the seccomp filters that this process passes on to its children.
	ownFilters uint64
	// spares is nil unless some are kept.
	spares       *sparePool
	idBlocks     idBlocks
	privateFiles tmpfs.Pools
	eraser       nsmount.Eraser
}

// filters are the seccomp programs of init, by what it has to do, and of commands.
type filters struct {
	init, guardInit, rootInit, rootGuardInit                     seccomp.Program
	command, rootCommand, guard, files                           seccomp.Program
	nestedInit, nestedRootInit, nestedCommand, nestedRootCommand seccomp.Program
	runtimeInit, runtimeCommand                                  seccomp.Program
}

// New returns a back end that keeps no spares yet.
func New(host Host) (*Backend, error) {
	b := &Backend{Host: host}
	b.privateFiles.Total, b.privateFiles.Log = func() uint64 { return uint64(host.Config().PerCaller.Memory) }, host.Log
	var errs []error
	assembled := func(program seccomp.Program, err error) seccomp.Program {
		errs = append(errs, err)
		return program
	}
	b.filters = filters{
		init: assembled(seccomp.ReportingInit()), guardInit: assembled(seccomp.GuardInit()),
		rootInit: assembled(seccomp.RootInit()), rootGuardInit: assembled(seccomp.RootGuardInit()),
		command: assembled(seccomp.Command()), rootCommand: assembled(seccomp.RootCommand()),
		guard: assembled(seccomp.Guard()), files: assembled(seccomp.Files()),
		nestedInit: assembled(seccomp.NestedInit()), nestedRootInit: assembled(seccomp.NestedRootInit()),
		nestedCommand: assembled(seccomp.NestedCommand()), nestedRootCommand: assembled(seccomp.NestedRootCommand()),
		runtimeInit: assembled(seccomp.RuntimeInit()), runtimeCommand: assembled(seccomp.RuntimeCommand()),
	}
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("assemble the seccomp filters: %w", err)
	}
	own, err := procfs.ReadStatus("/proc/self")
	b.ownFilters = own.SeccompFilters
	return b, err
}

// KeepSpares starts to build spares, and waits a moment for the first. It comes
// before the first New, and after the sweep of an earlier supervisor's cgroups.
func (b *Backend) KeepSpares() { b.spares = newSparePool(b) }

// New implements backend.Backend.
func (b *Backend) New(r backend.Request) backend.Instance {
	if r.ID != "" {
		return newInstance(b, r.ID, nil)
	}
	if spare := b.spares.take(r.Spec); spare != nil {
		return newInstance(b, spare.id, spare)
	}
	return newInstance(b, newID(), nil)
}

// Reload implements backend.Backend.
func (b *Backend) Reload() { b.spares.tendWithin(0) }

// Close implements backend.Backend.
func (b *Backend) Close() { b.spares.close() }

func newID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // It is documented never to fail.
	return hex.EncodeToString(id[:])
}
