// Package worktrees matches the other worktrees of the host's repository with those of a sandbox's.
// It runs in the git helper, without root, and trusts nothing in the sandbox's directory.
//
// Git keeps an entry for each linked worktree, beneath worktrees/ in the git directory. A worktree that lies
// in the workspace is shared: both sides have its entry, whichever made it, and package twoway keeps the two
// checkouts in step. For each of the host's other worktrees, the sandbox has a stand-in.
package worktrees

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// sharedKind has the agreed gitdir file of each shared entry, or "" while one side is still being given the entry.
	sharedKind record.Kind = "worktree"
	// lockedKind has the agreed locked file of each shared entry.
	lockedKind record.Kind = "worktree-locked"
)

const maxShared = 64

// Set is the worktrees of one repository.
type Set struct {
	Link *handback.Link
	// Host is the host's repository, and Sandbox the sandbox's git directory.
	Host    *gitdir.Repository
	Sandbox gitdir.Dir
	// Linked says that the workspace is itself a linked worktree.
	Linked bool
	// Hidden are the paths in the workspace whose files the sandbox does not see.
	Hidden []string
	State  *record.Record
	// Watch is given all that the methods read.
	Watch *gitdir.Watch

	// standIns are what the sandbox has last been shown of the host's other worktrees.
	standIns map[string]string
}

// entry is a worktree's entry on one side.
type entry struct {
	common gitdir.Dir
	// dir is its path in common.
	dir    string
	exists bool
	// gitdir is the text of the file that names the worktree. locked is that of the file of that name, or "" if there is none.
	gitdir, locked string
}

func (s *Set) read(common gitdir.Dir, name string) entry {
	e := entry{common: common, dir: "worktrees/" + name}
	s.Watch.Add(common, e.dir+"/gitdir")
	e.gitdir, _ = common.Text(e.dir+"/gitdir", unix.PathMax) // Git too passes over an entry without one.
	if e.exists = common.Stamp(e.dir).Exists(); e.exists && s.place(e) != "" {
		s.Watch.Add(common, e.dir)
	}
	if reason, err := common.Text(e.dir+"/locked", unix.PathMax); err == nil {
		e.locked = strings.Join(strings.FieldsFunc(reason, unicode.IsControl), " ") + "\n"
	}
	return e
}

// place returns the path of an entry's worktree in the workspace, or "" if the sandbox does not see it whole there.
func (s *Set) place(e entry) string {
	from := path.Join(s.Link.Host.GitDir, e.dir)
	pointer := gitdir.Resolve(from, e.gitdir)
	// Any other spelling could lead elsewhere, through a link and "..".
	if relative, _ := filepath.Rel(from, pointer); e.gitdir != pointer+"\n" && e.gitdir != relative+"\n" {
		return ""
	}
	place, inside := strings.CutPrefix(path.Dir(pointer), s.Link.Host.Worktree+"/")
	overlaps := func(hidden string) bool {
		return spec.Within("/"+hidden, "/"+place) || spec.Within("/"+place, "/"+hidden)
	}
	if !inside || path.Base(pointer) != ".git" || !gitmsg.IsPlainPath(place) || slices.ContainsFunc(s.Hidden, overlaps) {
		return ""
	}
	return place
}

// pointsTo reports whether the .git file at a place in the workspace leads to dir, a path in the host's git directory.
func (s *Set) pointsTo(place, dir string) bool {
	if !gitmsg.IsPlainPath(place) {
		return false
	}
	text, _ := s.Link.Worktree().Text(place+"/.git", unix.PathMax)
	target, ok := strings.CutPrefix(text, "gitdir: ")
	return ok && gitdir.Resolve(path.Join(s.Link.Host.Worktree, place), target) == path.Join(s.Link.Host.GitDir, dir)
}

// canShare reports whether a .git file in the workspace leads to the same entry on both sides.
func (s *Set) canShare() bool {
	return s.Link.Worktree().File != nil && s.Link.Host.GitDir == s.Link.Host.Worktree+"/.git"
}

// Shared returns the names of the shared entries.
func (s *Set) Shared() []string { return slices.Sorted(maps.Keys(s.State.Of(sharedKind))) }

// Unshared returns the names of the entries that only the sandbox has.
func (s *Set) Unshared() []string {
	names, _ := s.Sandbox.List("worktrees") // They only lead to a notice.
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, standInPrefix) || s.State.Has(sharedKind, name) })
}

// Match starts to share the entries that one side has added, and removes those that one side has removed.
// It calls rescue before it removes one of the host's.
func (s *Set) Match(rescue func(name string, own gitdir.Dir) error) error {
	if !s.canShare() {
		return nil
	}
	names := s.Shared()
	for _, common := range []gitdir.Dir{s.Host.Common, s.Sandbox} {
		s.Watch.Add(common, "worktrees")
		entries, _ := common.Peek("worktrees", 16*maxShared) // Git could not use what cannot be listed.
		for _, e := range entries {
			if gitdir.ValidName("refs/"+e.Name()) && !strings.HasPrefix(e.Name(), standInPrefix) {
				names = append(names, e.Name())
			}
		}
	}
	var errs []error
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		host, mine := s.read(s.Host.Common, name), s.read(s.Sandbox, name)
		if s.State.Has(sharedKind, name) {
			errs = append(errs, s.dropIfRemoved(name, host, mine, rescue))
			host, mine = s.read(s.Host.Common, name), s.read(s.Sandbox, name)
		}
		goesIn := !mine.exists && !s.Link.Ended && s.place(host) != "" && host.isWhole()
		comesOut := !host.exists && s.pointsTo(s.place(mine), mine.dir) && mine.isWhole()
		if (goesIn || comesOut) && len(s.State.Of(sharedKind)) < maxShared {
			s.State.Set(sharedKind, name, "")
		}
	}
	return errors.Join(errs...)
}

