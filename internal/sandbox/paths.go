package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/procfs"
	"github.com/cordon/cordon/internal/rootfs"
	"github.com/cordon/cordon/internal/spec"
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
	// The workspace, then outer directories before what lies in them, so that
	// each writable one is distrusted before a path leads through it.
	slices.SortStableFunc(grants, func(x, y spec.Grant) int { return cmp.Compare(openOrder(x), openOrder(y)) })
	return b.owner.WithOpener(b.cfg.SharedRoots, func(opener *caller.Opener) error {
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
		b.broker = broker
		b.undo.push("close the broker's directory", func(context.Context) error { return broker.Close() })
		if !exists {
			b.notice(fmt.Sprintf("there is no broker at %s yet; connections to it fail until there is", socket))
		}
		return nil
	})
}

func openOrder(g spec.Grant) int {
	if g.Field == spec.WorkspaceField {
		return 0
	}
	return len(g.Source)
}

func (b *builder) openGrant(opener *caller.Opener, g spec.Grant) error {
	source, info, err := opener.Open(g.Source)
	if err != nil {
		return err
	}
	b.grants = append(b.grants, openGrant{g, source, info})
	isWorkspace := g.Field == spec.WorkspaceField
	switch {
	case isWorkspace && !info.IsDir():
		return fmt.Errorf("%s: %w", g.Source, unix.ENOTDIR)
	case info.Mode()&fs.ModeDevice != 0:
		return fmt.Errorf("%s is a device, and devices do not work in a sandbox", g.Source)
	case info.IsDir() && (isWorkspace || g.Writable):
		opener.Distrust(info)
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

// prepareMounts completes the plan of the root, and makes a tree for each grant.
func (b *builder) prepareMounts() error {
	b.root.Hostname, b.root.Resolver = "cordon", egress.ResolverAddr
	// Private files count as memory and cannot be reclaimed. With some left
	// over, a full /tmp is an error and not a sandbox where nothing can run.
	b.root.PrivateBytes = b.spec.Limits.MemoryBytes / 4 * 3

	w := b.spec.Workspace
	var mounts []rootfs.Mount
	sources := map[string]openGrant{}
	for _, g := range b.grants {
		mounts = append(mounts, rootfs.Mount{Kind: rootfs.Grant, Target: g.Target, Writable: g.Writable, Field: g.Field + ".target"})
		sources[g.Target] = g
	}
	switch {
	case w.Source == "":
		mounts = append(mounts, rootfs.Mount{Kind: rootfs.Private, Target: w.Target, Writable: !w.ReadOnly, Field: spec.WorkspaceField + ".target"})
	case w.Git != spec.GitShared:
		mask := rootfs.Mount{Kind: rootfs.Mask, Target: path.Join(w.Target, ".git"), Field: spec.WorkspaceField + ".git"}
		mounts = slices.Insert(mounts, 1, mask)
	}
	slices.SortStableFunc(mounts, func(x, y rootfs.Mount) int {
		return cmp.Compare(strings.Count(x.Target, "/"), strings.Count(y.Target, "/"))
	})
	b.root.Mounts = mounts

	for _, m := range mounts {
		if m.Kind == rootfs.Grant {
			if err := b.addTree(sources[m.Target]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *builder) addTree(g openGrant) error {
	tree, err := rootfs.Tree(g.source, g.Writable)
	if err != nil {
		return fmt.Errorf("%s: %w", g.Source, err)
	}
	b.forInit = append(b.forInit, tree)
	if b.root.Account.UID != WorkloadID {
		return nil
	}
	userns, err := b.manager.rootMapping()
	if err == nil {
		err = rootfs.MapIDs(tree, userns)
	}
	switch {
	case err == nil:
		return nil
	case g.Writable:
		return errdefs.New(errdefs.HostUnsupported, g.Field+".source",
			"%s cannot be id-mapped (%w), which a workload needs in order to write as root; give it to another user, or choose one with --user", g.Source, err)
	}
	b.notice(fmt.Sprintf("%s cannot be id-mapped, so the workload reads only what any user may read there", g.Source))
	return nil
}

// checkMounts asks the kernel whether each grant is there with the access that
// was asked for, and keeps the answer for the isolation report to compare with.
func (b *builder) checkMounts() (err error) {
	if b.mounts, err = procfs.ReadMounts(b.init.Proc(".")); err != nil {
		return err
	}
	for _, g := range b.grants {
		if !slices.ContainsFunc(b.mounts, func(m procfs.Mount) bool { return m.Target == g.Target && (g.Writable || !m.Writable) }) {
			return fmt.Errorf("the kernel does not show %s as it was asked for", g.Target)
		}
	}
	return nil
}
