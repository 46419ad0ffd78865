// Package userdir finds the directories in which supctl keeps a user's undo points and worktrees.
// It runs with the user's rights.
package userdir

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// State returns the real path of a directory beneath the user's ~/.local/state/cordon, which need not exist.
func State(env *userenv.Env, name string) (string, error) {
	return find(env, "XDG_STATE_HOME", ".local/state", name)
}

// Data is State for ~/.local/share/cordon.
func Data(env *userenv.Env, name string) (string, error) {
	return find(env, "XDG_DATA_HOME", ".local/share", name)
}

// find fails if a workload or another user could write to the directory.
func find(env *userenv.Env, variable, inHome, name string) (string, error) {
	base := env.Dir(variable, inHome)
	if base == "" {
		return "", fmt.Errorf("neither HOME nor %s is an absolute path", variable)
	}
	dir := filepath.Join(base, "cordon", name)
	if !env.Trusted(dir) {
		return "", fmt.Errorf("%s %w; set %s to a directory outside it", dir, userenv.ErrUntrusted, variable)
	}
	dir, _ = userenv.FollowLinks("/", dir)
	// Under sudo -E, the nearest directory that exists is another user's.
	at := dir
	info, err := os.Stat(at)
	for ; err != nil && at != "/"; info, err = os.Stat(at) {
		at = filepath.Dir(at)
	}
	if err != nil {
		return "", err
	}
	if owner := int(info.Sys().(*syscall.Stat_t).Uid); owner != os.Geteuid() && (owner != 0 || at == dir) || at == dir && info.Mode()&0o022 != 0 {
		return "", fmt.Errorf("another user can write %s; set %s to a directory of your own", at, variable)
	}
	return dir, nil
}
