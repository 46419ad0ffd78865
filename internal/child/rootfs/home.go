package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// fillHome writes an account's files into its new, empty home.
func fillHome(home string, account rootplan.Account) error {
	for name, text := range account.HomeFiles {
		err := errors.Join(os.MkdirAll(path.Join(home, path.Dir(name)), 0o755), os.WriteFile(path.Join(home, name), []byte(text), 0o644))
		for ; err == nil && name != "."; name = path.Dir(name) {
			err = os.Chown(path.Join(home, name), account.UID, account.Groups[0].GID)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// cloneHomeFile returns a detached mount of a new copy of the account's file at target. index is that of its mount.
func cloneHomeFile(account rootplan.Account, target string, index int) (*os.File, error) {
	const dir = rootplan.RunDir + "/home"
	name, text := fmt.Sprint(dir, "/", index), account.HomeFiles[strings.TrimPrefix(target, account.Home+"/")]
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(name, []byte(text), 0o644), os.Chown(name, account.UID, account.Groups[0].GID)); err != nil {
		return nil, err
	}
	return mounts.Clone(unix.AT_FDCWD, name, mounts.Restrictions(true))
}
