//go:build upgrade

// Package upgrade stores data and starts sandboxes with the last release, and
// then replaces its supervisor with this checkout's. make test-upgrade builds
// what it needs.
package upgrade

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) { harness.Main(m, installRelease) }

// installRelease copies the release's binaries to where every user can run them.
func installRelease(w *world.World) (cleanup func(), err error) {
	from := os.Getenv("CORDON_TEST_RELEASE")
	if from == "" {
		return nil, errors.New("CORDON_TEST_RELEASE names no directory of binaries; run make test-upgrade")
	}
	return nil, exec.Command("install", "-D", "-t", releaseDir(w), filepath.Join(from, "supervisor"), filepath.Join(from, "supctl")).Run()
}

func releaseDir(w *world.World) string { return filepath.Join(w.Dir, "release") }

// startRelease returns the release's supervisor, and Alice with the release's supctl.
func startRelease(t *testing.T) (*harness.Supervisor, harness.Caller) {
	t.Helper()
	dir := releaseDir(harness.World(t))
	s := harness.Start(t, harness.Release(dir), harness.Survivable())
	return s, s.Using(dir)
}

// withEachSupctl runs a test with the supctl that is used after the upgrade.
func withEachSupctl(t *testing.T, test func(t *testing.T, s *harness.Supervisor, before, after harness.Caller)) {
	t.Run("the release's supctl", func(t *testing.T) {
		s, released := startRelease(t)
		test(t, s, released, released)
	})
	t.Run("this checkout's supctl", func(t *testing.T) {
		s, released := startRelease(t)
		test(t, s, released, s.Caller)
	})
}

// repository returns a git repository of the caller's, with one commit of the files a and gone.
func repository(c harness.Caller) string {
	dir := c.TempDir(harness.File{Name: "a", Content: "one\n"}, harness.File{Name: "gone", Content: "x\n"})
	c.In(dir).Script("git init -q -b main; git add .; git -c user.name=A -c user.email=a@a.test commit -qm First").OK()
	return dir
}

const (
	// edit makes one change of each kind in a repository.
	edit = "echo two >>a; rm gone; mkdir d; printf '#!/bin/sh\\n' >d/run; chmod +x d/run; ln -s a link"
	// commit makes a commit in it.
	commit = "echo two >>a; git commit -qam Second"
)

// wantEditApplies checks that a change set holds all of edit.
func wantEditApplies(c harness.Caller, id, dir string) {
	c.In(dir).Script("git status --porcelain").WantOut("")
	c.Supctl("diff", id, "--patch").WantCode(0).WantOutHas("+two", "gone", "d/run", "link").WantNowhere("CONFLICT")
	c.Supctl("apply", id).OK()
	c.In(dir).Script("cat a; test ! -e gone; d/run; readlink link").WantOut("one\ntwo\na\n")
}

// wantCommitArrived checks that the host's repository has what commit made.
func wantCommitArrived(c harness.Caller, id, dir string) {
	ref := "refs/cordon/" + id + "/heads/main"
	c.In(dir).Script("git fsck --no-dangling; git log --format=%s " + ref + "; git show " + ref + ":a").WantOut("Second\nFirst\none\ntwo\n")
}
