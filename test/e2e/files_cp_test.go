package e2e

import (
	"os"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestCpCarriesATreeInAndOutUnchanged(t *testing.T) {
	const describe = `find . -printf '%p %y %m %l\n' | sort; find . -type f -exec cat {} + | sort | cksum`
	s := harness.Start(t)
	user := s.In(s.TempDir())
	user.Host("sh", "-ec", `umask 022; mkdir -p tree/empty tree/a/sealed; cd tree
		seq 300000 >a/big; echo x >a/sealed/f; echo y >"$(printf 'odd \377\033[2J')"; echo z >run; touch nothing
		ln -s a/big rel; ln -s /no/where dangling; chmod 750 run; chmod 400 a/sealed/f; chmod 500 a/sealed`).OK()
	want := user.Host("sh", "-c", "export LC_ALL=C; cd tree; "+describe).Stdout
	box := user.Launch()

	if r := user.Supctl("cp", "tree", box.ID+":").WantOut(""); r.Stderr != "" {
		t.Errorf("with no terminal, cp wrote %q", r.Stderr)
	}
	box.Sh("export LC_ALL=C; cd tree; " + describe).WantOut(want)
	user.Host("sh", "-c", "export LC_ALL=C; umask 022; supctl cp $0:tree back && cd back && "+describe, box.ID).WantOut(want)
}

func TestCpFollowsTheUsualRulesForItsDestination(t *testing.T) {
	s := harness.Start(t)
	const fixture = `mkdir -p src/d dst/dir; echo new >src/f; echo new >src/d/g; ln -s f src/link; echo old >dst/file; echo old >dst/dir/kept`
	const show = `cd dst; grep -r new . | sort; find . -type l; cat dir/kept`
	for _, c := range []struct{ flag, src, dst, made, refusal string }{
		{src: "f", dst: "name", made: "./name:new\n"},
		{src: "f", dst: "file", made: "./file:new\n"},
		{src: "f", dst: "dir", made: "./dir/f:new\n"},
		{src: "d", dst: "name", made: "./name/g:new\n"},
		{src: "d/", dst: "dir", made: "./dir/d/g:new\n"},
		{src: "d/.", dst: "dir", made: "./dir/g:new\n"},
		{src: "link", dst: "dir/", made: "./dir/link\n"},
		{flag: "-L", src: "link", dst: "dir", made: "./dir/link:new\n"},
		{src: "f", dst: "name/", refusal: "there is no directory"},
		{src: "d", dst: "file", refusal: "not a directory"},
		{src: "gone", dst: "dir", refusal: "no such file"},
	} {
		t.Run(c.flag+" "+c.src+" to "+c.dst, func(t *testing.T) {
			user := s.T(t).In(s.TempDir())
			box := user.Launch()
			defer box.Teardown()
			user.Host("sh", "-c", fixture).OK()
			box.Sh(fixture).OK()
			for _, operands := range [][]string{{"src/" + c.src, box.ID + ":dst/" + c.dst}, {box.ID + ":src/" + c.src, "dst/" + c.dst}} {
				if c.flag != "" {
					operands = append(operands, c.flag)
				}
				if r := user.Supctl(append([]string{"cp"}, operands...)...); c.refusal != "" {
					r.WantCode(125).WantErr(c.refusal)
				} else {
					r.OK()
				}
			}
			user.Host("sh", "-c", show).WantOut(c.made + "old\n")
			box.Sh(show).WantOut(c.made + "old\n")
		})
	}
}

func TestCpOutNeverWritesThroughALinkThatTheSandboxMade(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir(harness.File{Name: "private/profile", Content: "mine"})
	user, box := s.In(home), s.Launch()
	box.Sh("mkdir out && ln -s ../private out/dir && ln -s " + home + "/private/profile out/file && ln -s private top").OK()
	user.Supctl("cp", box.ID+":out", ".").OK()
	user.Supctl("cp", box.ID+":top", ".").OK()

	box.Sh("rm out/* top && echo theirs >out/file").OK()
	user.Supctl("cp", box.ID+":out", ".").OK()
	user.Host("cat", "out/file").WantOut("theirs\n")
	box.Sh("mkdir out/dir top && echo theirs | tee out/dir/profile top/profile").OK()
	user.Supctl("cp", box.ID+":out", ".").WantCode(125).WantErr("out/dir", "not a directory")
	user.Supctl("cp", box.ID+":top", ".").WantCode(125).WantErr("top", "not a directory")
	user.Supctl("cp", box.ID+":top/.", "top").WantCode(125).WantErr("symbolic link")
	user.Host("sh", "-c", "ls -A private; cat private/profile").WantOut("profile\nmine")

	// The user can still say that the link is meant.
	user.Supctl("cp", box.ID+":top/.", "top/").OK()
	user.Host("cat", "private/profile").WantOut("theirs\n")
}

func TestCpCopiesWhatItCanAndNamesTheRestSafely(t *testing.T) {
	s := harness.Start(t)
	user, box := s.In(s.TempDir()), s.Launch()
	box.Sh(`echo ok >good; mkfifo "$(printf 'pipe\033[2J')"; touch shut; chmod 0 shut`).OK()
	user.Supctl("cp", box.ID+":", "out").WantCode(125).WantErr(`skipping pipe\x1b[2J`, "/workspace/shut", "incomplete").WantNowhere("\x1b")
	user.Host("ls", "-A", "out").WantOut("good\n")
	box.Exec("chmod", "600", "shut").OK()
	user.Supctl("cp", box.ID+":", "out").OK()
	user.Host("ls", "-A", "out").WantOut("good\nshut\n")
}

func TestCpTakesStdinAndStdoutAndWantsOneSandboxSide(t *testing.T) {
	s := harness.Start(t)
	user, box := s.In(s.TempDir()), s.Launch()
	user.Input("piped").Supctl("cp", "-", box.ID+":f").OK()
	user.Supctl("cp", box.ID+":f", "./a:b").OK()
	user.Supctl("cp", "./a:b", box.ID+":g").OK()
	user.Supctl("cp", box.ID+":g", "-").WantOut("piped")
	user.Supctl("cp", "a", "b").WantCode(125).WantErr("ID:PATH")
	user.Supctl("cp", box.ID+":f", box.ID+":h").WantCode(125).WantErr("ID:PATH")
}

func TestInterruptedCpLeavesTheOldFileAlone(t *testing.T) {
	s := harness.Start(t)
	dir, box := s.TempDir(harness.File{Name: "f", Content: "old"}), s.Launch()
	box.Exec("truncate", "-s", "4G", "f").OK()
	copying := s.In(dir).Background("cp", box.ID+":f", ".")
	testenv.Eventually(t, "the copy to begin", func() bool {
		entries, _ := os.ReadDir(dir)
		return len(entries) == 2
	})
	copying.Signal(syscall.SIGINT)
	copying.Wait().WantCode(130)
	s.In(dir).Host("sh", "-c", "ls -A; cat f").WantOut("f\nold")
}

func TestCpShowsProgressOnATerminal(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	box.Sh("truncate -s 1M a; truncate -s 2M b").OK()
	terminal := supctlOnTerminal(t, s.In(s.TempDir()), "cp", box.ID+":", "out")
	terminal.expect("copied 2 of 2 files, 3MiB of 3MiB")
	terminal.Wait().WantCode(0)
}

func TestCpOutGoesOnPastADirectoryInAFilesPlace(t *testing.T) {
	s := harness.Start(t)
	user, box := s.In(s.TempDir()), s.Launch()
	box.Sh("for i in $(seq 20); do touch file$i clash$i; done").OK()
	user.Host("sh", "-ec", "for i in $(seq 20); do mkdir clash$i; done").OK()
	user.Supctl("cp", box.ID+":", ".").WantCode(125).WantErr("clash7: is a directory", "after 20 errors")
	user.Host("sh", "-ec", "ls -A | wc -l").WantOut("40\n")
}

func TestCpOutNeverPutsAStandInOverTheHostsFile(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "git init -q; git remote add origin https://a.test/r; echo secret >.env")
	b.box = b.Launch("--workspace", b.dir, "--cow", "--hide", ".env")
	b.inside("echo new >.gitignore")
	b.Supctl("cp", b.box.ID+":.", ".").WantCode(0).WantErr("skipping .env", "skipping .git:")
	b.Supctl("cp", b.box.ID+":.env", ".").WantCode(125).WantErr("hidden")
	b.Host("sh", "-ec", "cat .env .gitignore; git remote").WantOut("secret\nnew\norigin\n")
	b.Supctl("cp", b.box.ID+":.git", "view").OK()
	b.Host("test", "-f", "view/HEAD").OK()
}

func TestCpExplainsATildeAndAMissingHostDirectory(t *testing.T) {
	s := harness.Start(t)
	user := s.In(s.TempDir(harness.File{Name: "f", Content: "x"}))
	box := user.Launch()
	user.Supctl("cp", "f", box.ID+":~/f").WantCode(125).WantErr("give the whole path")
	box.Sh("test ! -e ./~").OK()
	user.Supctl("cp", "f", box.ID+":./~/f").OK()
	user.Supctl("cp", box.ID+":./~/f", "-").WantOut("x")
	user.Supctl("cp", box.ID+":./~/f", "no/dir/f").WantCode(125).WantErr("there is no directory no/dir on the host")
}
