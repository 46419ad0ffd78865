package gitdir

import (
	"fmt"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	maxOperationBytes = 256 << 20
	maxOperationFiles = 1 << 14
)

func operationFiles() []string {
	return []string{
		"MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "SQUASH_MSG",
		"BISECT_START", "BISECT_LOG", "BISECT_TERMS", "BISECT_NAMES", "BISECT_ANCESTORS_OK", "BISECT_FIRST_PARENT",
	}
}

// OperationDirs returns the directories that git keeps during an operation.
func OperationDirs() []string { return []string{"rebase-merge", "rebase-apply", "sequencer"} }

// ReadOperation returns, by their names, the files that git keeps during a merge, rebase, cherry-pick, revert, am or bisection.
func ReadOperation(d Dir, watch *Watch) (map[string]string, error) {
	names := operationFiles()
	for _, dir := range OperationDirs() {
		if !watch.Add(d, dir).Exists() {
			continue
		}
		entries, err := d.List(dir)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			names = append(names, dir+"/"+entry)
		}
	}
	if len(names) > maxOperationFiles {
		return nil, fmt.Errorf("a rebase has more than %d files", maxOperationFiles)
	}
	found, left := map[string]string{}, int64(maxOperationBytes)
	for _, name := range names {
		if stamp := watch.Add(d, name); !stamp.Type().IsRegular() || strings.HasSuffix(name, ".lock") {
			continue
		}
		text, err := d.Text(name, left)
		if gitmsg.IsAbsent(err) {
			return nil, ErrMoved
		} else if err != nil {
			return nil, err
		}
		found[name], left = text, left-int64(len(text))
	}
	return found, nil
}
