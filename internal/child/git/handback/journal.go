package handback

import (
	"path"

	"github.com/cordon/cordon/internal/model/journal"
)

// Record notes in the sandbox's journal, if it has one, who has changed some parts of the repository.
// worktree names one of its linked worktrees, or is "" for the job's own.
func (j Job) Record(kind journal.Kind, worktree string, names ...string) {
	file, gitDir := j.Files.Get(j.Journal), j.Host.GitDir
	if file == nil {
		return
	}
	if info, err := file.Stat(); err != nil || info.Size() > 2*journal.MaxBytes {
		return
	}
	if worktree != "" {
		gitDir = path.Join(gitDir, "worktrees", worktree)
	}
	_, _ = file.Write(journal.GitRecord(kind, gitDir, names...).Append(nil)) // The guard's next write fails too.
}
