package e2e

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

// cowBed is a caller in a workspace, with at most one sandbox.
type cowBed struct {
	harness.Caller
	t   *testing.T
	dir string
	box harness.Sandbox
}

// newCowBed runs setup on the host, in a new workspace.
func newCowBed(t *testing.T, caller harness.Caller, setup string) *cowBed {
	t.Helper()
	dir := caller.T(t).TempDir()
	b := &cowBed{Caller: caller.T(t).In(dir), t: t, dir: dir}
	b.onHost(setup)
	return b
}

func (b *cowBed) onHost(script string) string {
	b.t.Helper()
	return b.Host("sh", "-ec", "umask 022; "+script).OK()
}

// launch starts the sandbox and runs script in it.
func (b *cowBed) launch(script string) *cowBed {
	b.t.Helper()
	b.box = b.Launch("--workspace", b.dir, "--cow")
	b.inside(script)
	return b
}

func (b *cowBed) inside(script string) string {
	b.t.Helper()
	return b.box.Sh("set -e; umask 022; " + script).OK()
}

func (b *cowBed) diff(args ...string) *cordonv1.DiffChangesResponse {
	b.t.Helper()
	return harness.JSON[cordonv1.DiffChangesResponse](b.box.Supctl("diff", append(args, "-o", "json")...))
}

// wantChanges takes lines such as "added a/b".
func (b *cowBed) wantChanges(want ...string) {
	b.t.Helper()
	var got []string
	for _, c := range b.diff().GetChanges() {
		got = append(got, strings.ToLower(strings.TrimPrefix(c.GetKind().String(), "CHANGE_KIND_"))+" "+c.GetPath())
	}
	if !slices.Equal(got, want) {
		b.t.Fatalf("the changes are %q, want %q", got, want)
	}
}

// cowTree describes every file beneath dir.
func cowTree(t *testing.T, dir string) map[string]string {
	t.Helper()
	tree := map[string]string{}
	harness.Check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			content = harness.ReadFile(t, path)
		}
		tree[strings.TrimPrefix(path, dir)] = fmt.Sprint(info.Mode(), " ", content)
		return nil
	}))
	return tree
}

func (b *cowBed) wantTree(want map[string]string) {
	b.t.Helper()
	if got := cowTree(b.t, b.dir); !maps.Equal(got, want) {
		b.t.Fatalf("the workspace is\n%q, want\n%q", got, want)
	}
}

func wantNoChangeSets(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	s.As(harness.Root).Supctl("changes", "-q").WantOut("")
	left, err := os.ReadDir(filepath.Join(s.StateDir, "changes"))
	if err != nil || len(left) > 0 {
		t.Fatalf("the state directory still has %v (%v)", left, err)
	}
}

func TestCowApplyGivesWhatRunningOnTheHostWouldHave(t *testing.T) {
	const setup = `mkdir -p gone/deep redo tofile moved ro private
		for f in edit same mode del tolink todir gone/deep/f redo/old redo/kept tofile/f moved/f ro/f; do echo "$f" > $f; done
		ln -s edit relink; chmod 555 ro`
	const script = `echo more >> edit; touch same; chmod +x mode; rm del; rm -r gone; ln -sf edit tolink; ln -sfn same relink
		rm todir; mkdir todir; echo x > todir/f; rm -r tofile; echo x > tofile; mv moved renamed; chmod 700 private
		rm -r redo; mkdir redo; echo redo/kept > redo/kept; chmod u+w ro; echo x > ro/new; chmod u-w ro
		mkdir -p locked/in; echo x > locked/in/f; chmod 0 locked/in/f locked/in locked; echo x > temp; rm temp; echo x > "$(printf 'z\377')"`
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, setup)
	before := cowTree(t, b.dir)
	b.launch(script).box.Teardown()
	b.wantTree(before)
	for range 2 {
		b.wantChanges("deleted del", "modified edit", "deleted gone", "deleted gone/deep", "deleted gone/deep/f",
			"added locked", "added locked/in", "added locked/in/f", "mode_changed mode", "deleted moved", "deleted moved/f",
			"mode_changed private", "deleted redo/old", "modified relink", "added renamed", "added renamed/f", "added ro/new",
			"type_changed todir", "added todir/f", "type_changed tofile", "deleted tofile/f", "type_changed tolink", "added z\uFFFD")
	}
	b.box.Supctl("apply", "--digest", b.diff().GetDigest()).WantCode(0).WantErr("applied 23 changes")
	b.wantTree(cowTree(t, newCowBed(t, s.Caller, setup+"; "+script).dir))
	if others := b.onHost("find . -name locked -prune -o ! -user 41001 -print"); others != "" {
		t.Errorf("these are not the caller's: %s", others)
	}
	wantNoChangeSets(t, s)
	b.box.Supctl("apply").WantCode(0).WantErr("applied 0 changes")
}

