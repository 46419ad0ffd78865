package changes

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/test/testenv"
)

// applyVariable has the test binary apply the set in the directory that it names.
const applyVariable = "CORDON_TEST_APPLY"

// openBed returns a helper for the directories upper and host in dir. With a file
// other there, host is taken for a copy of the workspace.
func openBed(t *testing.T, dir string) *helper {
	open := func(name string, flags int) *os.File {
		file, err := os.OpenFile(filepath.Join(dir, name), flags, 0o600)
		check(t, err)
		t.Cleanup(func() { _ = file.Close() })
		return file
	}
	launch, err := os.Stat(dir + "/launch")
	check(t, err)
	var other *changesmsg.Directory
	if _, err := os.Stat(dir + "/other"); err == nil {
		other = &changesmsg.Directory{Inode: 1}
	}
	b, err := loadBase(open(baseFile, os.O_RDWR|os.O_APPEND), launch.ModTime(), other)
	check(t, err)
	b.precise = true
	return &helper{obeyed: obeyed.New(), shown: open("shown", os.O_RDWR|os.O_CREATE), upper: tree{top: open("upper", unix.O_PATH), extraPerm: mayRead}, host: tree{top: open("host", unix.O_PATH)}, base: b, tempName: ".temp"}
}

// makeBed makes a workspace, and an upper layer with each kind of change to it.
func makeBed(t *testing.T, dir string, elsewhere bool) {
	sh := func(script string) {
		cmd := exec.Command("sh", "-ec", "umask 022; "+script)
		cmd.Dir = dir
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	sh(`chmod -R u+rwX .; rm -rf ./*; touch launch base.jsonl; mkdir upper host; cd host; mkdir -p tofile/sub ro mode
		for f in edit del todir tofile/sub/f ro/f; do echo old >$f; done; ln edit twin; chmod 555 ro
		cd ../upper; mkdir -p todir/sub ro mode; for f in edit twin tofile todir/sub/f ro/f; do echo "new $f" >$f; done
		mknod del c 0 0; ln -s edit link; chmod 555 ro todir/sub; chmod 700 mode; chmod 200 tofile`)
	launch := time.Now()
	check(t, os.Chtimes(dir+"/launch", launch, launch))
	awaitTick(t, launch)
	_, err := openBed(t, dir).run(changesmsg.Survey, changesmsg.Query{})
	check(t, err)
	if elsewhere {
		_, err := openBed(t, dir).run(changesmsg.Count, changesmsg.Query{})
		check(t, err)
		sh("touch other; mv host was; cp -rp was host")
	}
}

func describeTree(t *testing.T, dir string) map[string]string {
	found := map[string]string{}
	check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			content, _ := os.ReadFile(path) // A directory has none.
			found[strings.TrimPrefix(path, dir)] = fmt.Sprint(info.Mode(), string(content))
		}
		return err
	}))
	return found
}

func TestApplyThatIsKilledAtAnySystemCallGoesOnWithoutAConflict(t *testing.T) {
	if dir := os.Getenv(applyVariable); dir != "" {
		// strace counts each thread's calls apart.
		runtime.LockOSThread()
		_, err := openBed(t, dir).run(changesmsg.Apply, changesmsg.Query{})
		check(t, err)
		return
	}
	strace := testenv.RequireTool(t, "strace")
	// In memory, where the apply's sync has nobody else's data to wait for.
	dir, err := os.MkdirTemp("/dev/shm", "cordon-test-")
	check(t, err)
	t.Cleanup(func() {
		check(t, errors.Join(exec.Command("chmod", "-R", "u+rwX", dir).Run(), os.RemoveAll(dir)))
	})
	makeBed(t, dir, false)
	_, err = openBed(t, dir).run(changesmsg.Apply, changesmsg.Query{})
	check(t, err)
	want := describeTree(t, dir+"/host")

	for _, elsewhere := range []bool{false, true} {
		for _, call := range []string{"write", "unlinkat", "mkdirat", "symlinkat", "/^renameat", "fchmod", "fchmodat", "syncfs"} {
			for n := 1; ; n++ {
				makeBed(t, dir, elsewhere)
				cmd := exec.Command(strace, "-f", "-o", os.DevNull, "-e", fmt.Sprintf("inject=%s:signal=KILL:when=%d", call, n), os.Args[0], "-test.run=^"+t.Name()+"$")
				cmd.Env = append(os.Environ(), applyVariable+"="+dir)
				out, err := cmd.CombinedOutput()
				if err == nil && n > 1 {
					break
				}
				if cmd.ProcessState.ExitCode() != -1 {
					t.Fatalf("the apply was not killed at %s %d: %v: %s", call, n, err, out)
				}
				summary, err := openBed(t, dir).run(changesmsg.Apply, changesmsg.Query{})
				if got := describeTree(t, dir+"/host"); err != nil || summary.Remaining > 0 || !maps.Equal(got, want) {
					t.Fatalf("after a kill at %s %d (elsewhere: %v), apply gave %+v, %v, and\n%q, want\n%q", call, n, elsewhere, summary, err, got, want)
				}
			}
		}
	}
}
