package sandbox

import (
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/git"
)

// The names in this file have moved to package git. gitStore stands for *git.Store, and
// gitParts for *git.Dirs. Store.Adopt replaces reserve, retire, hasGitRecord and gitDirs.

type gitStore struct{ *git.Store }

type gitParts struct {
	dirs *git.Dirs
	// dir is not empty if the sandbox was adopted with git directories.
	dir      string
	recorded bool
}

// gitDirs completes the adoption that reserve began without the sandbox's owner.
func (s *Sandbox) gitDirs() *git.Dirs {
	if s.git.dir != "" {
		dirs := s.manager.git.Adopt(s.id, s.owner, s.spec.Workspace)
		s.git = gitParts{dirs: dirs, recorded: dirs.HandsBack()}
	}
	return s.git.dirs
}

// reserve returns a path that exists if the sandbox has git directories: "/" if they have a record.
func (g gitStore) reserve(owner uint32, id string, private bool) string {
	var w spec.Workspace
	if private {
		w.Git = spec.GitPrivate
	}
	switch dirs := g.Adopt(id, caller.Identity{UID: owner}, w); {
	case dirs.HandsBack():
		return "/"
	case dirs != nil:
		return "."
	}
	return ""
}

func (gitStore) retire(string)                {}
func (g gitStore) kept(owner uint32) []string { return g.Kept(owner) }
func (g gitStore) close()                     { g.Close() }

func hasGitRecord(reserved string) bool { return reserved == "/" }

func shellWord(word string) string { return git.ShellWord(word) }

func mayHoldCommits(dir string) bool { return git.MayHoldCommits(dir) }
