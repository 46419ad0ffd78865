package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestCowApplyKeepsHoles(t *testing.T) {
	s := harness.Start(t)
	// No machine could read these in the time that the test has.
	b := newCowBed(t, s.Caller, "truncate -s 1T disk").launch(makeSparse + "; truncate -s 1T new; echo end >>new; echo start 1<>disk")
	reviewed := b.diff().GetDigest()
	b.inside("truncate -s 2T disk")
	b.box.Supctl("apply", "--digest", reviewed).WantCode(125).WantErr("review them again")
	b.inside("truncate -s 1T disk")
	b.box.Supctl("apply", "--digest", reviewed).OK()
	b.onHost(`[ $(du -ck disk new | tail -1 | cut -f1) -lt 64 ]` + checkSparse)
	b.Host("sh", "-c", "head -c 6 disk; tail -c 4 new; stat -c %s disk").WantOut("start\nend\n1099511627776\n")
	b.wantChanges()
}

func TestCowParallelAppliesOfDistinctFilesAreNoConflict(t *testing.T) {
	s := harness.Start(t)
	for name, setup := range map[string]string{
		"a small workspace": "",
		// The launch does not wait for the directories after these.
		"a large workspace": "seq -f filler%g 2500 | xargs touch",
	} {
		t.Run(name, func(t *testing.T) {
			b := newCowBed(t, s.Caller, "mkdir -p src/ro; for i in $(seq 24); do echo old >src/old$i; done; chmod 555 src/ro; "+setup)
			b.Host("sh", "-c", `for lane in 0 6 12 18; do for n in $(seq 6); do i=$((lane+n))
				supctl run --name job$i --workspace . --cow -- sh -ec "mkdir -p out; chmod u+w src/ro; echo $i | tee top$i out/$i src/new$i src/ro/$i src/old$i; chmod u-w src/ro" >/dev/null &&
				supctl apply job$i && echo ok; done & done; wait`).WantOut(strings.Repeat("ok\n", 24))
			b.Host("sh", "-c", "cat top* out/* src/new* src/old* src/ro/* | grep -vc old; stat -c %a src/ro").WantOut(fmt.Sprint(5*24, "\n555\n"))
			wantNoChangeSets(t, s)
		})
	}
}

func TestCowApplyOfOneHardLinkOrATouchIsNoConflictForTheRest(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "echo old >a; ln a b; echo old >c").launch("for f in a b c; do echo $f >$f; done")
	b.box.Supctl("apply", "a").OK()
	b.onHost("touch c")
	b.box.Supctl("apply").OK()
	b.Host("cat", "a", "b", "c").WantOut("a\nb\nc\n")
}

func TestCowDirectoriesThatWereNotSurveyedHaveOnlyTrueConflicts(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir -p a/d a/swapped a/other; for f in d/gone d/f swapped/f other/f; do echo $f >a/$f; done")
	b.launch("cd a; echo more | tee -a d/gone d/f d/new swapped/f").box.Teardown()
	harness.WriteFile(t, harness.Root, s.StateDir+"/changes/"+b.box.ID+"/base.jsonl", "")
	b.onHost("touch new; cd a; rm d/gone; mv swapped was; mv other swapped; touch swapped/new")
	b.box.Supctl("apply").WantCode(125).WantErr(`"a/d/gone" (deleted`, `"a/swapped/f" (its directory`)
	b.box.Supctl("apply", "a/d/f", "a/d/new").OK()
}

func TestCowApplyThatStoppedBetweenAFileAndADirectoryGoesOn(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir m tofile; echo 0 >todir; echo 0 >tofile/f")
	b.launch("echo 1 >m/f; rm -r todir tofile; mkdir -p todir/sub; echo 1 >todir/sub/f; echo 1 >tofile").box.Teardown()
	harness.Check(t, os.Chown(b.dir+"/m", 0, 0))
	b.box.Supctl("apply").WantCode(125).WantErr(`"m/f": permission denied`)
	b.Host("ls").WantOut("m\n")
	harness.Check(t, os.Chown(b.dir+"/m", int(harness.Alice.UID), 0))
	b.box.Supctl("apply").OK()
	b.Host("cat", "m/f", "todir/sub/f", "tofile").WantOut("1\n1\n1\n")
}