func TestCowApplyWritesNothingIfTheHostHasChangedTheSameFile(t *testing.T) {
	s := harness.Start(t)
	for name, c := range map[string]struct{ inside, host, conflict string }{
		"edited":                   {"echo box > d/f", "echo host > d/f", `"d/f" (changed`},
		"edited, the mtime kept":   {"echo box > d/f", "cp -p d/f t; echo new > d/f; touch -r t d/f; rm t", `"d/f" (changed`},
		"an old file moved in":     {"echo box > d/f", "mv other/f d/f", `"d/f" (changed`},
		"its directory swapped":    {"echo box > d/f", "mv d was; mv other d", `"d/f" (its directory`},
		"deleted":                  {"sed -i s/old/box/ d/f", "rm d/f", `"d/f" (deleted`},
		"its directory deleted":    {"echo box > d/new", "rm -r d", `"d" (deleted`},
		"created":                  {"echo box > d/new", "echo host > d/new", `"d/new" (created`},
		"edited, deleted inside":   {"rm d/f", "echo host > d/f", `"d/f" (changed`},
		"added to a deleted tree":  {"rm -r d", "echo host > d/new", `"d/new" (created`},
		"a link for its directory": {"echo box > d/f", "rm -r d; ln -s other d", `"d" (changed`},
	} {
		t.Run(name, func(t *testing.T) {
			b := newCowBed(t, s.Caller, "mkdir d other; echo old > d/f; echo other > other/f").launch("echo box > a; " + c.inside)
			b.onHost(c.host)
			before := cowTree(t, b.dir)
			b.box.Supctl("apply").WantCode(125).WantErr(c.conflict, "nothing was written")
			b.box.Teardown()
			b.box.Supctl("apply").WantCode(125).WantErr(c.conflict)
			b.wantTree(before)
			b.box.Supctl("diff").WantOutHas("CONFLICT")
			b.box.Supctl("apply", "a").WantCode(0).WantErr("applied 1 change")
			b.box.Supctl("apply", "--force").OK()
			b.wantChanges()
			if after := cowTree(t, b.dir); after["/other/f"] != before["/other/f"] {
				t.Errorf("a file that the sandbox never touched is now %q", after["/other/f"])
			}
		})
	}
}

func TestCowUnrelatedAndIdenticalHostChangesAreNoConflict(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir d; for f in mine theirs both gone; do echo old > d/$f; done")
	b.launch("echo box > d/mine; echo box > d/new; echo same > d/both; rm d/gone; mkdir out; echo box > out/box")
	b.onHost("sed -i s/old/host/ d/theirs; echo host > d/other; echo same > d/both; rm d/gone; chmod 750 d; mkdir out; echo host > out/host")
	b.wantChanges("modified d/mine", "added d/new", "added out/box")
	b.box.Supctl("apply").OK()
	b.Host("sh", "-c", "cat d/mine d/new d/theirs d/other out/*; stat -c %a d").WantOut("box\nbox\nhost\nhost\nbox\nhost\n750\n")
}

func TestCowApplyCanBeRepeatedAfterMoreEdits(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "echo 0 > f; echo 0 > g; echo 0 > h").launch("echo 1 > f; echo 1 > g; rm h; mkdir d; echo 1 > d/a; echo 1 > d/b")
	b.box.Supctl("apply").OK()
	b.wantChanges()
	b.onHost("echo host > g")
	b.inside("echo 2 > f; echo 2 > h; rm d/a; echo 2 > d/c")
	b.wantChanges("deleted d/a", "added d/c", "modified f", "added h")
	b.box.Supctl("apply").OK()
	b.Host("grep", "-r", "", "f", "g", "h", "d/b", "d/c").WantOut("f:2\ng:host\nh:2\nd/b:1\nd/c:2\n")

	b.inside("echo 3 > g")
	b.box.Supctl("apply").WantCode(125).WantErr(`"g" (changed on the host)`)
	b.inside("echo host > g")
	b.box.Teardown()
	wantNoChangeSets(t, s)
}

