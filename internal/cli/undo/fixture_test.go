package undo

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// fixture is a project with a history of its own.
type fixture struct {
	*History
	t   testing.TB
	env []string
}

// newFixture makes an empty project, and runs a script in it. The project is the directory "project"
// in $BASE, unless the script leaves a link "root" there.
func newFixture(t testing.TB, script string) *fixture {
	t.Helper()
	base, err := filepath.EvalSymlinks(t.TempDir())
	check(t, err)
	t.Cleanup(func() { _ = exec.Command("chmod", "-R", "u+rwX", base).Run() })
	check(t, os.Mkdir(base+"/project", 0o755))
	check(t, os.WriteFile(base+"/.gitconfig", []byte("[user]\nname = a\nemail = a@a.test\n[init]\ndefaultBranch = main\n"+
		"[protocol \"file\"]\nallow = always\n[gc]\nauto = 0\n[maintenance]\nauto = false\n[core]\nfsync = none\n"), 0o644))
	f := &fixture{History: &History{Root: base + "/project"}, t: t,
		env: []string{"HOME=" + base, "BASE=" + base, "PATH=" + os.Getenv("PATH"), "GIT_CONFIG_NOSYSTEM=1", "GIT_EDITOR=true"}}
	f.sh(script)
	root := f.Root
	if linked, err := filepath.EvalSymlinks(base + "/root"); err == nil {
		root = linked
	}
	f.History, err = Open(t.Context(), userenv.New(f.env, root), root)
	check(t, err)
	return f
}

// committed is a script that makes a repository with one commit.
const committed = "git init -q --template=; echo a >a; echo b >b; mkdir d; echo c >d/c; git add .; git commit -qm first\n"

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sh runs a script in the project, and returns its output.
func (f *fixture) sh(script string) string {
	f.t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = f.Root, f.env
	out, err := cmd.CombinedOutput()
	if err != nil {
		f.t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func (f *fixture) want(script, want string) {
	f.t.Helper()
	if got := f.sh(script); got != want {
		f.t.Fatalf("%s printed %q, want %q", script, got, want)
	}
}

func (f *fixture) begin() *Run {
	f.t.Helper()
	run, err := f.Begin(f.t.Context(), NewID(), "agent")
	check(f.t, err)
	return run
}

// run runs a script as an agent.
func (f *fixture) run(script string) *Run {
	f.t.Helper()
	run := f.begin()
	f.sh(script)
	check(f.t, run.End(f.t.Context()))
	return run
}

// undo undoes the newest point, and fails if that is refused.
func (f *fixture) undo(options ...Options) *Result {
	f.t.Helper()
	result, err := f.Undo(f.t.Context(), "", append(options, Options{})[0])
	check(f.t, err)
	if result.Refused {
		f.t.Fatalf("undo was refused: %+v", result.Changes)
	}
	return result
}

// refused checks that undoing the newest point is refused, with conflicts for just these things, and changes nothing.
func (f *fixture) refused(options Options, conflicts ...string) {
	f.t.Helper()
	before := f.state()
	result, err := f.Undo(f.t.Context(), "", options)
	check(f.t, err)
	var got []string
	for _, change := range result.Changes {
		if change.Conflict != "" {
			got = append(got, change.What)
		}
	}
	if !result.Refused || !slices.Equal(got, conflicts) {
		f.t.Fatalf("refused: %v, with conflicts %q; want %q", result.Refused, got, conflicts)
	}
	f.wantState("after a refusal", before)
}

// state describes each file of the project, and what git says of each repository in it.
type state map[string]string

func (f *fixture) state() state {
	f.t.Helper()
	s := state{}
	check(f.t, filepath.WalkDir(f.Root, func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		relative, _ := filepath.Rel(f.Root, name)
		if entry.Name() == ".git" {
			s[relative] = f.sh(`exec 2>&1; set +e; cd '` + filepath.Dir(name) + `'; export GIT_OPTIONAL_LOCKS=0 GIT_DIR=.git
				git status; git for-each-ref; git rev-parse HEAD; git ls-files -sv; git stash list --format='%H %gs'; git config --local -l
				git fsck --connectivity-only --no-dangling --no-progress
				cd "$(git rev-parse --git-dir)" && grep -rs '' rebase-merge sequencer MERGE_HEAD CHERRY_PICK_HEAD BISECT_LOG | sort`)
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		content, _ := os.Readlink(name)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(name)
			content = string(data)
		}
		s[relative] = fmt.Sprint(info.Mode(), " ", content)
		return nil
	}))
	return s
}

func (f *fixture) wantState(when string, want state) {
	f.t.Helper()
	got, all := f.state(), maps.Clone(want)
	maps.Copy(all, got)
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if got[name] != want[name] {
			differences = append(differences, fmt.Sprintf("%q is\n%s\nwant\n%s", name, got[name], want[name]))
		}
	}
	if len(differences) > 0 {
		f.t.Fatalf("%s:\n%s", when, strings.Join(differences, "\n"))
	}
}

// roundTrip runs a script as an agent, and checks that undo takes it back, and that a second undo repeats it.
// The user runs between before each undo.
func (f *fixture) roundTrip(script, between string) {
	f.t.Helper()
	before := f.state()
	run := f.run(script)
	after := f.state()
	if run.Summary == "" {
		f.wantState("after a run with no undo point", before)
		return
	}
	f.sh(between)
	f.undo()
	f.wantState("after undo", before)
	f.sh(between)
	f.undo()
	f.wantState("after the second undo", after)
}
