// Package project finds the project that an agent works on, and keeps the settings that the user
// has saved for it. It runs with the user's rights.
package project

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// The labels of an agent's sandbox and volumes.
const (
	// Label holds the project's directory.
	Label = "cordon.project"
	// AgentLabel holds the name of the agent's profile.
	AgentLabel = "cordon.agent"
)

// SharedFile is the spec file at the top of a project, which is read without being named.
const SharedFile = ".cordon.yaml"

// Project is a directory that agents work in.
type Project struct {
	// Root is the project's absolute path, with no link in it.
	Root string
}

// At returns the project whose top is dir.
func At(dir string) (Project, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	return Project{Root: dir}, err
}

// Around returns the nearest git repository that holds dir, or else dir itself. A repository that
// holds the home directory does not count, since many people keep that in git.
func Around(dir string) (Project, error) {
	p, err := At(dir)
	if err != nil {
		return p, err
	}
	env := userenv.New(os.Environ())
	for at := p.Root; !env.HoldsHome(at); at = filepath.Dir(at) {
		if _, err := os.Lstat(filepath.Join(at, ".git")); err == nil {
			return Project{Root: at}, nil
		}
	}
	return p, nil
}

// Key returns the name under which the project's files and volumes are kept: the start of its
// directory's name, and a hash of its path. It has at most 33 characters, all fit for a volume's name.
func (p Project) Key() string {
	const maxName = 16
	name := strings.Trim(regexp.MustCompile(`[^A-Za-z0-9]+`).ReplaceAllString(filepath.Base(p.Root), "-"), "-")
	sum := sha256.Sum256([]byte(p.Root))
	return strings.TrimPrefix(fmt.Sprintf("%.*s-%x", maxName, name, sum[:8]), "-")
}
