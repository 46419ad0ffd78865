package userenv

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/model/spec"
)

// Installation is what a sandbox needs in order to run some of the caller's programs.
type Installation struct {
	// Programs maps the names to put on the PATH to their files.
	Programs map[string]string
	// Paths are host paths to mount read-only, each at the same path in the sandbox. None lies in
	// another, or in a directory that every sandbox has.
	Paths []string

	env *Env
	// root, unless empty, is where Paths are mounted in an image.
	root string
}

// NewInstallation returns an empty Installation.
func (e *Env) NewInstallation() *Installation {
	return &Installation{Programs: map[string]string{}, env: e}
}

// Add adds the program at path, with its package and its interpreter.
func (in *Installation) Add(ctx context.Context, name, path string) error {
	if _, added := in.Programs[name]; added {
		return nil
	}
	path = realPath(path)
	head := scriptHead(path)
	if wrapped := shimTarget(path, head); wrapped != "" && in.env.Trusted(wrapped) {
		path = realPath(wrapped)
		head = scriptHead(path)
	}
	in.Programs[name] = path
	if err := in.showProgram(path); err != nil {
		return err
	}
	switch interpreter := interpreterOf(head); {
	case interpreter == "", in.root != "" && IsShell(interpreter):
		return nil
	case filepath.IsAbs(interpreter):
		return in.showProgram(interpreter)
	default:
		found, err := in.env.Find(ctx, interpreter)
		if err != nil {
			// No %w: callers must not take a missing interpreter for a missing program.
			return fmt.Errorf("%s needs an interpreter: %s", path, err.Error())
		}
		return in.Add(ctx, interpreter, found)
	}
}

// showProgram adds the files of the program at path. It follows links one at a time, since
// each must resolve inside the sandbox too.
func (in *Installation) showProgram(path string) error {
	if !in.env.Trusted(path) {
		return fmt.Errorf("%s lies in the repository or where the sandbox can write, so it may not choose what is mounted", path)
	}
	for range maxLinks {
		for _, part := range in.partsOf(path) {
			in.Show(part)
		}
		target, err := os.Readlink(path)
		if isLink := err == nil; !isLink {
			break
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		path = target
	}
	return nil
}

// partsOf returns the paths to mount for the program at path: its node_modules tree, or the code
// directories of its installation prefix, or else the file alone. They need not exist. A prefix's
// etc and share are left out, since registry tokens and keyrings are kept there.
func (in *Installation) partsOf(path string) []string {
	// Take the outermost node_modules, since a package's dependencies may have been hoisted there.
	if before, _, found := strings.Cut(path, "/node_modules/"); found {
		return []string{before + "/node_modules"}
	}
	prefix := filepath.Dir(filepath.Dir(path))
	if filepath.Base(filepath.Dir(path)) != "bin" || in.env.HoldsHome(prefix) || filepath.Base(prefix) == ".local" || prefix == "/usr" || prefix == "/usr/local" {
		return []string{path}
	}
	var parts []string
	for _, name := range []string{"bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg"} {
		parts = append(parts, filepath.Join(prefix, name))
	}
	return parts
}

// Show adds a file or directory to Paths, unless it is missing, untrusted or already visible in the
// sandbox.
func (in *Installation) Show(path string) {
	if _, err := os.Stat(path); err != nil || in.Shows(path) || !in.env.Trusted(path) {
		return
	}
	in.Paths = append(slices.DeleteFunc(in.Paths, func(inner string) bool { return spec.Within(path, inner) }), path)
}

// ShowBeside is Show for a path that is relative to the directory of a program that has been added.
func (in *Installation) ShowBeside(program, relative string) {
	in.Show(filepath.Join(filepath.Dir(in.Programs[program]), relative))
}

// Shows reports whether a sandbox with this installation has the host's path.
func (in *Installation) Shows(path string) bool {
	return in.root == "" && spec.InSystemDirs(path) || slices.ContainsFunc(in.Paths, func(dir string) bool { return spec.Within(dir, path) })
}

// scriptHead returns the start of a script, and "" for anything else.
func scriptHead(path string) string {
	const enough = 8 << 10
	// O_NONBLOCK keeps the open from blocking on a FIFO.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	head, _ := io.ReadAll(io.NewSectionReader(file, 0, enough))
	if !strings.HasPrefix(string(head), "#!") {
		return ""
	}
	return string(head)
}

// interpreterOf returns the interpreter in a script's #! line: a path, or a bare name after
// /usr/bin/env. It returns "" if there is none.
func interpreterOf(head string) string {
	line, _, _ := strings.Cut(strings.TrimPrefix(head, "#!"), "\n")
	for _, word := range strings.Fields(line) {
		if filepath.Base(word) != "env" && word[0] != '-' && !strings.Contains(word, "=") {
			return word
		}
	}
	return ""
}

// shimTarget returns the program in node_modules that the shell script at path execs, or "" if the
// script is no such shim. pnpm installs these shims in place of links.
func shimTarget(path, head string) string {
	if !strings.HasSuffix(interpreterOf(head), "sh") {
		return ""
	}
	match := regexp.MustCompile(`(?m)^\s*exec .*"([^"]*/node_modules/[^"]+)" +"\$@"`).FindStringSubmatch(head)
	if match == nil {
		return ""
	}
	wrapped := filepath.Clean(strings.Replace(match[1], "$basedir", filepath.Dir(path), 1))
	if !isProgram(wrapped) {
		return ""
	}
	return wrapped
}
