package gitdir

import (
	"path"
	"slices"
	"strconv"
	"strings"
)

const maxAttributeBytes = 4 << 20

// Filters says which filter the attributes give each path of a worktree.
type Filters struct {
	tree     Dir
	worktree string
	foldCase bool
	// macros maps the macros that set or unset a filter to its name.
	macros map[string]string
	// info overrides the rules of every directory.
	info []filterRule
	// byDir has all the other rules that apply in a directory, the weakest first.
	byDir map[string][]filterRule
}

type filterRule struct {
	matches func(name string) bool
	filter  string
}

// Filters reads the attributes of the worktree at a path in tree. outer is the
// text of the system's attributes file, followed by the user's.
func (r *Repository) Filters(tree Dir, worktree, outer string) *Filters {
	f := &Filters{tree: tree, worktree: worktree, foldCase: r.Config.Bool("core.ignorecase"), macros: map[string]string{}}
	// Git too carries on without an attributes file that it cannot read.
	top, _ := tree.Optional(path.Join(worktree, ".gitattributes"), maxAttributeBytes)
	info, _ := r.Common.Optional("info/attributes", maxAttributeBytes)
	for line := range strings.Lines(outer + "\n" + top + "\n" + info) {
		pattern, attributes := cutPattern(line)
		if name, isMacro := strings.CutPrefix(pattern, "[attr]"); isMacro {
			if filter, ok := f.filterIn(attributes); ok {
				f.macros[name] = filter
			}
		}
	}
	f.info, f.byDir = f.parse(".", info), map[string][]filterRule{".": f.parse(".", outer+"\n"+top)}
	return f
}

// Of returns the filter of a clean path within the worktree, or "".
func (f *Filters) Of(name string) string {
	for _, rules := range [][]filterRule{f.info, f.rulesIn(path.Dir(name))} {
		for _, rule := range slices.Backward(rules) {
			if rule.matches(name) {
				return rule.filter
			}
		}
	}
	return ""
}

func (f *Filters) rulesIn(dir string) []filterRule {
	rules, known := f.byDir[dir]
	if !known {
		text, _ := f.tree.Optional(path.Join(f.worktree, dir, ".gitattributes"), maxAttributeBytes)
		rules = append(slices.Clip(f.rulesIn(path.Dir(dir))), f.parse(dir, text)...)
		f.byDir[dir] = rules
	}
	return rules
}

// parse returns the rules about filters in the attributes file of dir.
func (f *Filters) parse(dir, text string) (rules []filterRule) {
	prefix := ""
	if dir != "." {
		prefix = EscapeGlob(dir) + "/"
	}
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		pattern, attributes := cutPattern(line)
		filter, ok := f.filterIn(attributes)
		if !ok || strings.HasPrefix(pattern, "[attr]") || strings.HasPrefix(pattern, "!") {
			continue
		}
		if !strings.Contains(pattern, "/") {
			pattern = "**/" + pattern
		}
		rules = append(rules, filterRule{Glob(prefix+strings.TrimPrefix(pattern, "/"), f.foldCase), filter})
	}
	return rules
}

// filterIn returns the filter that a line's attributes name, and whether they say anything of one.
func (f *Filters) filterIn(attributes []string) (filter string, ok bool) {
	for _, attribute := range slices.Backward(attributes) {
		if name, value, _ := strings.Cut(strings.TrimLeft(attribute, "-!"), "="); name == "filter" {
			return value, true
		}
		if filter, ok := f.macros[attribute]; ok {
			return filter, true
		}
	}
	return "", false
}

func cutPattern(line string) (pattern string, attributes []string) {
	line = strings.TrimSpace(line)
	if line == "" || line[0] == '#' {
		return "", nil
	}
	if quoted, err := strconv.QuotedPrefix(line); err == nil && line[0] == '"' {
		pattern, _ = strconv.Unquote(quoted)
		return pattern, strings.Fields(line[len(quoted):])
	}
	fields := strings.Fields(line)
	return fields[0], fields[1:]
}
