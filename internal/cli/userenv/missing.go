package userenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Missing is what a sandbox lacks to run a program that the caller's shell can run.
type Missing struct {
	// Mounts are the host paths that the sandbox would need mounted.
	Mounts []string
	// OnPath are the programs that were looked up in the caller's PATH.
	OnPath []string
}

// MissingFor follows a program through its links and interpreters, and collects the paths
// for which shows is false. It runs nothing. The result is only advice, so the chain may
// start in the workspace, as that of a virtual environment does.
func (e *Env) MissingFor(program string, shows func(path string) bool) (m Missing) {
	for range maxLinks {
		found, err := exec.LookPath(program)
		if err != nil {
			break
		}
		if !strings.Contains(program, "/") {
			m.OnPath = append(m.OnPath, found)
		}
		if !shows(found) {
			for _, part := range e.NewInstallation().partsOf(found) {
				if _, err := os.Stat(part); err == nil && !shows(part) && !slices.Contains(m.Mounts, part) {
					m.Mounts = append(m.Mounts, part)
				}
			}
		}
		if program, err = os.Readlink(found); err != nil {
			program = interpreterOf(scriptHead(found))
		} else if !filepath.IsAbs(program) {
			program = filepath.Join(filepath.Dir(found), program)
		}
	}
	return m
}
