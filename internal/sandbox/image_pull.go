package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/idmap"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/unpack"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/sandbox/image"
)

// The bounds of the helper that unpacks an image.
const (
	unpackerMemory = 512 << 20
	unpackerPids   = 64
)

// Pull asks for an image.
type Pull struct {
	Image spec.Image
	// Refresh asks the registry even if the reference is stored.
	Refresh            bool
	Username, Password string
	// Report, if not nil, receives the progress.
	Report func(image.Progress)

	field string
	// beside are the grants of the same request.
	beside []openGrant
}

// PullImage puts an image in its owner's store, unless it is there.
func (m *Manager) PullImage(ctx context.Context, owner caller.Identity, p Pull) (image.Image, error) {
	var problems errdefs.Problems
	p.field = "image"
	p.Image.Normalize(&problems, p.field)
	if hasCredentials := p.Username != "" || p.Password != ""; hasCredentials && (p.Image.Reference == "" || p.Username == "") {
		problems.Addf("credentials", "they need a user name, and an image in a registry")
	}
	if err := problems.Err(); err != nil {
		return image.Image{}, err
	}
	if err := checkUser(owner, nil); err != nil {
		return image.Image{}, err
	}
	m.images.mu.Lock()
	err := context.Cause(m.images.closing)
	if err == nil {
		m.lives.Add(1)
		defer m.lives.Done()
	}
	m.images.mu.Unlock()
	if err != nil {
		return image.Image{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(m.images.closing, func() { cancel(context.Cause(m.images.closing)) })()
	lease, err := m.leaseImage(ctx, m.Config(), owner, p)
	if err != nil {
		return image.Image{}, err
	}
	lease.Release()
	lease.Leases--
	return lease.Image, nil
}

func (m *Manager) leaseImage(ctx context.Context, cfg *config.Config, owner caller.Identity, p Pull) (_ *image.Lease, err error) {
	limits := cfg.Images
	ctx, cancel := context.WithTimeoutCause(ctx, limits.PullTimeout, errdefs.New(errdefs.ImageUnavailable, p.field,
		"the image was not ready within %v, the operator's images.pull_timeout", limits.PullTimeout))
	defer cancel()
	pull := image.Pull{
		Owner: owner.UID, Field: p.field, Refresh: p.Refresh, Quota: uint64(limits.MaxSizePerCaller), Report: p.Report,
		Job: unpack.Job{User: unpackerOf(owner), Limits: unpack.Limits{Bytes: uint64(limits.MaxSize), Entries: limits.MaxEntries}},
	}
	if p.Report == nil {
		pull.Report = func(image.Progress) {}
	}
	if p.Image.Source != "" {
		pull.Name, pull.Job.Filter = p.Image.Source, m.images.filters.local
		if pull.Source, err = openImageSource(cfg, owner, p); err != nil {
			return nil, err
		}
		defer pull.Source.Close()
	} else {
		if pull.Name, err = unpack.CanonicalReference(p.Image.Reference); err != nil {
			return nil, errdefs.New(errdefs.InvalidArgument, p.field+".reference", "%q: %w", p.Image.Reference, err)
		}
		pull.Job.Filter, pull.Job.Registry = m.images.filters.registry, &unpack.Registry{
			Reference: pull.Name, Username: p.Username, Password: p.Password,
			Operator: cfg.Network.Operator(owner.UID, owner.GIDs()), StandIns: cfg.Network.StandInRange, Proxy: cfg.Network.Proxy,
		}
	}

	var undo undoStack
	defer func() {
		if err := undo.run(nil); err != nil {
			m.log.Error("cannot clean up after an image's helper; the next start will", "error", err)
		}
	}()
	pull.Cgroup = func() (cgroup.Placement, error) {
		// A helper is about as heavy as a sandbox, so a caller may have as many.
		release, err := m.images.helpers.Take(owner.UID, cfg.PerCaller.Sandboxes, "sandboxes")
		if err != nil {
			return cgroup.Placement{}, err
		}
		undo.push("count the helper out", func(context.Context) error { release(); return nil })
		placement, remove, err := m.placeHelper(owner.UID, cgroup.Limits{MemoryBytes: unpackerMemory, Pids: unpackerPids})
		if err == nil {
			undo.push("remove the cgroups", func(context.Context) error { remove(); return nil })
		}
		return placement, err
	}
	return m.images.Get(ctx, pull)
}

// unpackerOf is who reads and writes a caller's images.
func unpackerOf(owner caller.Identity) harden.Identity {
	if owner.UID == 0 {
		return harden.Identity{UID: WorkloadID, GID: WorkloadID, RealUID: InitID}
	}
	user := harden.Identity{UID: int(owner.UID), GID: int(owner.GID), RealUID: InitID}
	for _, gid := range owner.Groups {
		user.Groups = append(user.Groups, int(gid))
	}
	return user
}

// openImageSource returns an archive open for reading, or a detached mount of a directory.
func openImageSource(cfg *config.Config, owner caller.Identity, p Pull) (*os.File, error) {
	var source *os.File
	var isDir bool
	if err := owner.WithOpener(cfg.SharedRoots, func(opener *caller.Opener) error {
		for _, g := range p.beside {
			if g.Writable || g.Field == spec.WorkspaceField {
				opener.Distrust(g.info)
			}
		}
		found, info, err := opener.Open(p.Image.Source)
		if err != nil {
			return err
		}
		if isDir = info.IsDir(); isDir {
			source = found
			return nil
		}
		defer found.Close()
		if !info.Mode().IsRegular() {
			return fmt.Errorf("%s is neither a directory nor a regular file", p.Image.Source)
		}
		fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", found.Fd()), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("%s: %w", p.Image.Source, err)
		}
		source = os.NewFile(uintptr(fd), p.Image.Source)
		return nil
	}); err != nil {
		return nil, pathError(p.field+".source", err)
	}
	if !isDir {
		return source, nil
	}
	defer source.Close()
	tree, err := rootfs.Tree(source, false)
	if err != nil || owner.UID != 0 {
		return tree, err
	}
	// The helper is never root, so for root it stands in for the directory's owner.
	var from idmap.IDs
	if owner.IsRoot() {
		if from, err = ownerOf(tree); err != nil {
			return nil, errors.Join(err, tree.Close())
		}
	}
	// Unmapped, it is read as anybody would, and the image's notice says what is missing.
	_ = remap(tree, from, idmap.IDs{UID: WorkloadID, GID: WorkloadID})
	return tree, nil
}

// Images lists the images that viewer may see.
func (m *Manager) Images(viewer caller.Identity) []image.Image {
	return m.images.List(func(owner uint32) bool { return viewer.Admin || owner == viewer.UID })
}

// Prune selects images to remove.
type Prune struct {
	// Images are names, digests or prefixes of digests. None means all.
	Images    []string
	UnusedFor time.Duration
	AllOwners bool
}

// PruneImages removes the selected images that no sandbox uses.
func (m *Manager) PruneImages(viewer caller.Identity, p Prune) ([]image.Image, error) {
	switch {
	case p.AllOwners && !viewer.Admin:
		return nil, errdefs.New(errdefs.PermissionDenied, "all_owners", "only an admin may remove the images of others")
	case p.UnusedFor < 0:
		return nil, errdefs.New(errdefs.InvalidArgument, "unused_for", "%v is negative", p.UnusedFor)
	}
	inScope := func(owner uint32) bool { return p.AllOwners || owner == viewer.UID }
	candidates, named := m.images.List(inScope), map[string]bool{}
	for n, ref := range p.Images {
		field, matches := fmt.Sprintf("images[%d]", n), imageMatcher(ref)
		found := slices.DeleteFunc(slices.Clone(candidates), func(i image.Image) bool { return !matches(i) })
		if len(found) == 0 {
			return nil, errdefs.New(errdefs.ImageUnavailable, field, "there is no image %.200q", ref)
		}
		for _, i := range found {
			if named[i.Digest] = true; i.Leases > 0 {
				return nil, errdefs.New(errdefs.ImageUnavailable, field, "%.200q is in use; tear its sandboxes down first", ref)
			}
		}
	}
	return m.images.Prune(slices.DeleteFunc(candidates, func(i image.Image) bool {
		return len(named) > 0 && !named[i.Digest] || time.Since(i.Used) < p.UnusedFor
	}))
}

func imageMatcher(ref string) func(image.Image) bool {
	// As many digits as supctl shows, so that a short name is not taken for a digest.
	const minDigits = 12
	digits := strings.TrimPrefix(ref, "sha256:")
	if canonical, err := unpack.CanonicalReference(ref); err == nil && !strings.HasPrefix(ref, "/") {
		ref = canonical
	}
	return func(i image.Image) bool {
		return len(digits) >= minDigits && strings.HasPrefix(i.Digest, "sha256:"+digits) ||
			slices.ContainsFunc(i.Names, func(n image.Name) bool { return n.Name == ref })
	}
}
