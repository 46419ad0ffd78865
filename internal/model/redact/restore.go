package redact

import (
	"slices"
	"strings"
)

// Restore puts the secrets of original back into an edited copy that shows placeholders. A line
// becomes the line of original that has the same text around its placeholders; repeated lines pair
// up in order. Any other line stays as it is.
//
// It does not judge where a line now stands: the caller decides whether the result may be used.
func Restore(edited, original string) string {
	if !strings.Contains(edited, Placeholder) {
		return edited
	}
	r := newRestorer(original, len(edited))
	var out strings.Builder
	for line := range strings.Lines(edited) {
		body := withoutEnding(line)
		if strings.Contains(body, Placeholder) {
			out.WriteString(r.restore(body))
			line = line[len(body):]
		}
		out.WriteString(line)
	}
	return out.String()
}

func withoutEnding(line string) string { return strings.TrimRight(line, "\r\n") }

type restorer struct {
	lines []string
	used  []bool
	// sorted has the indexes of lines in the order of their text.
	sorted []int
	// candidates has, for a line with placeholders, the indexes of the lines that it may stand for.
	candidates map[string][]int
	// effort is how many more bytes a search may compare, which keeps a hostile text from taking long.
	effort int
}

func newRestorer(original string, editedBytes int) *restorer {
	r := &restorer{candidates: map[string][]int{}, effort: 1<<20 + 64*(len(original)+editedBytes)}
	for line := range strings.Lines(original) {
		r.sorted = append(r.sorted, len(r.lines))
		r.lines = append(r.lines, withoutEnding(line))
	}
	r.used = make([]bool, len(r.lines))
	slices.SortFunc(r.sorted, func(a, b int) int { return strings.Compare(r.lines[a], r.lines[b]) })
	// A line exactly as GitConfig redacted it needs no search, which could match a similar
	// line that has no secret.
	i := 0
	for line := range strings.Lines(GitConfig(original)) {
		if strings.Contains(line, Placeholder) {
			r.candidates[withoutEnding(line)] = append(r.candidates[withoutEnding(line)], i)
		}
		i++
	}
	return r
}

func (r *restorer) restore(line string) string {
	list, ok := r.candidates[line]
	if !ok {
		list = r.search(strings.Split(line, Placeholder))
	}
	for len(list) > 0 && r.used[list[0]] {
		list = list[1:]
	}
	if r.candidates[line] = list; len(list) == 0 {
		return line
	}
	r.used[list[0]] = true
	return r.lines[list[0]]
}

// search returns the indexes of the lines that consist of parts with something between them.
func (r *restorer) search(parts []string) []int {
	first, _ := slices.BinarySearchFunc(r.sorted, parts[0], func(i int, prefix string) int { return strings.Compare(r.lines[i], prefix) })
	var list []int
	for _, i := range r.sorted[first:] {
		if r.effort -= len(r.lines[i]) + 1; r.effort < 0 || !strings.HasPrefix(r.lines[i], parts[0]) {
			break
		}
		if matches(r.lines[i][len(parts[0]):], parts[1:]) {
			list = append(list, i)
		}
	}
	slices.Sort(list)
	return list
}

// matches reports whether text is each of parts in turn, with at least a byte before each.
func matches(text string, parts []string) bool {
	last := len(parts) - 1
	text, ok := strings.CutSuffix(text, parts[last])
	for _, part := range parts[:last] {
		if !ok || text == "" {
			return false
		}
		_, text, ok = strings.Cut(text[1:], part)
	}
	return ok && text != ""
}
