package carried

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/gitconfig"
)

func TestAReflogsMessageLosesTheArgumentsThatMayBeCredentials(t *testing.T) {
	for message, want := range map[string]string{
		"checkout: moving from main to topic":                  "checkout: moving from main to topic",
		"commit (amend): Fix it":                               "commit (amend): Fix it",
		"pull --rebase https://x:secret@a.test/r (pick): work": "pull: on the host",
		"clone: from x:secret@a.test:r":                        "clone: on the host",
		"commit: Merge https://secret@a.test/r":                "commit: on the host",
		"secret: from a tool":                                  "moved on the host",
	} {
		if got := LogMessage(message); got != want {
			t.Errorf("LogMessage(%q) = %q, want %q", message, got, want)
		}
	}
}

func TestURLsLoseTheirCredentials(t *testing.T) {
	for url, want := range map[string]string{
		"https://a.test/r.git":              "https://a.test/r.git",
		"https://s3cr3t@a.test/r":           "https://a.test/r",
		"https://u:s3cr3t@a.test:8443/r":    "https://a.test:8443/r",
		"https://u:s3c/r3t@a.test/r":        "https://a.test/r",
		"https://u@x.test:s3cr3t@a.test/r":  "https://a.test/r",
		"https://a.test/r?private=s3cr3t#x": "https://a.test/r",
		"https://a.test/@scope/r":           "https://a.test/@scope/r",
		"https://a.test:8443/@scope/r":      "https://a.test:8443/@scope/r",
		"https://u:s3cr3t@a.test/@scope/r":  "https://a.test/@scope/r",
		"ssh://git:s3cr3t@a.test:22/r":      "ssh://git@a.test:22/r",
		"git@a.test:u/r.git":                "git@a.test:u/r.git",
		"../a b":                            "../a b",
		"u:s3cr3t@a.test:r":                 "",
		"ext::get s3cr3t":                   "",
		"helper::https://s3cr3t@a.test/r":   "",
		"s3://s3cr3t/r":                     "",
	} {
		if got, ok := WithoutLogin(url); got != want || ok != (want != "") {
			t.Errorf("%s became %q, %v; want %q", url, got, ok, want)
		}
	}
}

func TestOnlyHarmlessSettingsLeave(t *testing.T) {
	for want, settings := range map[bool][]string{
		true: {
			"user.name=A", "pull.rebase=true", "branch.a/b.remote=origin", "branch.a.remote=.", "branch.a.merge=refs/heads/a", "branch.a.remote",
			"remote.origin.fetch=+refs/heads/a:refs/remotes/origin/a", "remote.origin.prune=true",
		},
		false: {
			"core.pager=x", "core.hookspath=x", "core.worktree=/", "alias.a=status", "include.path=x", "credential.helper", "commit.gpgsign=false",
			"remote.origin.url=https://b.test", "remote.origin.url", "remote.origin.pushurl=x", "remote.origin.push=+:refs/heads/main", "remote.origin.fetch",
			"remote.origin.fetch=+refs/heads/*:refs/heads/*", "remote.new.fetch=+refs/heads/*:refs/remotes/new/*", "remote.origin.mirror=true",
			"branch.a.remote=https://b.test", "branch.a.pushremote=new", "remote.pushdefault=origin", "branch.a.merge=--upload-pack=x", "branch.-a.rebase=true",
			"push.default=matching", "push.default", "push.followtags=true", "push.autosetupremote=true",
			"submodule.a.url=https://b.test", "submodule.a.active=true", "submodule.a.update=!x", "url.https://b.test.insteadof=https://a.test", "gc.reflogexpire=now", "user.name=a\rb",
		},
	} {
		for _, setting := range settings {
			words := strings.SplitN(setting, "=", 2)
			if MayLeave(words[0], words[1:], []string{"origin"}) != want {
				t.Errorf("%q may leave: %v", setting, !want)
			}
		}
	}
}

func TestWhatMayHoldASecret(t *testing.T) {
	for want, lines := range map[bool][]string{
		true: {
			"curl https://u:p@a.test", "API_TOKEN=abc", `export PASSWORD="hunter2"`, "curl -H 'Authorization: Basic dTpw'", "curl -u me:pw a.test",
			"notify --token abc", "curl -d x https://hooks.a.test/T1/B2/x", "run ghp_0123456789abcdefghijklmnopqrstuvwxyz", "-----BEGIN OPENSSH PRIVATE KEY-----",
		},
		false: {
			"#!/usr/bin/env bash", `exec pre-commit "${ARGS[@]}"`, `TOKEN=$(cat ~/.token)`, `git lfs pre-push "$@"`, "log --author=me --format=%h",
			"against=4b825dc642cb6eb9a060e54bf8d69288fbee4904", "z=0000000000000000000000000000000000000000", "#!/nix/store/0a1b2c3d4e5f6g7h8i9j0k1l2m3n4p5q-bash/bin/sh",
		},
	} {
		for _, line := range lines {
			if MayHoldSecret(line) != want {
				t.Errorf("%q may hold a secret: %v", line, !want)
			}
		}
	}
}

func TestAnOperationKeepsOnlyTheCommandsThatTheHostWrote(t *testing.T) {
	const todo = "rebase-merge/git-rebase-todo"
	safe, cut := Operation(map[string]string{
		todo:                     "pick 1234 a\nexec evil\n \tx evil\nexec make test\nupdate-ref refs/tags/v1\n# exec comment\n",
		"rebase-merge/strategy":  "evil\n",
		"rebase-merge/message":   "exec anything\n",
		"rebase-merge/unknown":   "x\n",
		"rebase-apply/apply-opt": " '--unsafe-paths' '--directory=/'\n",
		"sequencer/opts":         "[options]\n\tsignoff = true\n\tstrategy = evil\n\tgpg-sign = x\n",
	}, map[string]string{todo: "exec make test\n"})
	want := map[string]string{
		todo: "pick 1234 a\nexec make test\n# exec comment\n", "rebase-merge/message": "exec anything\n",
		"rebase-apply/apply-opt": "", "sequencer/opts": "[options]\n\tsignoff = true\n",
	}
	if !maps.Equal(safe, want) || len(cut) != 4 {
		t.Errorf("got %q, with %q cut", safe, cut)
	}
}

func FuzzShownSettingsAreReadBackAsTheyAreAndHaveNoLogin(f *testing.F) {
	f.Add("[remote \"a\\\"]\\\\.b\"]\nurl = https://u:p@a.test/r\nfetch = \"x\\n[core] pager = evil\"\n[alias]\na = !x\n[url \"https://p@a.test/\"]\ninsteadOf = a:\n")
	f.Fuzz(func(t *testing.T, text string) {
		settings, _ := gitconfig.Parse(text)
		shown := slices.DeleteFunc(Inward(settings, true), func(s gitconfig.Setting) bool { return strings.ContainsAny(s.Key+s.Value, "\x00\r") })
		if read, err := gitconfig.Parse(Render(shown)); err != nil || !slices.Equal(read, shown) {
			t.Errorf("%q was read back as %q, %v", shown, read, err)
		}
		for _, s := range shown {
			if rest, isWeb := strings.CutPrefix(s.Value, "https://"); isWeb && strings.HasSuffix(s.Key, "url") && strings.Contains(strings.Split(rest, "/")[0], "@") {
				t.Errorf("%q has a login", s)
			}
		}
	})
}
