package program

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/passwd"
)

// maxAccountFile bounds the sandbox's /etc/passwd and /etc/group.
const maxAccountFile = 4 << 20

// LookUpUser finds the user that a program names in the sandbox's own files, and gives the program
// that user's HOME and USER unless it has its own. A relative working directory starts at that home.
// It returns nil if the program names no user.
func LookUpUser(program *initmsg.Program, hasUsers bool) (*passwd.Identity, error) {
	if program.User == "" {
		return nil, nil //nolint:nilnil // The command is the sandbox's own user.
	}
	if !hasUsers {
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
	}
	for _, variable := range [][2]string{{"HOME=", id.Home}, {"USER=", id.Name}} {
		if variable[1] != "" && !slices.ContainsFunc(program.Env, func(v string) bool { return strings.HasPrefix(v, variable[0]) }) {
			program.Env = append(program.Env, variable[0]+variable[1])
		}
	}
	program.Dir = within(path.Join("/", id.Home), program.Dir)
	return &id, nil
}

// readAccountFile reads a file that the workload may have replaced by anything. An absent one is empty.
func readAccountFile(name string) (string, error) {
	const flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
	fd, err := unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_NO_MAGICLINKS})
	if errors.Is(err, unix.ENOSYS) {
		// This is gVisor, where the reader holds no file of the host's.
		fd, err = unix.Open(name, flags, 0)
	}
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
