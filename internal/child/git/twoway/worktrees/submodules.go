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

// FollowSubmodules updates the host's core.worktree of each submodule that git mv has moved. set changes
// that setting in a config, and "" removes it.
//
// While the sandbox runs, the setting is only removed: the workload could put a link at the new
// place, and git would check files out wherever that leads. Git works without the setting.
func (s *Set) FollowSubmodules(set func(config, value string) error) error {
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
		switch back, err := filepath.Rel(from, worktree); {
		case err != nil || len(theirs) == 0 || theirs["core.worktree"] == back:
		case s.Link.Ended:
			errs = append(errs, set(dir+"/config", back))
		default:
			errs = append(errs, set(dir+"/config", ""))
		}
	}
	return errors.Join(errs...)
}
