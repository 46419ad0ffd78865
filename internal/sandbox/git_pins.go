package sandbox

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/process/caller"
)

const (
	gitOwnerName    = "owner.json"
	gitOwnerVersion = 1
)

// gitOwner lies beside a gitRecord. It lets the next supervisor tidy the host's
// repositories with the owner's rights, before the owner has called.
type gitOwner struct {
	Version int      `json:"version"`
	UID     uint32   `json:"uid"`
	GID     uint32   `json:"gid"`
	Groups  []uint32 `json:"groups,omitempty"`
	Admin   bool     `json:"admin,omitempty"`
}

// pinGit is the launch step that keeps the host's git from pruning what the
// sandbox's commits will be built on. finishGit undoes it.
func (b *builder) pinGit() error {
	if !b.git.recorded {
		return nil
	}
	text, err := json.Marshal(gitOwner{gitOwnerVersion, b.owner.UID, b.owner.GID, b.owner.Groups, b.owner.Admin})
	if err == nil {
		// Not synced: if it is lost, the owner's export or discard still tidies.
		err = os.WriteFile(filepath.Join(b.git.dir, gitOwnerName), text, 0o600)
	}
	if err != nil {
		return err
	}
	if _, err := b.manager.runGit(b.ctx, b.owner, b.git.dir, gitview.Pin, false); err != nil {
		b.notice(fmt.Sprintf("do not prune the repository while the sandbox runs, since its commits could not be pinned (%v)", err))
	}
	return nil
}

// unpinGit removes the pins of an ended sandbox whose work is not wanted. A repository
// that is out of reach does not stand in the way of that, and gets a notice.
func (m *Manager) unpinGit(ctx context.Context, owner caller.Identity, dir string) GitExport {
	export, err := m.runGit(ctx, owner, dir, gitview.Discard, true)
	if err != nil {
		export.Notices = append(export.Notices, pinsNotice(gitview.Task{SandboxID: export.SandboxID}, err))
	}
	return export
}

func pinsNotice(task gitview.Task, cause error) string {
	return fmt.Sprintf("the sandbox's pins could not be removed (%v); if the repository still exists, run "+
		"`git for-each-ref --format='delete %%(refname)' %s | git update-ref --stdin` in it", cause, task.PinPrefix())
}

// tidyGit clears up after the helpers that died with the last supervisor, and removes
// the pins of lost sandboxes that have nothing to hand back. It works in the background.
func (m *Manager) tidyGit() {
	names, _ := fs.Glob(os.DirFS(m.git.dir), "*/*/"+gitOwnerName) // fails only for a bad pattern
	m.lives.Go(func() {
		for _, name := range names {
			dir := filepath.Join(m.git.dir, filepath.Dir(name))
			if err := m.tidyGitOf(dir); err != nil && m.git.open.Err() == nil {
				m.log.Warn("cannot tidy a sandbox's repository; its owner's export or discard will", "sandbox", filepath.Base(dir), "error", err)
			}
		}
	})
}

func (m *Manager) tidyGitOf(dir string) error {
	unlock, err := m.git.lock(m.git.open, dir)
	if err != nil {
		return err
	}
	defer unlock()
	if !hasGitRecord(dir) || m.git.open.Err() != nil {
		return nil
	}
	var owner gitOwner
	text, err := os.ReadFile(filepath.Join(dir, gitOwnerName))
	if err == nil {
		err = json.Unmarshal(text, &owner)
	}
	if err != nil || owner.Version != gitOwnerVersion {
		return err
	}
	ctx, cancel := context.WithTimeout(m.git.open, gitTidyTimeout)
	defer cancel()
	who := caller.Identity{UID: owner.UID, GID: owner.GID, Groups: owner.Groups, Admin: owner.Admin}
	_, err = m.runGit(ctx, who, dir, gitview.Tidy, !m.git.isLive(dir))
	return err
}
