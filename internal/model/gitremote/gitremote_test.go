package gitremote

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/errdefs"
)

func TestSSHURLsAreReadAsGitPassesThem(t *testing.T) {
	for text, want := range map[string]SSHURL{
		"git@a.test:org/app.git": {"git@a.test", "", "org/app.git"}, "work:/srv/app": {"work", "", "/srv/app"},
		"ssh://git@a.test:2222/org/app.git": {"git@a.test", "2222", "/org/app.git"}, "git+ssh://a.test/~me/app": {"a.test", "", "~me/app"},
		"https://a.test/app": {}, "/srv/app": {}, "./a:b": {}, "-oProxyCommand=x:app": {}, "a.test:-x": {}, "a.test:a'b": {}, "ssh://`id`/app": {}, "ext::sh": {},
	} {
		if got, ok := ParseSSH(text); got != want || ok != (want != SSHURL{}) {
			t.Errorf("%s: got %+v", text, got)
		}
	}
}

func TestAPatternMatchesWholeBranches(t *testing.T) {
	patterns := []string{"agent/*", "main"}
	for branch, want := range map[string]bool{
		"agent/a": true, "agent/a/b": true, "main": true,
		"agent": false, "agent/": false, "mainline": false, "x/agent/a": false, "agent/../main": false, "agent/a%submit": false,
	} {
		if Permits(patterns, branch) != want {
			t.Errorf("%s is permitted: %v", branch, !want)
		}
	}
	for _, pattern := range []string{"", "refs/heads/main", "a b", "[ab]", "+main:main"} {
		var problems errdefs.Problems
		if CheckPatterns(&problems, "push", []string{pattern}); problems.Err() == nil {
			t.Errorf("%q was accepted", pattern)
		}
	}
}

func FuzzAnSSHURLHasNothingForAShellOrForSSHsOptions(f *testing.F) {
	f.Add("ssh://git@a.test:22/~a/b.git")
	f.Fuzz(func(t *testing.T, text string) {
		if u, ok := ParseSSH(text); ok && (strings.ContainsAny(u.Login+u.Port+u.Path, "'\"`$\\!*? \n") || u.Login[0] == '-' || u.Path[0] == '-') {
			t.Fatalf("%q became %+v", text, u)
		}
	})
}
