package obeyed

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/test/testenv"
)

// command runs in dir, with none of the caller's git settings.
func command(tb testing.TB, dir string, args ...string) *exec.Cmd {
	testenv.RequireTool(tb, "git")
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file"}
	return cmd
}

func TestHarmlessChange(t *testing.T) {
	const (
		name    = "[user]\nname = A\n"
		program = "[core]\nfsmonitor = ./watch\n"
		off     = "[core]\nfsmonitor = false\n"
		origin  = "[remote \"origin\"]\nurl = https://a.example/r\n"
		moved   = "[remote \"origin\"]\nurl = https://b.example/r\n"
		partial = "[extensions]\npartialClone = origin\n"
	)
	for _, c := range []struct {
		before, after string
		want          bool
	}{
		{"", name, true},
		{name, "", true},
		{program, name + program, true},
		{"", program, false},
		{program, "", false},
		{"", off, true},
		{program + off, program, false},
		{program + off, off + program, false},
		{origin, moved, true},
		{origin + "promisor = true\n", moved + "promisor = true\n", false},
		{origin + "partialCloneFilter = blob:none\n", moved + "partialCloneFilter = blob:none\n", false},
		{partial + origin, partial + moved + origin, false},
		{partial + origin, partial + origin + "[remote \"fork\"]\nurl = ../fork\n", true},
		{origin, origin + "promisor = true\n", false},
		{"", "[extensions]\nrefStorage = reftable\n", true},
		{"", "[extensions]\nrefStorage = files:///elsewhere\n", false},
		{"", "[remote \"--upload-pack=x\"]\nurl = .\n", false},
		{"", "[remote \"helper::x\"]\nprune = true\n", false},
		{"", "[submodule \"a\"]\nupdate = rebase\n", true},
		{"", "[submodule \"a\"]\nupdate = !x\n", false},
		{"", "[submodule \"a\"]\ngitdir = /elsewhere\n", false},
		{"", "[core]\nworktree = /elsewhere\n", false},
		{"", "[include]\npath = other\n", false},
		{"", "[remote \"origin\"]\ngh-resolved = base\n[branch \"a.b/c\"]\nremote = git@a.example:u/r.git\nmerge = refs/pull/1/head\n", true},
		{"", "[user]\nname = a\rb\n", false},
		{"", "[user]\nname = a\\\nb\n", false},
		{"", "[user", false},
		{"[user", "", false},
	} {
		if got := HarmlessChange(c.before, c.after); got != c.want {
			t.Errorf("from %q to %q: harmless is %v", c.before, c.after, got)
		}
	}
}

func TestPlainURLs(t *testing.T) {
	for want, urls := range map[bool][]string{
		true: {"origin", ".", "../a b", "/srv/a::b", "file:///srv/a", "https://u:p%40@a.example/r", "git://a.example/r", "git@a.example:u/r.git",
			"a.example:~/r", "ssh://git@a.example:22/r", "ssh://[::1]/r"},
		false: {"", "-x", "ext::sh -c x", "helper::https://a.example", "helper://a", "HTTPS://a.example", "ssh://-oX/r", "ssh://u@-oX/r", "[-oX]:r",
			"ssh://%2doX/r", "ssh://a`x`b/r", "a$(x)b:r", "u;x@a.example:r", "https://a.example/\n"},
	} {
		for _, url := range urls {
			if isPlainURL(url) != want {
				t.Errorf("%q: plain is %v", url, !want)
			}
		}
	}
}

func TestWhatGitWritesIsHarmless(t *testing.T) {
	dir := t.TempDir()
	const script = `git config --global user.name A; git config --global user.email a@a.example
		for r in sub src; do git init -q $r; git -C $r commit -q --allow-empty -m a; done
		git -C src submodule -q add ../sub; git -C src commit -qm sub
		git init -q --bare empty; git init -q --object-format=sha256 sha256
		for o in depth=1 single-branch bare mirror sparse recursive no-tags; do git clone -q --$o "file://$PWD/src" $o; done
		if git init -h | grep -q ref-format; then git clone -q --ref-format=reftable src reftable; fi
		cd sparse; git sparse-checkout set --sparse-index a
		git remote add other ../empty; git push -qu other HEAD; git worktree add -q ../linked
		if git worktree add -h | grep -q relative-paths; then git worktree add -q --relative-paths ../relative; fi`
	if out, err := command(t, dir, "sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	count := 0
	err := filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "config" && entry.Name() != "config.worktree" {
			return err
		}
		count++
		text, err := os.ReadFile(name)
		// The guard leaves this line of a submodule's config out.
		if !HarmlessChange("", strings.Replace(string(text), "\tworktree = ../../../sub\n", "", 1)) {
			t.Errorf("%s is not harmless:\n%s", name, text)
		}
		return err
	})
	if err != nil || count < 15 {
		t.Errorf("%d configs: %v", count, err)
	}
}

