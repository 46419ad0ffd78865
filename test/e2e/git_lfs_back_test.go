package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	lfsUser = "git lfs install --skip-repo >/dev/null\n"
	// lfsObjectOf defines a function that prints where the sandbox keeps a file's LFS object.
	lfsObjectOf = `object() { sha256sum < $1 | sed -E 's|(..)(..)(.*)  -|.git/lfs/objects/\1/\2/\1\2\3|'; };`
)

func TestLFSObjectsComeBackToTheHostsStore(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	s := harness.Start(t)
	for name, script := range map[string]string{
		"usual place":          `repo w; cd w` + lfsFiles,
		"first use":            `repo w`,
		"linked worktree":      `repo r; git -C r worktree add -q ../w; cd w` + lfsFiles,
		"storage yet to exist": `repo w; git config --global lfs.storage "$PWD/big/store"`,
		"storage behind a link": `repo w; mkdir store; rm -rf w/.git/lfs; ln -s "$PWD/store" w/.git/lfs
			cd w` + lfsFiles,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, lfsUser+script)
			run := g.inside(`git lfs track '*.bin'; for n in 100 200; do seq $n > b.bin; git add .; git commit -qm $n; done`, "--git", "private", "--cow").
				WantCode(0).WantErr("2 LFS objects arrived")
			g.follow(run)
			g.want("cd w; rm b.bin; git checkout -q .; wc -l < b.bin; git cat-file --filters HEAD~:b.bin | wc -l; git lfs fsck; cd ..; find . -name 'tmp_*'", "200\n100\nGit LFS fsck OK")
		})
	}
}

func TestDamagedLFSObjectHoldsBackOnlyTheRefsThatNeedIt(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	testenv.RequireTool(t, "git-lfs")
	s := harness.Start(t)
	for name, damage := range map[string]string{
		"other content": `echo forged > $(object b.bin)`,
		"a link":        `ln -s $top/secret $(object b.bin)`,
		"a FIFO":        `mkfifo $(object b.bin)`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, lfsUser+`seq 7 > secret; repo w; cd w`+lfsFiles)
			g.inside(lfsObjectOf+`git checkout -qb good; seq 5 > c.bin; git add .; git commit -qm good
				git checkout -qb bad; seq 7 > b.bin; git add .; git commit -qm bad; rm -f $(object b.bin); top=`+g.dir+";"+damage, "--git", "private").
				WantCode(0).WantErr("heads/bad", "needs the LFS object", "they are kept")
			g.want(gitArrived+"; cd w;"+lfsObjectOf+"cmp c.bin $(object c.bin); test ! -e $(object b.bin); find .git -name 'tmp_*'", "heads/good good")
		})
	}
}

func TestAgentsEditStashAndCommitLoseNothing(t *testing.T) {
	testenv.RequireTool(t, "git-lfs")
	g := newGitUser(t, harness.Start(t).Caller, lfsUser+`mkdir -p home/.config/git up; echo '*.secret' > home/.config/git/ignore
		(cd up; repo docs; repo lib; cd lib`+lfsFiles+`)
		repo w; cd w`+lfsFiles+`
		git submodule -q add "$PWD/../up/lib" lib; git submodule -q add "$PWD/../up/docs" docs; git commit -qm submodules
		git submodule -q deinit docs; rm -r .git/modules/docs
		echo key > api.secret; echo mine >> a; seq 50000 > a.bin`)
	run := g.withUpstreams(`git stash -qm "the user's"
		echo attempt >> d/b; git stash -qm attempt
		git submodule -q update --init docs; (cd docs; echo page > page; git add .; git commit -qm page)
		(cd lib; seq 600 > model.bin; git add -A; git commit -qm model)
		seq 700 > draft.bin; git add -A; git commit -qm draft
		git rm -q draft.bin; seq 800 > final.bin; git add -A; git commit -q --amend -m final
		git clean -qfd; git status --porcelain`).WantCode(0).WantOut("").WantNowhere("kept")

	g.host("cd w;" + gitPrune + "git submodule -q foreach '" + gitPrune + "'")
	g.host(g.advice(run, "/w && test") + ";" + g.advice(run, "/lib && test"))
	g.want(`cd w; git status --porcelain; git log -1 --format=%s; cat api.secret; git log --all --format=%s -- api.secret
		git submodule -q foreach git log -1 --format=%s`, "final\nkey\npage\nmodel")
	g.want(`cd w; rm final.bin lib/model.bin; git checkout -q .; git -C lib checkout -q .; cat final.bin lib/model.bin | wc -l`, "1400")
	g.want("cd w; git cat-file --filters $("+g.advice(run, " log ")+" --format=%H | tail -1):draft.bin | wc -l", "700")
	g.want("cd w; for stash in $("+g.advice(run, "for-each-ref")+` | cut -d' ' -f1); do git stash apply -q $stash; done
		tail -qn1 a d/b a.bin; git fsck --no-dangling; git lfs fsck; cd ..;`+gitLeftovers, "mine\nattempt\n50000\nGit LFS fsck OK")
}
