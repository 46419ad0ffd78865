package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// cloneHomeFile returns a detached mount of a new copy of the account's file at target. index is that of its mount.
func cloneHomeFile(account rootplan.Account, target string, index int) (*os.File, error) {
	const dir = rootplan.RunDir + "/home"
	name, text := fmt.Sprint(dir, "/", index), account.HomeFiles[strings.TrimPrefix(target, account.Home+"/")]
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(name, []byte(text), 0o644), os.Chown(name, account.UID, account.Groups[0].GID)); err != nil {
		return nil, err
	}
	return mounts.Clone(unix.AT_FDCWD, name, mounts.Restrictions(true))
}

// addHomeFiles gives a home, which an earlier workload may have written, those of a plan's files that
// it lacks, apart from those that a HomeFile shows. It leaves out one that has something in its way.
func addHomeFiles(home string, plan rootplan.Plan) error {
	root, err := os.OpenRoot(home)
	if err != nil {
		return err
	}
	defer root.Close()
	a := plan.Account
	for name, text := range a.HomeFiles {
		if slices.ContainsFunc(plan.Mounts, func(m rootplan.Mount) bool { return m.Target == a.Home+"/"+name }) {
			continue
		}
		dir := "."
		for part := range strings.SplitSeq(path.Dir(name), "/") {
			if dir = path.Join(dir, part); root.Mkdir(dir, 0o755) == nil {
				err = errors.Join(err, root.Lchown(dir, a.UID, a.Groups[0].GID))
			}
		}
		if file, openErr := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644); openErr == nil {
			_, writeErr := file.WriteString(text)
			err = errors.Join(err, writeErr, file.Chown(a.UID, a.Groups[0].GID), file.Close())
		}
	}
	return err
}
