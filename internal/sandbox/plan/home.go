package plan

import (
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// RefuseHome fails if a workspace is the root directory, a home directory, or one above
// that. It goes by the open directory, whatever its name. It runs with owner's rights, as
// within Request.WithOpener.
func RefuseHome(owner caller.Identity, sp *spec.Spec, workspace *os.File) error {
	info, err := workspace.Stat()
	if err != nil {
		return err
	}
	source := sp.Workspace.Source
	if isFileAt("/", info) {
		return fmt.Errorf("%s is the root directory, with every home and credential in it; name a project's directory, or mount it on purpose with %w",
			source, advice.New(advice.AddMount, "an entry in `mounts`", advice.Values{"source": source, "target": "/host"}))
	}
	refuse := func(home, what, otherwise string) error {
		if !path.IsAbs(home) || !holdsDir(workspace, info, home) {
			return nil
		}
		if isFileAt(home, info) {
			what = "is " + what
		} else {
			what = fmt.Sprintf("holds %s, %s", home, what)
		}
		return fmt.Errorf("%s %s, where keys and logins are kept; %s, or mount it on purpose with %w",
			source, what, otherwise, advice.New(advice.AddMount, "a writable entry in `mounts`", advice.Values{"source": source}))
	}
	for _, uid := range usersOf(owner, sp, info) {
		if account, err := user.LookupId(fmt.Sprint(uid)); err == nil {
			if err := refuse(account.HomeDir, "the home directory of "+account.Username, "name a project's directory"); err != nil {
				return err
			}
		}
	}
	return refuse(owner.Env["HOME"], "your home directory by $HOME", "name a project's directory, set HOME to one outside it")
}

// usersOf returns those whose homes a workspace must not hold. Root's workload runs as
// somebody else, who under sudo is the person at the keyboard.
func usersOf(owner caller.Identity, sp *spec.Spec, workspace fs.FileInfo) []uint32 {
	uids := []uint32{owner.UID}
	if owner.IsRoot() {
		uids = append(uids, workspace.Sys().(*syscall.Stat_t).Uid)
		if sp.User != nil {
			uids = append(uids, sp.User.UID)
		}
	}
	return slices.Compact(uids)
}

// holdsDir reports whether name leads to dir, or to a directory beneath it.
func holdsDir(dir *os.File, info fs.FileInfo, name string) bool {
	resolved, err := filepath.EvalSymlinks(name)
	if err != nil {
		return false // There is nothing there that the workload could read.
	}
	for _, name := range slices.Compact([]string{resolved, path.Clean(name)}) {
		for at := name; at != "/"; at = path.Dir(at) {
			// A home that is mounted from /data/ann has /home above it, and yet /data holds it.
			if isFileAt(at, info) || leadsTo(dir, strings.TrimPrefix(name[len(path.Dir(at)):], "/"), resolved) {
				return true
			}
		}
	}
	return false
}

// leadsTo reports whether name in dir, through no link, is the file at target.
func leadsTo(dir *os.File, name, target string) bool {
	fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_BENEATH})
	if err != nil {
		return false
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	info, err := file.Stat()
	return err == nil && isFileAt(target, info)
}

func isFileAt(name string, info fs.FileInfo) bool {
	other, err := os.Stat(name)
	return err == nil && os.SameFile(info, other)
}
