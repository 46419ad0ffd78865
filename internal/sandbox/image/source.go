package image

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
)

// openSource returns an archive open for reading, or a detached mount of a directory.
func openSource(sharedRoots []string, owner caller.Identity, r Request) (source *os.File, isDir bool, err error) {
	if err := owner.WithOpener(sharedRoots, func(opener *caller.Opener) error {
		for _, dir := range r.Distrusted {
			opener.Distrust(dir)
		}
		found, info, err := opener.Open(r.Image.Source)
		if err != nil {
			return err
		}
		if isDir = info.IsDir(); isDir {
			source = found
			return nil
		}
		defer found.Close()
		if !info.Mode().IsRegular() {
			return fmt.Errorf("%s is neither a directory nor a regular file", r.Image.Source)
		}
		fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", found.Fd()), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("%s: %w", r.Image.Source, err)
		}
		source = os.NewFile(uintptr(fd), r.Image.Source)
		return nil
	}); err != nil {
		return nil, false, hostpath.Error(r.Field+".source", err)
	}
	if isDir {
		defer source.Close()
		tree, err := detached.Tree(source, false)
		return tree, true, err
	}
	return source, false, nil
}

// letRootRead lets the helper, which is never root, read a directory for a caller of uid 0.
func (p *pull) letRootRead(owner caller.Identity, tree *os.File) error {
	var from idmap.IDs
	if owner.IsRoot() {
		mapsIDs, err := p.store.canMapIDs()
		if mapsIDs {
			p.job.Capabilities = readerCapabilities
			return nil
		}
		if err == nil {
			from, err = ownerOf(tree)
		}
		if err != nil {
			return err
		}
	}
	// If that fails, only what anybody may read is read, and the image's notice says what is missing.
	if userns, err := idmap.Single(from, idmap.IDs{UID: account.WorkloadID, GID: account.WorkloadID}); err == nil {
		_ = detached.MapIDs(tree, userns)
		return userns.Close()
	}
	return nil
}
