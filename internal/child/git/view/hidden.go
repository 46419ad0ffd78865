package view

import (
	"io"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	excludeFile = "info/exclude"
	sparseFile  = "info/sparse-checkout"
	// maxPatternBytes bounds excludeFile and sparseFile when patterns are added to them.
	maxPatternBytes = 16 << 20
)

// ignoreHidden makes git ignore the Hidden paths of a worktree. An untracked path is excluded.
// A tracked path is put outside a sparse checkout: with its skip-worktree bit alone, git
// would refuse to check out a commit in which the file differs.
func (p *preparer) ignoreHidden(worktree string, s *source, taken *snapshot) error {
	var hidden []string
	for _, name := range p.Hidden {
		if worktree != "." {
			var inside bool
			if name, inside = strings.CutPrefix(name, worktree+"/"); !inside {
				continue
			}
		}
		if !within(".git", name) {
			hidden = append(hidden, name)
		}
	}
	if len(hidden) == 0 {
		return nil
	}
	taken.edited, taken.hidden = map[string]string{}, hidden
	if err := taken.addPatterns(excludeFile, "", hidden); err != nil {
		return err
	}
	index, err := s.Index()
	if err != nil {
		return err
	}
	isSparse := s.Config.Bool("core.sparsecheckout") && s.Own.Has(sparseFile)
	var tracked bool
	var skipped []string
	for i := range index.Entries {
		entry := &index.Entries[i]
		switch {
		case entry.Merged() && !entry.Submodule() && slices.ContainsFunc(hidden, func(name string) bool { return spec.Within(name, entry.Path) }):
			entry.Skip()
			tracked = true
		case entry.Skipped() && !isSparse:
			// The user has set this bit, and a sparse checkout would clear it.
			skipped = append(skipped, entry.Path)
		}
	}
	if tracked {
		taken.edited["index"] = string(index.Encode())
	} else if !slices.ContainsFunc(hidden, func(name string) bool { return p.mayBeIncluded(worktree, name) }) {
		return nil
	}
	if !isSparse {
		taken.edited[sparseFile] = "/*\n"
	}
	// Cone mode cannot leave out a file, and its patterns mean the same without it.
	taken.config = gitdir.Config{
		"core.sparsecheckout": "true", "core.sparsecheckoutcone": "false", "index.sparse": "false", "sparse.expectfilesoutsideofpatterns": "true",
	}
	return taken.addPatterns(sparseFile, "!", slices.Concat(hidden, skipped))
}

// mayBeIncluded reports whether a .gitignore may have a "!" pattern for a path, which would
// win over the exclude file. Git adds nothing outside a sparse checkout, ignored or not.
func (p *preparer) mayBeIncluded(worktree, name string) bool {
	for dir := name; dir != "."; {
		dir = path.Dir(dir)
		text, _ := p.workspace.Optional(path.Join(worktree, dir, ".gitignore"), gitmsg.MaxFileBytes)
		for line := range strings.Lines(text) {
			if pattern, ok := strings.CutPrefix(strings.TrimSpace(line), "!"); ok && !strings.HasSuffix(pattern, "/") {
				if matches, _ := path.Match(path.Base(pattern), path.Base(name)); matches {
					return true
				}
			}
		}
	}
	return false
}

// addPatterns adds a pattern for each of names, and all beneath it, to one of the snapshot's files.
func (t *snapshot) addPatterns(file, prefix string, names []string) error {
	var text strings.Builder
	if edited, ok := t.edited[file]; ok {
		text.WriteString(edited)
	} else if original := t.file(file); original != nil {
		if _, err := io.Copy(&text, io.NewSectionReader(original, 0, maxPatternBytes)); err != nil {
			return err
		}
		text.WriteString("\n")
	}
	// A pattern cannot hold the end of a line, and loses a space at its end.
	escape := strings.NewReplacer("\n", "?", "\r", "?", " ", `\ `)
	for _, name := range names {
		pattern := prefix + path.Join("/", escape.Replace(gitdir.EscapeGlob(name)))
		// A sparse checkout goes by the deepest match, which could be an earlier pattern.
		text.WriteString(pattern + "\n" + pattern + "/**\n")
	}
	t.edited[file] = text.String()
	return nil
}
