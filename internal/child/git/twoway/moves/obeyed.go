package moves

import (
	"iter"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/model/obeyed"
)

// Obeyed returns those of a worktree's paths that the guard would hold. top is the worktree on the
// host, and held has the patterns and host paths that are added to the built-in list.
func Obeyed(top string, held, names iter.Seq[string]) (found []string) {
	rules := obeyed.New()
	for pattern := range held {
		if name, inside := strings.CutPrefix(pattern, top+"/"); inside && !strings.Contains("/"+name, "/.git/") {
			rules.Hold(obeyed.Literal(name))
		} else if !path.IsAbs(pattern) {
			rules.Hold(pattern)
		}
	}
	start := rules.Start(top, true)
	for name := range names {
		state := start
		for part := range strings.SplitSeq(name, "/") {
			state = rules.Step(state, part)
		}
		if state.Holds() || state.Leads() {
			found = append(found, name)
		}
	}
	return found
}