func TestCowApplyGoesOnAfterAFailure(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir m; echo 0 > a").launch("echo 1 > a; mkdir b; echo 1 > b/f; echo 1 > m/f; echo 1 > z")
	b.box.Teardown()
	harness.Check(t, os.Chown(filepath.Join(b.dir, "m"), 0, 0))
	b.box.Supctl("apply").WantCode(125).WantErr(`"m/f": permission denied`, "applying again")
	b.wantChanges("added m/f", "added z")
	harness.Check(t, os.Chown(filepath.Join(b.dir, "m"), int(harness.Alice.UID), 0))
	b.box.Supctl("apply").OK()
	b.Host("sh", "-c", "cat a b/f m/f z; ls -A m").WantOut("1\n1\n1\n1\nf\n")
}

func TestCowApplyCanBeLimitedToPaths(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("mkdir -p a/b; echo 1 > a/b/f; echo 1 > a/g; echo 1 > ab")
	b.box.Teardown()
	b.box.Supctl("apply", "a/b", "typo").WantCode(125).WantErr(`nothing at "typo"`)
	b.box.Supctl("apply", "../a").WantCode(125).WantErr("not a path within the workspace")
	b.box.Supctl("apply", "./a/b/", "--digest", b.diff().GetDigest()).WantCode(0).WantErr("applied 3 changes", "2 changes left")
	b.box.Supctl("apply", "a", "--digest", b.diff("a").GetDigest()).OK()
	b.wantChanges("added ab")
}

func TestCowApplyWritesOnlyWhatWasReviewed(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("echo good > f")
	reviewed := b.diff("--patch").GetDigest()
	for _, swap := range []string{"echo evil > f", "chmod +x f", "echo x > extra"} {
		b.inside(swap)
		b.box.Supctl("apply", "--digest", reviewed).WantCode(125).WantErr("review them again")
		b.Host("ls", "-A").WantOut("")
		b.inside("rm -f *; echo good > f")
	}
	b.box.Supctl("apply", "--digest", "abc").WantCode(125).WantErr("64 hexadecimal digits")
	b.box.Supctl("apply", "--digest", reviewed).OK()
	b.Host("cat", "f").WantOut("good\n")
}

func TestCowApplyFreezesARunningSandboxAndLeavesItAsItWas(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("echo 0 > a; echo 0 > z; head -c 4000000 /dev/zero > m")
	b.box.Sh(`i=0; while [ $i -lt 2000000 ] && [ ! -e stop ]; do i=$((i+1)); echo $i 1<> a; echo $i 1<> z; done`, "--detach").OK()
	b.inside(`until [ "$(cat z)" != 0 ]; do :; done`)
	b.box.Supctl("apply").OK()
	b.onHost(`[ $(($(cat a) - $(cat z))) -le 1 ] && [ $(cat a) -ge $(cat z) ]`)
	b.inside("touch stop")

	b.box.Supctl("pause").OK()
	b.box.Supctl("apply").OK()
	b.box.Sh("true").WantCode(125).WantErr("paused")
}

func TestCowDiffFlagsWhatTheHostWouldRun(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir sub").launch(`touch plain run .envrc Makefile; chmod +x run
		mkdir -p sub/.git; touch sub/.git/config; ln -s ../plain sub/in; ln -s ../.. sub/out`)
	got := map[string]string{}
	for _, c := range b.diff().GetChanges() {
		got[c.GetPath()] = strings.Join(c.GetFlags(), ",")
	}
	want := map[string]string{
		"plain": "", "run": "executable", ".envrc": "shell", "Makefile": "build",
		"sub/.git": "git", "sub/.git/config": "git", "sub/in": "", "sub/out": "link-out",
	}
	if !maps.Equal(got, want) {
		t.Errorf("the flags are %q, want %q", got, want)
	}
	b.box.Supctl("diff").WantOutHas("executable  run\n", "sub/out  (link to ../..)").WantErr("6 that the host might execute or obey", "apply --digest ")
}

func TestCowPatchIsSafeForATerminal(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, `printf 'one\n\ttwo\n' > f`).launch(`printf 'one\n\t2\033[2K\r\n' > f
		printf 'a\0b' > bin; head -c 2000000 /dev/zero > big; touch "$(printf 'a\033[Hb\nc')"`)
	b.box.Supctl("diff", "--patch").WantNowhere("\x1b").WantNowhere("\r").WantOutHas(
		"--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n one\n-\ttwo\n+\t2\\x1b[2K\\r\n",
		"added bin  (not shown: binary, 0 to 3 bytes)", "added big  (not shown: too large, 0 to 2000000 bytes)", `added "a\x1b[Hb\nc"`)
	b.box.Supctl("diff").WantNowhere("\x1b").WantOutHas(`"a\x1b[Hb\nc"`)
}
