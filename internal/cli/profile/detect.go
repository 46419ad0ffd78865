package profile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// Auto is the name that lets the workspace's files choose.
const Auto = "auto"

// match is a profile with the workspace's files that its detect patterns match.
type match struct {
	name  string
	files []string
}

func (m match) String() string { return fmt.Sprintf("%s (%s)", m.name, strings.Join(m.files, ", ")) }

// choose replaces Auto among the names: with the agent that has the most of its
// files in dir, unless one is named, and with every other profile that has any.
// Only the names of dir's files are looked at.
func (c *Catalog) choose(ctx context.Context, env *userenv.Env, names []string, dir string) (chosen []string, notices []string, err error) {
	chosen = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name == Auto })
	if len(chosen) == len(names) {
		return names, nil, nil
	}
	if dir == "" {
		return nil, nil, errors.New("--profile auto looks at the workspace's files; give --workspace")
	}
	hasAgent, err := c.bringsAgent(chosen...)
	if err != nil {
		return nil, nil, err
	}
	var agents, picked []match
	for _, name := range c.Names() {
		p, err := c.Get(name)
		if err != nil {
			return nil, nil, err
		}
		m := p.detect(dir)
		if m.files == nil {
			continue
		}
		switch isAgent, err := c.bringsAgent(name); {
		case err != nil:
			return nil, nil, err
		case isAgent:
			agents = append(agents, m)
		case p.isMissing(ctx, env):
			notices = append(notices, fmt.Sprintf("auto leaves out %v: %s is not on your PATH", m, p.Binary))
		default:
			picked = append(picked, m)
		}
	}
	if !hasAgent && agents != nil {
		most := len(slices.MaxFunc(agents, func(a, b match) int { return len(a.files) - len(b.files) }).files)
		agents = slices.DeleteFunc(agents, func(m match) bool { return len(m.files) < most })
		if len(agents) > 1 {
			return nil, nil, fmt.Errorf("--profile auto: a tie between %s; name one, as in --profile %s", list(agents, " and "), agents[0].name)
		}
		picked = append(agents, picked...)
	}
	if picked == nil && len(chosen) == 0 {
		return nil, notices, fmt.Errorf("--profile auto: no profile matches the files in %s; name one of those in `supctl profile ls`", dir)
	}
	for _, m := range picked {
		chosen = append(chosen, m.name)
	}
	if picked != nil {
		notices = append(notices, "auto chose "+list(picked, ", "))
	}
	return chosen, notices, nil
}

func (c *Catalog) bringsAgent(names ...string) (bool, error) {
	profiles, err := c.Expand(names...)
	return slices.ContainsFunc(profiles, func(p *Profile) bool { return p.Kind() == "agent" }), err
}

func (p *Profile) detect(dir string) match {
	m := match{name: p.Name}
	for _, pattern := range p.Detect {
		// Parse has checked the pattern.
		if found, _ := fs.Glob(os.DirFS(dir), path.Clean(pattern)); found != nil {
			m.files = append(m.files, found[0])
		}
	}
	return m
}

func (p *Profile) isMissing(ctx context.Context, env *userenv.Env) bool {
	if p.Binary == "" {
		return false
	}
	_, err := env.Find(ctx, p.Binary)
	return err != nil
}

func list(matches []match, separator string) string {
	texts := make([]string, len(matches))
	for i, m := range matches {
		texts[i] = m.String()
	}
	return strings.Join(texts, separator)
}

// The bounds of the search for a workspace's toolchains, which is on the path of each start.
const (
	maxSearchDepth = 4
	maxSearchDirs  = 400
)

// toolchainsOf returns the toolchains that have a file in dir, or among names. A profile that
// cannot be read is passed over.
func (c *Catalog) toolchainsOf(dir string, names map[string]bool) (found []*Profile) {
	for _, name := range c.Names() {
		// Parsing every agent's profile would add milliseconds to each start.
		if text, _, _ := c.read(name); !bytes.Contains(text, []byte("toolchain")) {
			continue
		}
		p, err := c.Get(name)
		if err != nil || p.Toolchain == "" {
			continue
		}
		if p.detect(dir).files != nil || slices.ContainsFunc(p.Detect, func(pattern string) bool { return matchesAny(pattern, names) }) {
			found = append(found, p)
		}
	}
	return found
}

func matchesAny(pattern string, names map[string]bool) bool {
	if !strings.ContainsAny(pattern, `*?[\`) {
		return names[pattern]
	}
	start := pattern[:strings.IndexAny(pattern, `*?[\`)]
	for name := range names {
		if strings.HasPrefix(name, start) && matchesPattern([]string{pattern}, name) {
			return true
		}
	}
	return false
}

// fileNames returns the names of the files in the directories nearest to top. It follows no link, and
// leaves out hidden directories and those that hold others' code.
func fileNames(top string) map[string]bool {
	skipped := []string{"node_modules", "vendor", "third_party", "testdata", "target", "dist", "build", "venv", "site-packages"}
	names, level, left := map[string]bool{}, []string{top}, maxSearchDirs
	for range maxSearchDepth + 1 {
		level = level[:min(len(level), left)]
		left -= len(level)
		var next []string
		entries := make([][]os.DirEntry, len(level))
		var readers errgroup.Group
		readers.SetLimit(runtime.GOMAXPROCS(0))
		for i, dir := range level {
			readers.Go(func() error { entries[i] = entriesOf(dir); return nil })
		}
		_ = readers.Wait() // None fails.
		for i, dir := range level {
			for _, entry := range entries[i] {
				if name := entry.Name(); !entry.IsDir() {
					names[name] = true
				} else if name[0] != '.' && !slices.Contains(skipped, name) {
					next = append(next, path.Join(dir, name))
				}
			}
		}
		slices.Sort(next)
		level = next
	}
	return names
}

// entriesOf is os.ReadDir without the sorting, and with no entries for a directory that cannot be read.
func entriesOf(name string) []os.DirEntry {
	dir, err := os.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer dir.Close()
	entries, _ := dir.ReadDir(-1)
	return entries
}
