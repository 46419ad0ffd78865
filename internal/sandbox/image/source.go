package image

import (
	"errors"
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
func openSource(sharedRoots []string, owner caller.Identity, r Request) (*os.File, error) {
	var source *os.File
	var isDir bool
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
		return nil, hostpath.Error(r.Field+".source", err)
	}
	if !isDir {
		return source, nil
	}
	defer source.Close()
	tree, err := detached.Tree(source, false)
	if err != nil || owner.UID != 0 {
		return tree, err
	}
	// The helper is never root, so for root the mount maps the directory's owner to the helper.
	var from idmap.IDs
	if owner.IsRoot() {
		if from, err = ownerOf(tree); err != nil {
			return nil, errors.Join(err, tree.Close())
		}
	}
	// If that fails, only what anybody may read is read, and the image's notice says what is missing.
	_ = remap(tree, from, idmap.IDs{UID: account.WorkloadID, GID: account.WorkloadID})
	return tree, nil
}
