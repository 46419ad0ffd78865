package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/idmap"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/seccomp"
)

// imageParts are what an image adds to a sandbox.
type imageParts struct {
	// root is nil unless commands are root.
	root   *rootParts
	digest string
}

// imageStore is the Manager's part in images.
type imageStore struct {
	*image.Store
	filters struct{ local, registry, rootInit, rootCommand seccomp.Program }
	blocks  idBlocks
	helpers quota.Counter

	// closing ends the pulls. mu orders it with their start.
	mu      sync.Mutex
	closing context.Context
	close   context.CancelCauseFunc
}

func (m *Manager) openImageStore(stateDir string) error {
	s := &m.images
	s.closing, s.close = context.WithCancelCause(context.Background())
	var errs [5]error
	s.Store, errs[0] = image.Open(filepath.Join(stateDir, "images"), m.log)
	s.filters.local, errs[1] = seccomp.Unpacker(false)
	s.filters.registry, errs[2] = seccomp.Unpacker(true)
	s.filters.rootInit, errs[3] = seccomp.RootInit()
	s.filters.rootCommand, errs[4] = seccomp.RootCommand()
	return errors.Join(errs[:]...)
}

// stopPulls ends every pull and refuses further ones. They count among m.lives.
func (m *Manager) stopPulls() {
	m.images.mu.Lock()
	defer m.images.mu.Unlock()
	m.images.close(errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down"))
}

func (b *builder) prepareImage() error {
	asked := b.spec.Image
	if asked == nil {
		return nil
	}
	if asked.Root {
		if err := b.prepareRoot(); err != nil {
			return err
		}
	}
	// A pull has a time limit of its own.
	b.timeout.Stop()
	lease, err := b.manager.leaseImage(b.ctx, b.cfg, b.owner, Pull{Image: *asked, field: spec.ImageField, beside: b.grants})
	b.timeout.Reset(launchTimeout)
	if err != nil {
		return err
	}
	b.holdImage(lease)
	if lease.Notice != "" {
		b.notice(lease.Notice)
	}
	tree, err := rootfs.TreeAt(lease.Dir, false)
	if err != nil {
		return err
	}
	b.root.Image = &rootplan.Image{Tree: b.forInit.Add(tree), Root: asked.Root}

	user := identityOf(b.root.Account)
	workload := idmap.IDs{UID: user.UID, GID: user.GID}
	stored, err := ownerOf(tree)
	if err != nil || stored == workload {
		return err
	}
	if err := remap(tree, stored, workload); errors.Is(err, unix.EINVAL) {
		return errdefs.New(errdefs.HostUnsupported, spec.ImageField,
			"the image was unpacked for %d:%d, and the filesystem of the supervisor's state directory cannot id-map it for %d:%d", stored.UID, stored.GID, user.UID, user.GID)
	} else if err != nil {
		return err
	}
	return nil
}

func (b *builder) holdImage(lease *image.Lease) {
	b.image.digest = lease.Digest
	b.undo.push("release the image", func(context.Context) error { lease.Release(); return nil })
}

func ownerOf(file *os.File) (idmap.IDs, error) {
	info, err := file.Stat()
	if err != nil {
		return idmap.IDs{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return idmap.IDs{UID: int(stat.Uid), GID: int(stat.Gid)}, nil
}

// remap shows one owner's files in a tree as another's.
func remap(tree *os.File, from, to idmap.IDs) error {
	userns, err := idmap.Single(from, to)
	if err != nil {
		return fmt.Errorf("make a user namespace: %w", err)
	}
	defer userns.Close()
	return rootfs.MapIDs(tree, userns)
}
