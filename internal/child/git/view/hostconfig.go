package view

import (
	"errors"
	"os"
	"os/user"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// maxIncludeDepth is git's own limit on nested includes.
	maxIncludeDepth = 10
	// maxHostFiles bounds the files that one launch asks for, and maxIncludes the
	// includes that are followed for one repository.
	maxHostFiles = 256
	maxIncludes  = 256
	maxConfig    = 4 << 20
)

// expand replaces ~ or ~user at the start of a path. It returns "" if it cannot.
func (p *preparer) expand(name string) string {
	first, rest, _ := strings.Cut(name, "/")
	account, ok := strings.CutPrefix(first, "~")
	if !ok {
		return name
	}
	if account == "" {
		return p.Env.InHome(rest)
	}
	u, err := user.Lookup(account)
	if err != nil {
		return ""
	}
	return gitconfig.Env{"HOME": u.HomeDir}.InHome(rest)
}

// hostFile is one of the host's files of git settings. Its text is empty if it could not be read.
type hostFile struct {
	// name is the path as requested, and path has its links resolved if the file was read.
	name, path string
	text       string
}

// file reads one of the host's files with the caller's rights. usual marks one of git's default
// paths, which gets no notice if it is outside the operator's shared roots.
func (p *preparer) file(name string, usual bool) *hostFile {
	name = path.Clean(name)
	if known := p.files[name]; known != nil {
		return known
	}
	file := &hostFile{name: name, path: name}
	answer, err := gitmsg.Opened{}, errors.New("there are too many such files")
	if len(p.files) < maxHostFiles {
		p.files[name] = file
		answer, _, err = p.ask(gitmsg.Open{Path: name, Read: true})
	}
	if err == nil {
		file.path, file.text = answer.Path, string(answer.Content)
	} else if !answer.Missing && name != os.DevNull && (!answer.Unshared || !usual) {
		p.notice("a file of your git settings does not apply in the sandbox: %v", err)
	}
	return file
}

// isExposed reports whether any workload may have written a file: the file is in a writable
// grant, or in a worktree, since worktrees are what workloads are given. A home directory
// that is kept in git does not count.
func (p *preparer) isExposed(file *hostFile) bool {
	for _, name := range []string{file.name, file.path} {
		if p.isWritable(name) {
			return true
		}
		for dir := path.Dir(name); dir != "/" && !spec.Within(dir, path.Clean(p.Env["HOME"])); dir = path.Dir(dir) {
			if _, err := os.Lstat(dir + "/.git"); err == nil {
				return true
			}
		}
	}
	return false
}

// origin describes the file that a setting is in.
type origin struct {
	// trusted says that no workload can have written the file, local that the file is part of
	// the repository's config, and visible that git in the sandbox reads the file too.
	trusted, local, visible bool
}

type setting struct {
	gitconfig.Setting
	origin
	// file is the name by which git has opened the config.
	file string
}

// hostConfig is the config that the host's git has in one repository, in git's order.
type hostConfig []setting

// last returns the setting that is in force for a key.
func (c hostConfig) last(key string) (setting, bool) {
	for _, s := range slices.Backward(c) {
		if s.Key == key {
			return s, true
		}
	}
	return setting{}, false
}

// configReader gathers a hostConfig.
type configReader struct {
	*preparer
	// gitDirs are the names of the repository's git directory.
	gitDirs []string
	source  *source

	found    hostConfig
	includes int
}

// readConfig returns the config that applies in a worktree. If s is nil, it returns the
// config that a new repository there would have.
func (p *preparer) readConfig(worktree string, s *source, uncovered bool) hostConfig {
	c := configReader{preparer: p, source: s}
	if s != nil {
		c.gitDirs = []string{s.own.path}
	}
	if p.Path != "" && (s == nil || !s.pointer) {
		c.gitDirs = []string{path.Join(p.Path, worktree, ".git"), path.Join(p.Source, worktree, ".git")}
	}
	for _, name := range p.Env.ConfigFiles() {
		file := p.file(name, true)
		c.add(file, origin{trusted: true, visible: name == gitconfig.SystemFile && !p.Image}, 0)
	}
	if s == nil {
		return c.found
	}
	addLocal := func(dir hostDir, name string) {
		text, _ := dir.Optional(name, maxConfig) // It has just been loaded.
		name = path.Join(dir.path, name)
		c.add(&hostFile{name, name, text}, origin{local: true, visible: uncovered}, 0)
	}
	addLocal(s.common, "config")
	if s.Config.Bool("extensions.worktreeconfig") {
		addLocal(s.own, "config.worktree")
	}
	return c.found
}

// add appends the settings of a file, with those that it includes in their places.
func (c *configReader) add(file *hostFile, from origin, depth int) {
	settings, err := gitconfig.Parse(file.text)
	if err != nil {
		c.notice("a file of your git settings does not apply in the sandbox: %s: %v", file.name, err)
	}
	from.trusted = from.trusted && len(settings) > 0 && !c.isExposed(file)
	for _, s := range settings {
		c.found = append(c.found, setting{s, from, file.name})
		name := c.expand(s.Value)
		if name == "" || !c.isInclude(s.Key, file) {
			continue
		}
		if c.includes++; c.includes > maxIncludes || depth == maxIncludeDepth {
			c.notice("%s includes too many files, or itself", file.name)
			continue
		}
		included, inner := c.file(gitdir.Resolve(path.Dir(file.name), name), false), from
		inner.visible = from.visible && s.Value[0] != '~' && (spec.Within("/etc", included.path) || c.InSandbox(included.path) != "")
		c.add(included, inner, depth+1)
	}
}

// isInclude reports whether a key in a file is an include whose condition holds.
func (c *configReader) isInclude(key string, file *hostFile) bool {
	condition, isConditional := strings.CutPrefix(key, "includeif.")
	condition, isPath := strings.CutSuffix(condition, ".path")
	if !isConditional || !isPath {
		return key == "include.path"
	}
	kind, pattern, _ := strings.Cut(condition, ":")
	if strings.HasSuffix(pattern, "/") && kind != "hasconfig" {
		pattern += "**"
	}
	switch {
	case kind == "gitdir" || kind == "gitdir/i":
		// In these patterns, git resolves the links in the paths of the home directory and of the config file.
		if home, err := filepath.EvalSymlinks(c.Env["HOME"]); err == nil && strings.HasPrefix(pattern, "~/") {
			pattern = home + pattern[1:]
		} else if rest, ok := strings.CutPrefix(pattern, "./"); ok {
			pattern = gitdir.EscapeGlob(path.Dir(file.path)) + "/" + rest
		} else if pattern = c.expand(pattern); !path.IsAbs(pattern) {
			pattern = "**/" + pattern
		}
		return slices.ContainsFunc(c.gitDirs, gitdir.Glob(pattern, kind == "gitdir/i"))
	case c.source == nil:
	case kind == "onbranch":
		refs, _ := c.source.Refs() // Without them, it is on no branch.
		current, _ := refs.Resolve("HEAD")
		branch, ok := strings.CutPrefix(current, "refs/heads/")
		return ok && gitdir.Glob(pattern, false)(branch)
	case kind == "hasconfig":
		pattern, ok := strings.CutPrefix(pattern, "remote.*.url:")
		for _, url := range c.source.Config.Subsections("remote", "url") {
			if ok && gitdir.Glob(pattern, false)(url) {
				return true
			}
		}
	}
	return false
}
