// Package userenv is the caller's own environment, with the repository left out:
// its variables, the programs on its PATH, and where those are installed.
//
// It runs in the client, with the user's rights and outside any sandbox. Whatever
// lies in a repository may have been written by a stranger or an earlier workload,
// so nothing there is run, read as configuration, or allowed to choose a mount.
package userenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// maxLinks is the kernel's own bound on the links in one path.
	maxLinks = 40
	// commandTimeout bounds one run of a tool by Output.
	commandTimeout = time.Minute
)

// ErrUntrusted is the error for a file that a repository or a workload could have written.
var ErrUntrusted = errors.New("lies in the repository or where the sandbox can write")

// Env is a caller's environment. It does not change once made.
type Env struct {
	vars      map[string]string
	untrusted []string
}

// New returns an environment of the given K=V variables. The untrusted directories are
// marked as such, and so are the git repositories around them and around the working
// directory.
func New(environ []string, untrusted ...string) *Env {
	e := &Env{vars: map[string]string{}}
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		e.vars[name] = value
	}
	for _, dir := range untrusted {
		dir, err := filepath.Abs(dir)
		if err == nil {
			dir, err = filepath.EvalSymlinks(dir)
		}
		if err == nil {
			e.untrusted = append(e.untrusted, dir)
			e.distrustRepository(dir)
		}
	}
	if cwd, err := filepath.Abs("."); err == nil {
		e.distrustRepository(realPath(cwd))
	}
	return e
}

// distrustRepository marks each git repository around dir as untrusted. It stops below the home
// directory, which many people keep in git.
func (e *Env) distrustRepository(dir string) {
	for ; !e.HoldsHome(dir); dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			e.untrusted = append(e.untrusted, dir)
		}
	}
}

// HoldsHome reports whether dir is /, the home directory or one of its ancestors.
func (e *Env) HoldsHome(dir string) bool {
	return dir == "/" || e.Home() != "" && spec.Within(realPath(dir), realPath(e.Home()))
}

func realPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

// With returns a copy with some variables replaced.
func (e *Env) With(changes map[string]string) *Env {
	changed := &Env{maps.Clone(e.vars), e.untrusted}
	maps.Copy(changed.vars, changes)
	return changed
}

// Get returns a variable, or "".
func (e *Env) Get(name string) string { return e.vars[name] }

// Home returns the home directory, or "".
func (e *Env) Home() string { return e.vars["HOME"] }

// Dir returns the variable's value if that is an absolute path, or else inHome joined to the home
// directory. With neither it returns "".
func (e *Env) Dir(variable, inHome string) string {
	switch {
	case filepath.IsAbs(e.vars[variable]):
		return e.vars[variable]
	case filepath.IsAbs(e.Home()):
		return filepath.Join(e.Home(), inHome)
	}
	return ""
}

// Trusted reports whether path is absolute, and is reached without entering an
// untrusted directory, by any of the links on the way. It need not exist.
func (e *Env) Trusted(path string) bool {
	at, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(at, rest[0])
		if slices.ContainsFunc(e.untrusted, func(dir string) bool { return spec.Within(dir, next) }) {
			return false
		}
		rest = rest[1:]
		target, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		if links++; links > maxLinks {
			return false
		}
		if filepath.IsAbs(target) {
			at = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return filepath.IsAbs(path)
}

// ForTools returns the environment for running the caller's tools: a copy without the PATH entries
// and the variables that lead into an untrusted directory.
func (e *Env) ForTools() *Env {
	// A script that npm runs has the repository's .npmrc in its variables.
	underNpm := e.vars["npm_lifecycle_event"] != ""
	clean := e.With(nil)
	maps.DeleteFunc(clean.vars, func(name, value string) bool {
		words := strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune(`:=, "'`, r) })
		return underNpm && strings.HasPrefix(name, "npm_") ||
			slices.ContainsFunc(append(words, value), func(word string) bool { return filepath.IsAbs(word) && !e.Trusted(word) })
	})
	path := slices.DeleteFunc(filepath.SplitList(e.vars["PATH"]), func(dir string) bool { return !e.Trusted(dir) })
	clean.vars["PATH"] = strings.Join(path, ":")
	return clean
}

// All returns every variable.
func (e *Env) All() map[string]string { return maps.Clone(e.vars) }

// Output runs a program in /, where no project's files apply, and returns its trimmed stdout. It
// refuses an untrusted program or interpreter. Its error leaves out the program's output, which may
// quote a line with a token.
func (e *Env) Output(ctx context.Context, program string, args ...string) (string, error) {
	out, err := e.Answer(ctx, "", program, args...)
	if err != nil {
		return "", err
	}
	return out, nil
}

// Answer is Output with input on the program's stdin. It returns the stdout of a program that fails too.
func (e *Env) Answer(ctx context.Context, input, program string, args ...string) (string, error) {
	for at, depth := program, 0; at != "" && depth < maxLinks; at, depth = e.Interpreter(at), depth+1 {
		if !e.Trusted(at) {
			return "", fmt.Errorf("%s would run %s, which %w", program, at, ErrUntrusted)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.WaitDelay = "/", time.Second
	if input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	for name, value := range e.ForTools().vars {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	out, err := cmd.Output()
	if err != nil {
		err = &CommandError{append([]string{program}, args...), err}
	}
	return string(bytes.TrimSpace(out)), err
}

// CommandError is the failure of a program that Output ran.
type CommandError struct {
	// Command is what the user can run to see the cause.
	Command []string
	Err     error
}

func (e *CommandError) Error() string {
	return fmt.Sprintf("`%s`, run in /: %v; run it there to see why", strings.Join(e.Command, " "), e.Err)
}

func (e *CommandError) Unwrap() error { return e.Err }
