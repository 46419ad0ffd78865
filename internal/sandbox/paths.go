package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// openGrant is a grant whose source the caller could open.
type openGrant struct {
	spec.Grant
	source *os.File
	info   fs.FileInfo
}

// openPaths is the only place where a request's host paths are resolved.
func (b *builder) openPaths() error {
	grants := b.spec.Grants()
	socket, hasSocket := b.spec.BrokerSocket()
	if len(grants) == 0 && !hasSocket {
		return nil
	}
	return b.owner.WithOpener(b.cfg.SharedRoots, func(opener *caller.Opener) error {
		// All of them first, since any grant may lie within any other.
		distrustWritable(opener, grants)
		for _, g := range grants {
			if err := b.openGrant(opener, g); err != nil {
				return pathError(g.Field+".source", err)
			}
		}
		if !hasSocket {
			return nil
		}
		broker, exists, err := opener.OpenSocket(socket)
		if err != nil {
			return pathError(spec.BrokerField, err)
		}
		b.holdSocket(broker)
		if !exists {
			b.notice(fmt.Sprintf("there is no broker at %s yet; connections to it fail until there is", socket))
		}
		return nil
	})
}

func (b *builder) holdSocket(broker *caller.Socket) {
	b.broker = broker
	b.undo.push("close the broker's directory", func(context.Context) error { return broker.Close() })
}

func distrustWritable(opener *caller.Opener, grants []spec.Grant) {
	for _, g := range grants {
		if !g.Writable && g.Field != spec.WorkspaceField {
			continue
		}
		// Opening it reports any failure.
		if info, err := os.Stat(g.Source); err == nil {
			opener.Distrust(info)
		}
	}
}

func (b *builder) openGrant(opener *caller.Opener, g spec.Grant) error {
	source, info, err := opener.Open(g.Source)
	if err != nil {
		return err
	}
	b.grants = append(b.grants, openGrant{g, source, info})
	switch {
	case g.Directory && !info.IsDir():
		return fmt.Errorf("%s: %w", g.Source, unix.ENOTDIR)
	case info.Mode()&fs.ModeDevice != 0:
		return fmt.Errorf("%s is a device, and devices do not work in a sandbox", g.Source)
	case g.Field == spec.WorkspaceField:
		return RefuseHome(b.owner, &b.spec, source)
	}
	return nil
}

func pathError(field string, err error) error {
	reason := errdefs.InvalidArgument
	switch {
	case errors.Is(err, fs.ErrNotExist):
		reason = errdefs.PathNotFound
	case errors.Is(err, fs.ErrPermission), errors.Is(err, caller.ErrForbidden):
		reason = errdefs.PermissionDenied
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM):
		reason = errdefs.LaunchFailed
	}
	return errdefs.New(reason, field, "%w", err)
}
