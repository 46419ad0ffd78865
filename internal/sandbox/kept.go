package sandbox

import (
	"io/fs"
	"os"
	"path/filepath"
)

// KeptCommits returns the ids of the sandboxes that may have commits waiting in a
// state directory which no supervisor is using.
func KeptCommits(stateDir string) (ids []string) {
	places, _ := fs.Glob(os.DirFS(stateDir), "git/*/*") // fails only for a bad pattern
	for _, place := range places {
		if hasGitRecord(filepath.Join(stateDir, place)) {
			ids = append(ids, filepath.Base(place))
		}
	}
	return ids
}
