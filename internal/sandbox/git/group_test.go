package git

import (
	"os"
	"testing"

	"github.com/cordon/cordon/internal/model/account"
)

func TestAWaitingHelperServesOnlyWithTheAccessThatANewOneWouldGet(t *testing.T) {
	stat := func(dir string) os.FileInfo {
		info, err := os.Stat(dir)
		if err != nil {
			t.Fatal(err)
		}
		return info
	}
	dir, other := t.TempDir(), t.TempDir()
	present := func() access {
		return access{user: account.User{UID: 1, GID: 2, Groups: []int{3}}, git: "/usr/bin/git", worktree: "/w", dirs: []os.FileInfo{stat(dir)}}
	}
	given := present()
	if err := os.WriteFile(dir+"/new", nil, 0o600); err != nil || !given.equal(present()) {
		t.Errorf("a new file in the repository counts as other access: %v", err)
	}
	for name, change := range map[string]func(*access){
		"user":             func(a *access) { a.user.UID++ },
		"group":            func(a *access) { a.user.GID++ },
		"further groups":   func(a *access) { a.user.Groups = nil },
		"git":              func(a *access) { a.git = "/opt/bin/git" },
		"worktree":         func(a *access) { a.worktree = "/v" },
		"directory":        func(a *access) { a.dirs[0] = stat(other) },
		"list of the dirs": func(a *access) { a.dirs = nil },
	} {
		now := present()
		if change(&now); given.equal(now) {
			t.Errorf("another %s counts as the same access", name)
		}
	}
}
