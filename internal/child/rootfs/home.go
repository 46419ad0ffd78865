package rootfs

import (
	"errors"
	"os"
	"path"

	"github.com/cordon/cordon/internal/model/rootplan"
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
