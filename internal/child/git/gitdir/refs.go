package gitdir

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// MaxRefBytes bounds a repository's packed refs, or all of its tables.
	MaxRefBytes  = 64 << 20
	maxRefs      = 1 << 20
	maxNameBytes = 1024
	symbolic     = "ref: "
)

var errTooManyRefs = errors.New("it has too many refs")

// Refs maps the names of refs to object ids, or to "ref: NAME". Names and values
// are well formed, so they can be written to files and given to git as they are.
type Refs map[string]string

// rootRefs returns the refs outside refs/ that hold only an id or a name.
// FETCH_HEAD is left out: it has URLs, which may contain tokens.
func rootRefs() []string { return []string{"HEAD", "ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"} }

// operationRefs returns the further refs outside refs/ that git keeps during a merge, a rebase or a bisection.
func operationRefs() []string {
	return []string{"REBASE_HEAD", "AUTO_MERGE", "MERGE_AUTOSTASH", "BISECT_HEAD", "BISECT_EXPECTED_REV"}
}

// ReadRefs reads the refs of one git directory. Like git, it passes over a ref
// that is broken.
func ReadRefs(d Dir, reftable bool) (Refs, error) {
	if reftable {
		refs, err := readTables(d)
		for _, name := range operationRefs() {
			delete(refs, name)
		}
		return refs, err
	}
	// Loose refs first: git pack-refs packs a ref before it removes its file.
	loose, left := Refs{}, maxEntries
	if err := loose.readLoose(d, "refs", &left); err != nil {
		return nil, err
	}
	for _, name := range rootRefs() {
		if text, err := d.Text(name, 2*maxNameBytes); err == nil {
			loose.add(name, text)
		}
	}
	packed, err := d.Optional("packed-refs", MaxRefBytes)
	if err != nil {
		return nil, err
	}
	refs := Unpack(packed)
	maps.Copy(refs, loose)
	return refs, nil
}

// AddWorktreeHeads adds the HEAD of each linked worktree of a git directory, as
// refs/worktrees/NAME/HEAD.
func (r Refs) AddWorktreeHeads(d Dir) error {
	names, err := d.List("worktrees")
	for _, name := range names {
		head := "worktrees/" + name + "/HEAD"
		if text, err := d.Text(head, 2*maxNameBytes); err == nil {
			r.add("refs/"+head, text)
		}
	}
	return err
}

func (r Refs) readLoose(d Dir, dir string, left *int) error {
	names, err := d.List(dir)
	if err != nil {
		return err
	}
	if *left -= len(names); *left < 0 {
		return errTooManyRefs
	}
	for _, name := range names {
		if name = dir + "/" + name; !ValidName(name) {
			continue
		}
		info, err := d.Lstat(name)
		switch {
		case err != nil:
		case info.IsDir():
			err = r.readLoose(d, name, left)
		case info.Mode().IsRegular() && info.Size() <= 2*maxNameBytes:
			var text string
			text, err = d.Text(name, 2*maxNameBytes)
			r.add(name, text)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (r Refs) add(name, value string) {
	value = strings.TrimSpace(value)
	target, isSymbolic := strings.CutPrefix(value, symbolic)
	if ValidName(name) && (isSymbolic && ValidName(target) || gitmsg.IsID(value)) {
		r[name] = value
	}
}

// Unpack parses the text of a packed-refs file.
func Unpack(text string) Refs {
	refs := Refs{}
	for line := range strings.Lines(text) {
		if id, name, ok := strings.Cut(strings.TrimSuffix(line, "\n"), " "); ok {
			refs.add(name, id)
		}
	}
	return refs
}

// Pack returns the refs as the text of a packed-refs file. rest has the symbolic and
// per-worktree refs, which that format cannot hold.
func (r Refs) Pack() (packed string, rest Refs) {
	var text strings.Builder
	text.WriteString("# pack-refs with: sorted \n")
	rest = Refs{}
	for _, name := range slices.Sorted(maps.Keys(r)) {
		if value := r[name]; gitmsg.IsID(value) && !PerWorktree(name) {
			fmt.Fprintf(&text, "%s %s\n", value, name)
		} else {
			rest[name] = value
		}
	}
	return text.String(), rest
}

// WithoutRefs returns the text of a packed-refs file without the refs that drop accepts.
func WithoutRefs(packed string, drop func(name string) bool) string {
	var kept strings.Builder
	dropped := false
	for line := range strings.Lines(packed) {
		// A line with a caret belongs to the tag before it.
		if line[0] != '^' {
			_, name, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
			dropped = line[0] != '#' && drop(name)
		}
		if !dropped {
			kept.WriteString(line)
		}
	}
	return kept.String()
}

// Resolve follows symbolic refs from name. The id is empty on an unborn branch.
func (r Refs) Resolve(name string) (last, id string) {
	const maxDepth = 5
	for range maxDepth {
		target, ok := strings.CutPrefix(r[name], symbolic)
		if !ok {
			return name, r[name]
		}
		name = target
	}
	return name, ""
}

// ValidName reports whether a ref's name passes the rules of git check-ref-format.
func ValidName(name string) bool {
	if !strings.HasPrefix(name, "refs/") {
		return slices.Contains(rootRefs(), name) || slices.Contains(operationRefs(), name)
	}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part[0] == '.' || strings.HasSuffix(part, ".lock") {
			return false
		}
	}
	return len(name) <= maxNameBytes && !strings.HasSuffix(name, ".") &&
		!strings.Contains(name, "..") && !strings.Contains(name, "@{") && !strings.ContainsAny(name, "~^:?*[\\\x7f") &&
		!strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' })
}
