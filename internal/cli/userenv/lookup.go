package userenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// ErrNotInstalled is the error for a program that is not on the PATH.
var ErrNotInstalled = errors.New("is not on your PATH")

// Find returns the program that the caller's shell would run outside the repository. For a version
// manager's shim, it returns the program that the shim runs. The directories in first are searched
// before the PATH.
func (e *Env) Find(ctx context.Context, name string, first ...string) (string, error) {
	path, err := e.lookPath(name, first...)
	if err != nil {
		return "", err
	}
	manager, root := managerOf(path)
	if manager == "" {
		return path, nil
	}
	program, err := e.lookPath(manager, filepath.Dir(path), filepath.Join(root, "bin"))
	if err != nil {
		return "", fmt.Errorf("%s is a shim, but %s, which knows what it runs, is not on your PATH", path, manager)
	}
	behind, err := e.With(map[string]string{"RUSTUP_AUTO_INSTALL": "0"}).Output(ctx, program, "which", name)
	if err == nil && (!isProgram(behind) || !e.Trusted(behind)) {
		err = fmt.Errorf("%s says that %s is %.200q, which is no program outside the repository", manager, name, behind)
	}
	return behind, err
}

func (e *Env) lookPath(name string, first ...string) (string, error) {
	passedOver := ""
	for _, dir := range slices.Concat(first, filepath.SplitList(e.vars["PATH"])) {
		switch path := filepath.Join(dir, name); {
		case !isProgram(path):
		case e.Trusted(path):
			return path, nil
		case passedOver == "":
			passedOver = fmt.Sprintf("; %s does not count, since it lies in the repository or where the sandbox can write", path)
		}
	}
	return "", fmt.Errorf("%s %w%s", name, ErrNotInstalled, passedOver)
}

// Interpreter returns the program that Output would run a script with, trusted or
// not. It returns "" for anything but a script.
func (e *Env) Interpreter(script string) string {
	name := interpreterOf(scriptHead(script))
	if name == "" || filepath.IsAbs(name) {
		return name
	}
	for _, dir := range filepath.SplitList(e.ForTools().vars["PATH"]) {
		if path := filepath.Join(dir, name); isProgram(path) {
			return path
		}
	}
	return ""
}

func isProgram(path string) bool {
	_, err := exec.LookPath(path)
	return err == nil && strings.Contains(path, "/")
}

// managerOf returns the name and root directory of the version manager whose shim is at path, or ""
// if path is no shim. Each such manager answers `which NAME`.
func managerOf(path string) (manager, root string) {
	dir := filepath.Dir(path)
	root = filepath.Dir(dir)
	switch target := filepath.Base(realPath(path)); {
	case target == "volta-shim":
		return "volta", root
	case filepath.Base(dir) == "shims":
		return strings.TrimPrefix(filepath.Base(root), "."), root
	case filepath.Base(path) != "rustup" && sameFile(path, filepath.Join(dir, "rustup")):
		return "rustup", root
	}
	return "", ""
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
