package yamlfile

import (
	"strings"

	"go.yaml.in/yaml/v3"
)

// UnknownKey returns the error for a key that is not one of known. It names the
// nearest known key, or all of them if none is near.
func UnknownKey(key *yaml.Node, known []string) error {
	if near := Nearest(key.Value, known); near != "" {
		return Errorf(key, "unknown key %.60q; did you mean %q?", key.Value, near)
	}
	return Errorf(key, "unknown key %.60q; the keys here are %s", key.Value, strings.Join(known, ", "))
}

// Nearest returns the known word of which word is most likely a misspelling, or "".
func Nearest(word string, known []string) string {
	fold := strings.NewReplacer("_", "", "-", "", " ", "")
	word = fold.Replace(strings.ToLower(word))
	best, least := "", 0
	for _, candidate := range known {
		folded := fold.Replace(strings.ToLower(candidate))
		d := distance(word, folded)
		partOf := len(word) >= 3 && (strings.Contains(folded, word) || strings.HasPrefix(word, folded))
		if (d <= max(1, len(folded)/3) || partOf) && (best == "" || d < least) {
			best, least = candidate, d
		}
	}
	return best
}

// distance counts the insertions, deletions, changes and swaps of neighbours
// that turn a into b.
func distance(a, b string) int {
	before, last, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range last {
		last[j] = j
	}
	for i := 1; i <= len(a); i++ {
		row[0] = i
		for j := 1; j <= len(b); j++ {
			change := last[j-1]
			if a[i-1] != b[j-1] {
				change++
			}
			row[j] = min(change, last[j]+1, row[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				row[j] = min(row[j], before[j-2]+1)
			}
		}
		before, last, row = last, row, before
	}
	return last[len(b)]
}