// isWhole reports whether git has checked out all of the worktree's files.
func (e entry) isWhole() bool {
	return e.common.Has(e.dir+"/index") && !e.common.Has(e.dir+"/info/sparse-checkout")
}

// dropIfRemoved stops sharing an entry that one side has removed, or has moved out of the workspace.
func (s *Set) dropIfRemoved(name string, host, mine entry, rescue func(string, gitdir.Dir) error) (err error) {
	switch isNew := s.State.Of(sharedKind)[name] == ""; {
	case s.place(host) != "" && s.place(mine) != "", isNew && s.place(host)+s.place(mine) != "":
		return nil
	case s.place(host) == "" && !isNew:
		err = mine.remove()
	case s.pointsTo(s.place(host), host.dir) || host.common.Has(host.dir+"/modules") || isNew && host.gitdir != "":
		// The worktree is still there, or its entry holds the history of submodules, so the host keeps it.
		if mine.gitdir == "" {
			err = mine.remove()
		}
	case host.exists:
		var own gitdir.Dir
		if own, err = host.common.Sub(host.dir); err != nil {
			return err
		}
		if err = errors.Join(rescue(name, own), own.Close()); err == nil {
			err = host.remove()
		}
	}
	if err == nil {
		s.State.Drop(sharedKind, name)
		s.State.Drop(lockedKind, name)
		err = s.Record(name).Remove()
	}
	return err
}

func (e entry) remove() error {
	err := errors.Join(e.common.Remove(e.dir+"/gitdir"), e.common.RemoveAll(e.dir))
	_ = e.common.RemoveDir("worktrees") // This fails while there is another entry.
	return err
}

// Record returns an empty record for the checkout of a shared entry.
func (s *Set) Record(name string) *record.Record {
	return record.New(s.Link.Bases, s.Link.Dir+"-"+shortDigest(name))
}

func shortDigest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text)))[:16] }

// Open opens a shared entry on both sides. Where a side lacks it, Open makes one that has no refs and no
// index, and removes its Record. Git does not list that entry until Publish.
func (s *Set) Open(name string) (host, sandbox gitdir.Dir, err error) {
	open := func(common gitdir.Dir, reftable bool) (gitdir.Dir, error) {
		dir := "worktrees/" + name
		if s.State.Of(sharedKind)[name] != "" || common.Has(dir+"/commondir") {
			return common.Sub(dir)
		}
		files := [][2]string{{"commondir", "../..\n"}}
		if reftable {
			files = append([][2]string{{"HEAD", "ref: refs/heads/.invalid\n"}, {"refs/heads", "this repository uses the reftable format\n"}, {"reftable/tables.list", ""}}, files...)
		}
		err := errors.Join(s.Record(name).Remove(), s.State.Save())
		for _, file := range files {
			if err == nil {
				err = s.write(common, dir+"/"+file[0], file[1])
			}
		}
		if err != nil {
			return gitdir.Dir{}, err
		}
		return common.Sub(dir)
	}
	if host, err = open(s.Host.Common, s.Host.Reftable()); err != nil {
		return host, sandbox, err
	}
	if sandbox, err = open(s.Sandbox, false); err != nil {
		_ = host.Close()
	}
	return host, sandbox, err
}

// Publish carries a shared entry's path and its lock. Where both sides have changed one, the host's stands.
func (s *Set) Publish(name string) error {
	host, mine := s.read(s.Host.Common, name), s.read(s.Sandbox, name)
	carry := func(kind record.Kind, file, theirs, ours string, mayLeave bool) (err error) {
		switch {
		case theirs == ours:
		case theirs != s.State.Of(kind)[name]:
			if err = s.writeOrRemove(mine, file, theirs); s.Link.Ended {
				return nil
			}
		case mayLeave:
			err, theirs = s.writeOrRemove(host, file, ours), ours
		}
		if err == nil {
			s.State.Set(kind, name, theirs)
		}
		return err
	}
	return errors.Join(carry(lockedKind, "locked", host.locked, mine.locked, true), carry(sharedKind, "gitdir", host.gitdir, mine.gitdir, s.pointsTo(s.place(mine), mine.dir)))
}

func (s *Set) writeOrRemove(e entry, file, text string) error {
	if text == "" {
		return e.common.Remove(e.dir + "/" + file)
	}
	return s.write(e.common, e.dir+"/"+file, text)
}

// write replaces a file, and on the host waits for the disk.
func (s *Set) write(common gitdir.Dir, name, text string) error {
	return common.Swap(name, s.Link.Temporary(), common != s.Sandbox, func(file *os.File) error {
		_, err := file.WriteString(text)
		return err
	})
}
