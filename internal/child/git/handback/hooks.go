package handback

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

// hooks returns the names of the first hooks in the sandbox's git directory.
// They only lead to a notice, so a directory that cannot be read counts as empty.
func (w *sandboxRepo) hooks() (names []string) {
	const maxEntries, maxLFSHookBytes = 256, 1024
	entries, _ := w.Peek("hooks", maxEntries)
	for _, entry := range entries {
		name := entry.Name()
		text, err := w.Text("hooks/"+name, maxLFSHookBytes)
		// Git and git-lfs write files here unasked, and an empty file may be a mount point.
		isFromLFS := strings.HasSuffix(text, "\ngit lfs "+name+" \"$@\"\n")
		if !strings.HasSuffix(name, ".sample") && !isFromLFS && (err != nil || text != "") {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names[:min(len(names), gitmsg.MaxListedHooks)]
}
