// Package plan turns a caller's spec into the parts of a backend.Plan: it opens the
// spec's host paths with the caller's rights, chooses the workload's user, and works
// out what is mounted, guarded and hidden. It runs in the supervisor, as root.
package plan

import (
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
)

// Request is a spec that has been admitted, and who asks for it.
type Request struct {
	Owner caller.Identity
	Spec  *spec.Spec
	// SharedRoots are the operator's shared_roots.
	SharedRoots []string
	// Notice tells the owner of something that is not as asked. %w takes advice.
	Notice func(format string, args ...any)
}

// Grant is a host path of the spec's that the caller could open.
type Grant struct {
	spec.Grant
	File *os.File
	Info fs.FileInfo
	// RealPath is where File lay when it was opened, with no link in the path.
	RealPath string
}

// IsWorkspace tells the workspace from the other grants.
func (g Grant) IsWorkspace() bool { return g.Field == spec.WorkspaceField }

// MayBeWritten reports whether some workload may have written in the grant.
func (g Grant) MayBeWritten() bool { return g.Writable || g.IsWorkspace() }

// Grants are the open paths of one spec, in the spec's order.
type Grants []Grant

// Workspace returns the workspace's grant, if the spec has one.
func (gs Grants) Workspace() (Grant, bool) {
	for _, g := range gs {
		if g.IsWorkspace() {
			return g, true
		}
	}
	return Grant{}, false
}

// Close closes the grants' files.
func (gs Grants) Close() {
	for _, g := range gs {
		_ = g.File.Close()
	}
}

// OpenPaths opens the spec's grants, and its broker's socket if it names one. From
// here on they are used by descriptor. The caller closes them.
func (r Request) OpenPaths() (grants Grants, broker *caller.Socket, err error) {
	asked := r.Spec.Grants()
	socket, hasSocket := r.Spec.BrokerSocket()
	if len(asked) == 0 && !hasSocket {
		return nil, nil, nil
	}
	err = r.WithOpener(func(opener *caller.Opener) (err error) {
		for _, g := range asked {
			opened := Grant{Grant: g}
			if opened.File, opened.Info, err = opener.Open(g.Source); err == nil {
				opened.RealPath, err = caller.RealPath(opened.File)
				grants = append(grants, opened)
			}
			if err == nil {
				err = r.check(opened)
			}
			if err != nil {
				return hostpath.Error(g.Field+".source", err)
			}
		}
		if !hasSocket {
			return nil
		}
		var exists bool
		if broker, exists, err = opener.OpenSocket(socket); err != nil {
			return hostpath.Error(spec.BrokerField, err)
		}
		if !exists {
			r.Notice("there is no broker at %s yet; connections to it fail until there is", socket)
		}
		return nil
	})
	if err != nil {
		grants.Close()
		return nil, nil, err
	}
	return grants, broker, nil
}

func (r Request) check(g Grant) error {
	switch {
	case g.Directory && !g.Info.IsDir():
		return fmt.Errorf("%s: %w", g.Source, unix.ENOTDIR)
	case g.Info.Mode()&fs.ModeDevice != 0:
		return fmt.Errorf("%s is a device, and devices do not work in a sandbox", g.Source)
	case g.IsWorkspace():
		return RefuseHome(r.Owner, r.Spec, g.File)
	}
	return nil
}

// WithOpener runs use with the owner's rights. Its opener follows no link that a
// workload with the spec's grants could have planted.
func (r Request) WithOpener(use func(*caller.Opener) error) error {
	return r.Owner.WithOpener(r.SharedRoots, func(opener *caller.Opener) error {
		// All are marked before any is opened, since any grant may lie within any other.
		for _, g := range r.Spec.Grants() {
			if !g.Writable && g.Field != spec.WorkspaceField {
				continue
			}
			// Opening it reports any failure.
			if info, err := os.Stat(g.Source); err == nil {
				opener.Distrust(info)
			}
		}
		return use(opener)
	})
}

// ReadFile reads up to limit bytes of a file through WithOpener, and also returns its real path.
func (r Request) ReadFile(path string, limit int64) (content []byte, realPath string, err error) {
	err = r.WithOpener(func(opener *caller.Opener) (err error) {
		content, realPath, err = opener.ReadFile(path, limit)
		return err
	})
	return content, realPath, err
}
