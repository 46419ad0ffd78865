package gitdir

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"strings"
)

// Repository is a git repository as one of its worktrees sees it.
type Repository struct {
	// Own has the worktree's HEAD and index, and Common what all worktrees
	// share. They differ only for a linked worktree.
	Own, Common Dir
	Config      Config
}

// Load reads a repository's config, and refuses a format that it does not know.
func Load(own, common Dir) (*Repository, error) {
	if !own.Has("HEAD") {
		return nil, errors.New("it has no HEAD")
	}
	if info, err := common.Lstat("objects"); err != nil || !info.IsDir() {
		return nil, errors.New("its objects are missing, or are behind a symbolic link")
	}
	config, err := ReadConfig(common, "config")
	if err == nil {
		err = checkFormat(config)
	}
	if err != nil {
		return nil, err
	}
	if config.Bool("extensions.worktreeconfig") {
		local, err := ReadConfig(own, "config.worktree")
		if err != nil {
			return nil, err
		}
		maps.DeleteFunc(local, func(key, _ string) bool { return strings.HasPrefix(key, "extensions.") })
		maps.Copy(config, local)
	}
	return &Repository{Own: own, Common: common, Config: config}, nil
}

func checkFormat(config Config) error {
	version := config["core.repositoryformatversion"]
	if version != "" && version != "0" && version != "1" {
		return fmt.Errorf("its format version is %.20q", version)
	}
	for key, value := range config {
		extension, ok := strings.CutPrefix(key, "extensions.")
		if !ok {
			continue
		}
		switch extension {
		case "objectformat":
			ok = value == "sha1" || value == "sha256"
		case "refstorage":
			ok = value == "files" || value == "reftable"
		case "noop", "noop-v1", "partialclone", "preciousobjects", "relativeworktrees", "submodulepathconfig", "worktreeconfig":
		default:
			// Git too ignores unknown extensions before version 1.
			ok = version != "1"
		}
		if !ok {
			return fmt.Errorf("it needs %.60q, which is not supported", key)
		}
	}
	return nil
}

// SHA256 reports whether objects are named by SHA-256 and not by SHA-1.
func (r *Repository) SHA256() bool { return r.Config["extensions.objectformat"] == "sha256" }

// Reftable reports whether refs are stored in tables and not in files.
func (r *Repository) Reftable() bool { return r.Config["extensions.refstorage"] == "reftable" }

// Partial reports whether objects may be missing because a remote has promised them.
func (r *Repository) Partial() bool {
	for remote := range r.Config.Subsections("remote", "promisor") {
		if r.Config.Bool("remote." + remote + ".promisor") {
			return true
		}
	}
	return r.Config["extensions.partialclone"] != ""
}

// Format returns the settings that say how a repository's objects are stored.
func (r *Repository) Format() Config {
	config := Config{"core.repositoryformatversion": "0"}
	if r.SHA256() {
		config["extensions.objectformat"] = "sha256"
	}
	if r.Partial() {
		// There is no such remote, but with one named, a missing object is no corruption.
		config["extensions.partialclone"] = "unavailable"
	}
	if len(config) > 1 {
		config["core.repositoryformatversion"] = "1"
	}
	return config
}

// Refs returns the refs as this worktree sees them.
func (r *Repository) Refs() (Refs, error) {
	refs, err := ReadRefs(r.Common, r.Reftable())
	if err == nil && r.Own != r.Common {
		var own Refs
		own, err = ReadRefs(r.Own, r.Reftable())
		maps.DeleteFunc(refs, func(name, _ string) bool { return PerWorktree(name) })
		maps.Copy(refs, own)
	}
	if err == nil && refs["HEAD"] == "" {
		err = errors.New("its HEAD names no branch and no commit")
	}
	return refs, err
}

// Resolve returns the path that text names, where git has written text into a file in dir.
func Resolve(dir, text string) string {
	if text = strings.TrimRight(text, "\r\n"); path.IsAbs(text) {
		return path.Clean(text)
	}
	return path.Join(dir, text)
}

// PerWorktree reports whether each worktree has a ref of that name of its own.
func PerWorktree(name string) bool {
	rest, shared := strings.CutPrefix(name, "refs/")
	kind, _, _ := strings.Cut(rest, "/")
	return !shared || kind == "bisect" || kind == "worktree" || kind == "rewritten"
}
