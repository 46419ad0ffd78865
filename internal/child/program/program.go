// Package program finds a command's program and user, and words the reasons why it cannot start. It runs in
// a sandbox's first process, and so imports only the standard library and x/sys.
package program

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// Failed returns the error for a command that could not start, through no fault of its program.
func Failed(format string, args ...any) *initmsg.StartError {
	return failed(initmsg.CodeFailed, format, args...)
}

// ForkError explains a failed fork.
func ForkError(err error) *initmsg.StartError {
	if errors.Is(err, unix.EAGAIN) {
		return Failed("cannot fork: the sandbox is at its limit of processes")
	}
	return Failed("cannot fork: %v", err)
}

// ChdirError explains why dir cannot be the working directory.
func ChdirError(dir string, err error) *initmsg.StartError {
	if errors.Is(err, unix.ENOENT) {
		return Failed("working directory %q: %v; create it first, or mount it if it is the host's", dir, err)
	}
	return Failed("working directory %q: %v", dir, err)
}

// ExecError explains a failed exec of file, in the working directory dir.
func ExecError(dir, file string, err error) *initmsg.StartError {
	if !errors.Is(err, unix.ENOENT) {
		return failed(initmsg.CodeNotExecutable, "%q: %v", file, err)
	}
	return failed(initmsg.CodeNotFound, "%q: %s", file, whatIsMissing(within(dir, file)))
}

// whatIsMissing explains an ENOENT from exec: the program, the target of its link, or its
// interpreter is absent.
func whatIsMissing(program string) string {
	if _, err := os.Stat(program); err != nil {
		if target, err := os.Readlink(program); err == nil {
			return fmt.Sprintf("it is a link to %q, which is not in the sandbox", target)
		}
		return "no such file in the sandbox"
	}
	// The kernel reads at most 256 bytes of a script's #! line.
	var head [256]byte
	n := 0
	if fd, err := unix.Open(program, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0); err == nil {
		n, _ = unix.Pread(fd, head[:], 0)
		_ = unix.Close(fd)
	}
	line, isScript := strings.CutPrefix(string(head[:max(n, 0)]), "#!")
	if words := strings.FieldsFunc(line, func(r rune) bool { return r == ' ' || r == '\t' || r == '\n' }); isScript && len(words) > 0 {
		return fmt.Sprintf("its interpreter is not in the sandbox: %q", words[0])
	}
	return "its interpreter is not in the sandbox"
}

// LookPath finds a program as a shell would, in the command's own PATH. hasUsers says that the
// command may have rights that init lacks, so that only its exec can tell what it may run.
func LookPath(program *initmsg.Program, hasUsers bool) (string, *initmsg.StartError) {
	name := string(program.Argv[0])
	if strings.Contains(name, "/") {
		return name, nil
	}
	var search, notExecutable, unseen string
	for _, variable := range program.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			search = value
		}
	}
	for dir := range strings.SplitSeq(search, ":") {
		file := within(program.Dir, path.Join(dir, name))
		var stat unix.Stat_t
		err := unix.Stat(file, &stat)
		if hasUsers && unseen == "" && errors.Is(err, unix.EACCES) {
			unseen = file
		}
		if err != nil || stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			continue
		}
		if hasUsers && stat.Mode&0o111 != 0 || unix.Faccessat2(unix.AT_FDCWD, file, unix.X_OK, unix.AT_EACCESS) == nil {
			return file, nil
		}
		notExecutable = file
	}
	if unseen != "" {
		return unseen, nil
	}
	if notExecutable != "" {
		return "", failed(initmsg.CodeNotExecutable, "%q: %v", notExecutable, unix.EACCES)
	}
	return "", failed(initmsg.CodeNotFound, "%q: not found in the sandbox's PATH", name)
}

func within(dir, file string) string {
	if path.IsAbs(file) {
		return file
	}
	return dir + "/" + file
}

func failed(code int, format string, args ...any) *initmsg.StartError {
	return &initmsg.StartError{Code: code, Message: initmsg.Shorten(fmt.Sprintf(format, args...))}
}
