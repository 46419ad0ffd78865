package pid1

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/setgroups"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/passwd"
)

// maxAccountFile bounds the sandbox's /etc/passwd and /etc/group.
const maxAccountFile = 4 << 20

// lookUpUser finds the user that a program names in the sandbox's own files, and gives the program
// that user's HOME and USER unless it has its own. It returns nil if the program names none.
func (ns *userNamespace) lookUpUser(program *initmsg.Program) (*passwd.Identity, error) {
	if program.User == "" {
		return nil, nil //nolint:nilnil // The command is the sandbox's own user.
	}
	if ns == nil {
		return nil, errors.New("the sandbox has no other users")
	}
	users, usersErr := readAccountFile("/etc/passwd")
	groups, groupsErr := readAccountFile("/etc/group")
	if err := errors.Join(usersErr, groupsErr); err != nil {
		return nil, err
	}
	id, err := passwd.Resolve(program.User, users, groups)
	switch {
	case err != nil:
		return nil, err
	case max(id.UID, slices.Max(id.Groups)) >= account.BlockSize:
		return nil, fmt.Errorf("the sandbox's ids end at %d", account.BlockSize-1)
	case len(id.Groups) > setgroups.MaxGroups:
		return nil, fmt.Errorf("it has %d groups; at most %d", len(id.Groups), setgroups.MaxGroups)
	}
	for _, variable := range [][2]string{{"HOME=", id.Home}, {"USER=", id.Name}} {
		if variable[1] != "" && !slices.ContainsFunc(program.Env, func(v string) bool { return strings.HasPrefix(v, variable[0]) }) {
			program.Env = append(program.Env, variable[0]+variable[1])
		}
	}
	return &id, nil
}

// readAccountFile reads a file that the workload may have replaced by anything. An absent one is empty.
func readAccountFile(name string) (string, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS})
	if errors.Is(err, unix.ENOENT) {
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxAccountFile {
		return "", errors.Join(err, fmt.Errorf("%s is not a regular file of at most %d bytes", name, maxAccountFile))
	}
	// Init's own files in /proc have the size 0.
	text, err := io.ReadAll(io.LimitReader(file, info.Size()))
	return string(text), err
}

// becomeUser adds the calls by which a command goes from root to another user. It gives that user
// the command's pipes or terminal, so that it can open /dev/stderr.
func (ns *userNamespace) becomeUser(script *script, id *passwd.Identity, streams []*os.File) {
	if id == nil {
		return
	}
	const keep = ^uintptr(0)
	for fd, stream := range streams {
		var stat unix.Stat_t
		if unix.Fstat(int(stream.Fd()), &stat) == nil && int(stat.Uid) == ns.root.UID {
			script.add("give the user its streams", unix.SYS_FCHOWN, uintptr(fd), uintptr(id.UID), keep)
		}
	}
	script.add("setresgid", unix.SYS_SETRESGID, uintptr(id.GID), uintptr(id.GID), uintptr(id.GID))
	script.add("setresuid", unix.SYS_SETRESUID, uintptr(id.UID), uintptr(id.UID), uintptr(id.UID))
}

// signal sends a signal to a process group, whichever of the namespace's users its members are.
func (ns *userNamespace) signal(group int, sig unix.Signal) {
	script, err := newScript(0)
	if err != nil {
		return
	}
	defer script.free()
	ns.enter(script)
	setCapabilities(script, 1<<unix.CAP_KILL)
	script.add("kill", unix.SYS_KILL, uintptr(-group), uintptr(sig))
	script.add("exit", unix.SYS_EXIT_GROUP, 0)
	// Waiting for the child keeps signals in their order. SIGKILL does not depend on the fork: it goes through the cgroup.
	_, _ = script.fork(cloneArgs{flags: unix.CLONE_VFORK}, -1)
}