// FuzzHarmlessChange compares with git's own parser. Of a file that git refuses, what it has read so far counts.
func FuzzHarmlessChange(f *testing.F) {
	pieces := []string{"\n", " ", "\t", "\r", "\v", "\x00", "\\", "\\\n", "\\\\\n", "\"", "#", ";", "]", "[", "=", ".", "\ufeff", "\u0085"}
	for _, piece := range pieces {
		f.Add("[user]\nname = a" + piece + "[core]pager = x\n")
		f.Add("[core]\nbare # " + piece + "pager = x\n")
		f.Add("[remote \"a" + piece + "\"] url = b" + piece + "\n#\"][core]pager = x\n")
		f.Add(piece + "[advice" + piece + "]a = \"" + piece + "\"\n[Remote.A]URL=a:" + piece + ":b")
	}
	dir := f.TempDir()
	command(f, dir, "git")
	f.Fuzz(func(t *testing.T, text string) {
		if !HarmlessChange("", text) {
			return
		}
		cmd := command(t, dir, "git", "config", "-f", "-", "--list", "-z")
		cmd.Stdin = strings.NewReader(text)
		out, err := cmd.Output()
		if refusal := (*exec.ExitError)(nil); err != nil && !errors.As(err, &refusal) {
			t.Fatal(err)
		}
		for entry := range strings.FieldsFuncSeq(string(out), func(r rune) bool { return r == 0 }) {
			key, value, hasValue := strings.Cut(entry, "\n")
			if !hasValue {
				value = "true"
			}
			if !isHarmless(gitconfig.Setting{Key: key, Value: value}) {
				t.Errorf("%q is accepted, and git reads %q in it", text, entry)
			}
		}
	})
}

func TestGitTargets(t *testing.T) {
	for _, c := range []struct{ key, value, hooks, programs, patterns string }{
		{"user.name", "a/b", "", "", ""},
		{"core.fsmonitor", "./tools/watch", "", "./tools/watch", "tools/watch"},
		{"filter.a.b.clean", "python3.12 'clean.py' --in=a/b %f", "", "clean.py", "clean.py"},
		{"credential.helper", `!f() { "$HOME/bin/a" | /bin/b ../c; }; f`, "", "~/bin/a /bin/b ../c", ""},
		{"hook.a.command", `"$(git rev-parse --show-toplevel)"/tools/a[1]`, "", "./tools/a[1]", `tools/a\[1]`},
		{"pager.log", "sh <page.sh", "", "page.sh", "page.sh"},
		{"gpg.ssh.defaultkeycommand", "bin/key", "", "bin/key", "bin/key"},
		{"core.hookspath", "/etc/hooks", "/etc/hooks", "", ""},
		{"core.hookspath", ":(optional)~/hooks", "~/hooks", "", ""},
	} {
		s := gitconfig.Setting{Key: c.key, Value: c.value}
		hooks, programs := GitTargets(s)
		if patterns := GitPatterns(s); hooks != c.hooks || strings.Join(programs, " ") != c.programs || strings.ReplaceAll(strings.Join(patterns, " "), inPackagesToo, "") != c.patterns {
			t.Errorf("%v: hooks %q, programs %q, patterns %q", s, hooks, programs, patterns)
		}
	}
	patterns := GitPatterns(gitconfig.Setting{Key: "core.hookspath", Value: "./tools/hooks/"})
	if len(patterns) != len(HookNames()) || !slices.Contains(patterns, "tools/hooks/pre-commit") {
		t.Errorf("a directory of hooks gives %q", patterns)
	}
}

func TestIsInclude(t *testing.T) {
	for key, want := range map[string]bool{"include.path": true, "includeif.gitdir:~/a.b/.path": true, "includeif.path": false, "include.a.path": false} {
		if IsInclude(key) != want {
			t.Errorf("IsInclude(%q) is %v", key, !want)
		}
	}
}
