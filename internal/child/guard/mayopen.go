package guard

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// mayOpen reports whether the workload may open the host's file fd, which the guard has not covered
// with a mount. It also covers the secrets that it finds nearby.
func (g *Guard) mayOpen(fd int) bool {
	name, err := g.proc.PathOfOwn(fd)
	stat, statErr := fileops.Stat(fd, "")
	g.mu.Lock()
	defer g.mu.Unlock()
	if statErr != nil || g.secretFiles[guardmsg.IDOf(&stat)] {
		return false
	}
	if err != nil {
		// Allow a path that is too long to read, since no hidden path is that long.
		return errors.Is(err, unix.ENAMETOOLONG)
	}
	if stat.Nlink == 0 {
		name = strings.TrimSuffix(name, " (deleted)")
	}
	if g.hidden.Contains(name) || g.hidden.IsDraft(name, &stat) {
		g.hidden.Cover(g.view, g.noteSecret)
		return false
	}
	t, dir := g.trees.Of(name), fileops.Parent(name)
	if t == nil {
		return true
	}
	isGitDir := t.Workspace && t.IsGitDir(dir)
	if isGitDir {
		// Git opens HEAD before the config, so the config is covered by the time git reads it.
		g.coverGitDir(dir)
	} else if t.Workspace && fileops.Exists(dir+"/.git/config") {
		g.coverGitDir(dir + "/.git")
	}
	if isGitDir || t.Workspace && (t.HooksOwner(dir) != "" || t.IsGitLog(name)) || g.mayHoldKey(t, name) {
		err := g.coverSecretsAt(name)
		e := g.overrides[name]
		// coverSecretsAt checked the file now at name. If fd has been unlinked, that was another
		// file, and fd may still hold a secret.
		isChecked := stat.Nlink > 0 || g.isPlain(&stat) || !g.mayHoldKey(t, name) && !strings.HasPrefix(name, dir+"/config")
		return err == nil && (e == nil || !e.hasSecrets) && isChecked
	}
	if !g.secretsHaveLinks && !g.mayHoldKey(t, dir+"/.env") && !g.hidden.AnyIn(dir) {
		fanevents.IgnoreFilesIn(g.opens, dir, unix.FAN_OPEN_PERM)
	}
	return true
}
