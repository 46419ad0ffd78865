package snapshot

import (
	"cmp"
	"context"
	"crypto/sha1" //nolint:gosec // Git names its objects with it.
	"crypto/sha256"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A role says how undoing treats a path.
type role int

const (
	// strict is work: if it has been changed since the run, that is a conflict.
	strict role = iota
	// lenient is what tools rewrite unasked, such as reflogs. If it has been changed since, it is left as it is.
	lenient
	// unmanaged is never compared.
	unmanaged
)

// comparison reads several snapshots of one project so that they can be compared path by path.
// A ref is the same whether it is packed or loose, and an index whether or not git has refreshed it.
type comparison struct {
	*Store
	ctx context.Context
	// lasting has the git directories that all the snapshots have. Any other is just a tree of files.
	lasting map[string]bool
	// elsewhere has the branches that other worktrees have checked out in any of the snapshots.
	elsewhere map[string]bool
	// foreign lists the git directories of the worktrees in omitted directories.
	foreign []string
	// inlined has the contents that are not in the store, such as those of packed refs, by sum.
	inlined map[string]string
}

// A view is a snapshot's entries as a comparison sees them.
type view map[string]*Entry

func (s *Store) compare(ctx context.Context, snapshots ...*Snapshot) *comparison {
	c := &comparison{Store: s, ctx: ctx, lasting: map[string]bool{}, elsewhere: map[string]bool{}, inlined: map[string]string{}}
	for _, gitDir := range snapshots[0].GitDirs {
		c.lasting[gitDir] = !slices.ContainsFunc(snapshots, func(s *Snapshot) bool { return !slices.Contains(s.GitDirs, gitDir) })
	}
	for _, snapshot := range snapshots {
		for _, branch := range snapshot.Elsewhere {
			c.elsewhere[branch] = true
		}
		c.noteOmittedWorktrees(snapshot)
	}
	return c
}

// noteOmittedWorktrees finds the linked worktrees that lie in omitted directories. Their files stay
// as they are, and so must their git directories and branches.
func (c *comparison) noteOmittedWorktrees(s *Snapshot) {
	for _, gitDir := range s.GitDirs {
		if common := commonDir(s, gitDir); common != gitDir {
			for parent := range parents(s.target(gitDir, c.textOf(s.at(join(gitDir, "gitdir"))))) {
				if s.at(parent).omitted() {
					c.foreign = append(c.foreign, gitDir)
					c.elsewhere[join(common, strings.TrimPrefix(c.textOf(s.at(join(gitDir, "HEAD"))), "ref: "))] = true
				}
			}
		}
	}
}

// textOf returns the content of a small file such as a ref, or "" if there is none.
func (c *comparison) textOf(e *Entry) string {
	if e == nil {
		return ""
	}
	text, _ := c.readContent(e) // A packed ref has no copy.
	return strings.TrimSpace(cmp.Or(c.inlined[e.Sum], text))
}

// locate returns the innermost lasting git directory around a path, and the path's name in it.
func (c *comparison) locate(name string) (gitDir, rest string) {
	for parent := range parents(name) {
		if inAll, isGitDir := c.lasting[parent]; inAll {
			return parent, name[len(parent)+1:]
		} else if isGitDir {
			break
		}
	}
	return "", ""
}

// roleOf returns the role of a path, at which one of the snapshots has e.
func (c *comparison) roleOf(e *Entry) role {
	gitDir, rest := c.locate(e.Path)
	first, _, _ := strings.Cut(rest, "/")
	ref := strings.TrimPrefix(rest, "logs/")
	switch {
	case slices.ContainsFunc(c.foreign, func(dir string) bool { return within(dir, e.Path) }):
		return unmanaged
	case gitDir == "" && e.Ignored:
		return lenient
	case gitDir == "":
		return strict
	case e.IsDir() && (first == "refs" || first == "logs" || rest == "worktrees" || e.omitted()),
		first == "objects" && rest != "objects/info/alternates" && (e.IsDir() || strings.Count(rest, "/") > 1),
		rest == "packed-refs", rest == "info/refs", strings.HasPrefix(rest, "sharedindex."),
		strings.HasPrefix(ref, "refs/cordon/"), strings.HasPrefix(ref, "refs/cordon-pins/"), strings.HasPrefix(ref, "refs/prefetch/"),
		c.elsewhere[join(gitDir, ref)]:
		return unmanaged
	case ref == "refs/stash":
		return strict
	case strings.HasPrefix(rest, "refs/remotes/"):
		return lenient
	case slices.Contains([]string{"HEAD", "index", "refs", "reftable", "rebase-merge", "rebase-apply", "sequencer", "modules", "worktrees",
		"MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_START", "BISECT_LOG"}, first):
		return strict
	}
	return lenient
}

// view returns a snapshot's entries with each packed ref as a file, and without those that are unmanaged.
func (c *comparison) view(s *Snapshot) (view, error) {
	v := maps.Clone(view(s.byPath))
	for gitDir, inAll := range c.lasting {
		file := s.at(join(gitDir, "packed-refs"))
		if !inAll || file == nil {
			continue
		}
		text, err := c.readContent(file)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(text) {
			value, ref, ok := packedRef(line)
			if name := join(gitDir, ref); ok && (v[name] == nil || v[name].IsDir()) {
				v[name] = new(c.inline(*file, value+"\n"))
				v[name].Path = name
			}
		}
	}
	maps.DeleteFunc(v, func(name string, e *Entry) bool {
		// The main worktree's reflog is not a linked one's business.
		return c.roleOf(e) == unmanaged || s.Outside != s.OwnGitDir && name == s.Outside+"/logs/HEAD"
	})
	return v, nil
}

// inline returns e with another content, which is held in memory.
func (c *comparison) inline(e Entry, text string) Entry {
	e.Stamp.Size = int64(len(text))
	e.Sum, _ = sumOf(io.Discard, strings.NewReader(text), e.Stamp.Size, sha1.Size) // The size is right.
	c.inlined[e.Sum] = text
	return e
}

// packedRef parses a line of packed-refs. It refuses a name that would lead out of refs/.
func packedRef(line string) (value, ref string, ok bool) {
	value, ref, _ = strings.Cut(strings.TrimSuffix(line, "\n"), " ")
	return value, ref, strings.HasPrefix(ref, "refs/") && path.Clean(ref) == ref && !strings.Contains(ref, "\x00")
}

// equivalent reports whether two snapshots' entries for one path mean the same.
func (c *comparison) equivalent(a, b *Entry, inA, inB *Snapshot) bool {
	if same(a, b) || !a.is(unix.S_IFREG) || !b.is(unix.S_IFREG) || a.omitted() || b.omitted() {
		return same(a, b)
	}
	gitDir, rest := c.locate(a.Path)
	if gitDir == "" && path.Base(a.Path) == "index" && slices.Contains(inA.GitDirs, path.Dir(a.Path)) && slices.Contains(inB.GitDirs, path.Dir(a.Path)) {
		gitDir, rest = path.Dir(a.Path), "index"
	}
	// Git makes its files anew, with whatever umask it has.
	if gitDir != "" && a.Sum == b.Sum && !strings.HasPrefix(rest, "hooks/") {
		return true
	}
	if rest != "index" {
		return false
	}
	first, firstErr := c.indexOf(inA, gitDir)
	second, secondErr := c.indexOf(inB, gitDir)
	return firstErr == nil && secondErr == nil && first == second
}

// indexOf lists the entries of a git directory's index.
func (c *comparison) indexOf(s *Snapshot, gitDir string) (string, error) {
	files := map[string]*Entry{}
	for i, e := range s.Entries {
		if name, ok := beneath(gitDir, e.Path); ok && isIndexFile(name) && !strings.Contains(name, "/") {
			files[name] = &s.Entries[i]
		}
	}
	common, length := commonDir(s, gitDir), sha1.Size
	if config, _ := c.readContent(s.at(join(common, "config"))); lastValue(config, "extensions.objectformat") == "sha256" {
		length = sha256.Size
	}
	return c.listIndex(c.ctx, length, files, c.objectDirs(s.Root, common, s.hasAllObjects(common)))
}

// commonDir returns the git directory that has the objects and branches of gitDir.
func commonDir(s *Snapshot, gitDir string) string {
	if s.at(join(gitDir, "commondir")) != nil {
		return path.Dir(path.Dir(gitDir))
	}
	return gitDir
}

// hasAllObjects reports whether each object file of a git directory was saved.
func (s *Snapshot) hasAllObjects(gitDir string) bool {
	objects := join(gitDir, "objects")
	return !slices.ContainsFunc(s.Entries, func(e Entry) bool { return e.Omitted != Saved && within(objects, e.Path) })
}
