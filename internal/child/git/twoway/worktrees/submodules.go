package worktrees

import (
	"errors"
	"path"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
)

// MovableKind maps the git directory of each submodule that the workload can move, as a path in the
// workspace's git directory, to the submodule's number among the sandbox's repositories.
const MovableKind record.Kind = "movable"

// FollowSubmodules records on the host the place of each submodule that git mv has moved.
// set replaces core.worktree in a config with gitmsg.WorktreeKey.
func (s *Set) FollowSubmodules(set func(config, place string) error) error {
	if !s.canShare() {
		return nil
	}
	var errs []error
	for dir, number := range s.State.Of(MovableKind) {
		s.Watch.Add(s.Link.Dirs, number+"/config")
		mine, _ := gitdir.ReadConfig(s.Link.Dirs, number+"/config") // The submodule's own round reports an error.
		from := path.Join(s.Link.Host.GitDir, dir)
		worktree := gitdir.Resolve(from, mine["core.worktree"])
		if place, inside := strings.CutPrefix(worktree, s.Link.Host.Worktree+"/"); !inside || !s.pointsTo(place, dir) {
			continue
		}
		theirs, _ := gitdir.ReadConfig(s.Host.Common, dir+"/config") // As above.
		if back, err := filepath.Rel(from, worktree); err == nil && len(theirs) > 0 && theirs.Worktree() != back {
			errs = append(errs, set(dir+"/config", back))
		}
	}
	return errors.Join(errs...)
}
