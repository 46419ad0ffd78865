package guard

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
)

// mayOpen decides on a file of the host's, which no mount of the guard's covered when it was opened.
func (g *Guard) mayOpen(fd int) bool {
	name, err := readlink(g.proc, ownLink(fd)[len("/proc/"):])
	stat, statErr := statAt(fd, "")
	g.mu.Lock()
	defer g.mu.Unlock()
	if statErr != nil || g.secretFiles[guardmsg.IDOf(&stat)] {
		return false
	}
	if err != nil {
		// Its path is longer than any that is hidden.
		return errors.Is(err, unix.ENAMETOOLONG)
	}
	if stat.Nlink == 0 {
		name = strings.TrimSuffix(name, " (deleted)")
	}
	if g.isHidden(name) || g.isDraftOfHidden(name, &stat) {
		g.coverHidden()
		return false
	}
	t, dir := g.treeOf(name), parent(name)
	if t == nil {
		return true
	}
	isGitDir := t.Workspace && t.isGitDir(dir)
	if isGitDir {
		// Git opens HEAD first, and so finds the config covered.
		g.coverGitDir(dir)
	} else if t.Workspace && exists(dir+"/.git/config") {
		g.coverGitDir(dir + "/.git")
	}
	if isGitDir || t.Workspace && (t.hooksOwner(dir) != "" || t.isJournal(name)) || g.mayHoldKey(t, name) {
		err := g.coverSecretsAt(name)
		e := g.entries[name]
		// The host may have replaced the file since, with one that has no secret.
		isJudged := stat.Nlink > 0 || g.isPlain(&stat) || !g.mayHoldKey(t, name) && !strings.HasPrefix(name, dir+"/config")
		return err == nil && (e == nil || !e.hasSecrets) && isJudged
	}
	if !g.isLinked && !g.mayHoldKey(t, dir+"/.env") && !slices.ContainsFunc(g.config.Hidden, func(hidden string) bool { return parent(hidden) == dir }) {
		ignoreFilesIn(g.opens, dir, unix.FAN_OPEN_PERM)
	}
	return true
}
