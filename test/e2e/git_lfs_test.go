package e2e

import (
	"archive/tar"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// newGitUser is newGitShell for a user whose home is "home", and whose git reads no system config.
func newGitUser(t *testing.T, c harness.Caller, script string) gitShell {
	t.Helper()
	g := newGitShell(t, c, "mkdir home")
	g.Caller = g.Env("HOME="+g.dir+"/home", "GIT_CONFIG_NOSYSTEM=1")
	g.host(script)
	return g
}

// gitImage makes an image that has busybox and git, and nothing else.
func (g gitShell) gitImage() string {
	g.t.Helper()
	entries := imageBase(g.t)
	for path := range strings.FieldsSeq(g.host(`git=$(command -v git); echo $git; ldd $git | grep -o '/[^ ]*'`)) {
		entries = append(entries, imageEntry{tar.TypeReg, path, harness.ReadFile(g.t, path), 0o755})
	}
	return imageDirectory(g.t, harness.Root, entries...)
}

// lfsFiles commits two versions of a.bin in the working directory. Only the LFS store has the first.
const lfsFiles = `
git lfs track '*.bin' >/dev/null; seq 30000 > a.bin; git add .; git commit -qm old; seq 40000 > a.bin; git commit -qam new
`

const (
	// lfsReads has git read a.bin through the filter, in both directions.
	lfsReads = `touch a.bin; git status --porcelain; git diff; git cat-file --filters HEAD~:a.bin | wc -l`
	// lfsWrites leaves the repository as it was, but for a commit of b.bin.
	lfsWrites = `rm a.bin; git checkout -q a.bin; wc -l < a.bin; git checkout -q HEAD~ -- a.bin; wc -l < a.bin; git reset -q --hard
		echo new $$ $(date +%N) > b.bin; git add b.bin; git -c user.name=A -c user.email=a@a.test commit -qm b
		git cat-file blob :b.bin | grep -c oid; rm b.bin; git checkout -q b.bin; cut -c-3 b.bin; git status --porcelain`
)

func TestLFSWorksInEveryModeAndLayout(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	s := harness.Start(t)
	const global = "git lfs install --skip-repo >/dev/null\n"
	for _, c := range []struct {
		name, script, dir string
		shared            bool
	}{
		{"global config", global + `repo w; cd w`, ".", true},
		{"repository's config", `repo w; cd w; git lfs install --local --skip-repo >/dev/null`, ".", true},
		{"linked worktree", global + `repo r; git -C r worktree add -q ../w; cd w`, ".", false},
		{"submodule", global + `repo s; repo w; cd w; git submodule -q add ../s s; cd s`, "s", true},
		{"storage in the repository's config", global + `repo w; git -C w config lfs.storage "$PWD/store"; cd w`, ".", true},
		{"storage in the global config", global + `git config --global lfs.storage "$PWD/store"; repo w; cd w`, ".", false},
		{"storage behind a link", global + `repo w; mkdir store; rm -rf w/.git/lfs; ln -s "$PWD/store" w/.git/lfs; cd w`, ".", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, c.script+lfsFiles)
			in := func(script string, flags ...string) harness.Result {
				t.Helper()
				return g.inside("cd "+c.dir+";"+script, append(flags, "--env", "GIT_CONFIG_NOSYSTEM=1")...)
			}
			in(lfsReads).WantOut("30000\n").WantNowhere("supctl:")
			const all, want = lfsReads + ";" + lfsWrites, "30000\n40000\n30000\n1\nnew\n"
			in(all, "--git", "private", "--cow").WantOut(want)
			if c.shared {
				in(all, "--git", "shared").WantOut(want).WantNowhere("supctl:")
				g.want("cd w/"+c.dir+"; rm b.bin; git checkout -q b.bin; cut -c-3 b.bin", "new")
			}
		})
	}
}

func TestLFSWorksFromTheSystemConfig(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	g := newGitShell(t, harness.Start(t).Caller, `git config --system filter.lfs.process; repo w; cd w`+lfsFiles)
	g.inside(lfsReads + "; git lfs ls-files -n").WantOut("30000\na.bin\n")
	g.inside(lfsWrites, "--git", "private").WantOut("40000\n30000\n1\nnew\n")
	g.host("touch w/a.bin")
	g.Sh("git status --porcelain a.bin", "--workspace", "w:ro", "--git", "shared").WantCode(0).WantOut("")
}

func TestHostsLFSObjectsAreShownReadOnly(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	g := newGitUser(t, harness.Start(t).Caller, `git lfs install --skip-repo; repo w; cd w`+lfsFiles)
	const sums = `find w/.git/lfs/objects -type f -exec sha256sum {} + | sort`
	before := g.host(sums)
	g.inside(`find .git/lfs -type f 2>/dev/null | wc -l; git checkout -q HEAD~ -- a.bin; git reset -q --hard
		for f in $(find .git/lfs /run/cordon/git/settings -type f -size +100k); do
			if { chmod u+w $f && echo junk > $f; } 2>/dev/null; then printf y; else printf n; fi
		done`, "--git", "private").WantOut("0\nyynn")
	g.want(sums, before)
}

func TestLFSStatusNeedsNoRoomForTheFiles(t *testing.T) {
	harness.NativeOnly(t, harness.OwnUse)
	testenv.RequireTool(t, "git-lfs")
	g := newGitUser(t, harness.Start(t).Caller, `git lfs install --skip-repo; repo w; cd w
		git lfs track '*.bin'; head -c 26M /dev/zero > a.bin; git add .; git commit -qm large; touch -d tomorrow a.bin`)
	g.inside("git status --porcelain", "--memory", "32MiB").WantCode(0).WantOut("")
}

func TestWithoutGitLFSItsFilesAreRestoredAndChangesRefused(t *testing.T) {
	lfs := testenv.RequireTool(t, "git-lfs")
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git lfs install --local --skip-repo`+lfsFiles)
	image := []string{"--image", g.gitImage()}
	for _, flags := range [][]string{{"--git", "private", "--hide", lfs}, append(image, "--git", "private", "--root"), append(image, "--git", "shared")} {
		g.inside(lfsReads+`; git checkout -q HEAD~ -- a.bin; wc -l < a.bin; git reset -q --hard; wc -l < a.bin
			tr 1 2 < a.bin > x; mv x a.bin; git status --porcelain; git add a.bin || echo refused; git checkout -q a.bin; git status --porcelain`,
			slices.Clip(flags)...).WantOut("30000\n30000\n40000\n M a.bin\nrefused\n").WantErr("a.bin: git cannot store changes")
	}
}

func TestPlantedLFSStorageShowsNothingElse(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	g := newGitUser(t, harness.Start(t).Caller, `git lfs install --skip-repo; repo other; mkdir -p docs/objects; echo $url > docs/objects/key
		(cd other; git lfs track '*.bin'; echo $url > a.bin; git add .); repo w`)
	for _, plant := range []string{
		`git config lfs.storage "$top/docs"`, `git config lfs.storage "$top/other/.git"`, `git config lfs.storage "$top/other/.git/lfs"`,
		`git config --unset lfs.storage; rm -rf .git/lfs; ln -s "$top/docs" .git/lfs`,
	} {
		g.host(`top=$PWD; cd w; ` + plant)
		g.inside(`find /run/cordon/git/settings/ -path '*/lfs/objects/*'`).WantOut("").WantErr("LFS objects", "cannot be read")
	}
}
