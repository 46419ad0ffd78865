package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	// diskFill writes until its disk is full, and prints the sum of what was accepted.
	diskFill = `fill() { yes "$1" 2>/tmp/why >"$1" || true; grep -q 'No space left' /tmp/why; sync "$1"; cksum <"$1"; }; `
	// diskOverhead is the most that an image takes beyond its contents.
	diskOverhead = 5 << 20
)

// smallState puts the state directory on a filesystem of its own.
func smallState(t *testing.T, megabytes int) harness.Option {
	t.Helper()
	dir := harness.TempDir(t, harness.Root)
	for _, argv := range [][]string{
		{testenv.RequireTool(t, "mkfs.ext4"), "-q", "-m0", "-b4096", dir + "/image", fmt.Sprint(megabytes, "M")},
		{"mkdir", dir + "/state"}, {"mount", "-o", "loop", dir + "/image", dir + "/state"},
	} {
		if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%q: %v: %s", argv, err, out)
		}
	}
	t.Cleanup(func() { harness.Check(t, unix.Unmount(dir+"/state", unix.MNT_DETACH)) })
	return func(s *harness.Supervisor) { s.StateDir = dir + "/state" }
}

// fillState takes all the room that is left in the state directory, until free is called.
func fillState(t *testing.T, s *harness.Supervisor) (free func()) {
	t.Helper()
	filler := s.StateDir + "/lost+found/filler"
	s.As(harness.Root).Host("sh", "-c", "for size in 1M 4k 4k; do dd if=/dev/zero bs=$size count=1024 >>"+filler+"; sync -f "+filler+"; done").WantErr("No space left")
	return func() { harness.Check(t, os.Remove(filler)) }
}

// loopDevices counts those that have an image of the supervisor's.
func loopDevices(s *harness.Supervisor) (n int) {
	paths, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range paths {
		if file, _ := os.ReadFile(path); strings.Contains(string(file), s.StateDir+"/") {
			n++
		}
	}
	return n
}

func awaitLoopDevices(t *testing.T, s *harness.Supervisor, want int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(want, " loop devices"), func() bool { return loopDevices(s) == want })
}

func diskOf(s *harness.Supervisor, box harness.Sandbox) string {
	return filepath.Join(s.StateDir, "changes", box.ID, "disk.img")
}

// wantShrunk checks that an image is sound, and takes about the room of its contents.
func wantShrunk(t *testing.T, s *harness.Supervisor, image string, contents int64) {
	t.Helper()
	awaitLoopDevices(t, s, 0)
	var stat syscall.Stat_t
	harness.Check(t, syscall.Stat(image, &stat))
	if taken := stat.Blocks * 512; taken < contents || taken > contents+diskOverhead {
		t.Errorf("%d bytes are kept in %d", contents, taken)
	}
	s.As(harness.Root).Host(testenv.RequireTool(t, "e2fsck"), "-fn", image).OK()
}

func TestDiskThatIsFullKeepsItsWorkAndStopsNobodyElse(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	b := newCowBed(t, s.Caller, "").launch("true")
	sum := b.inside(diskFill + "fill big")
	g := newGitShell(t, s.Caller, `repo w`)
	private := g.launch("--git", "private")
	private.Sh(gitCommit).OK()
	private.Sh("set -e; " + diskFill + "fill .git/big").OK()

	bob := newGitShell(t, s.As(harness.Bob), `repo w`)
	bob.inside(gitCommit, "--git", "private", "--cow").WantCode(0).WantErr("1 new commit arrived")
	b.Sh("echo more >f", "--workspace", ".", "--cow").OK()

	private.Teardown()
	g.want(gitArrived, "heads/main work")
	b.box.Supctl("apply").OK()
	if got := b.onHost("cksum <big"); got != sum || len(sum) < len("1 10000000") {
		t.Errorf("the sandbox wrote %q, and the host got %q", sum, got)
	}
}

func TestDiskLosesNothingWhenTheHostFillsUpBeneathIt(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	b := newCowBed(t, s.Caller, "").launch(`python3 -c '
import os
f = os.open("sparse", os.O_CREAT | os.O_WRONLY); os.posix_fallocate(f, 0, 16 << 20)
for at in range(0, 16 << 20, 16384): os.pwrite(f, b"x", at)
os.fsync(f); os.unlink("sparse")'; sync -f .`)
	free := fillState(t, s)
	sum := b.inside(diskFill + "mkdir d; (cd d; seq 500 | xargs touch); fill big")
	b.box.Teardown()
	free()
	defer fillState(t, s)()
	b.box.Supctl("apply").OK()
	b.Host("sh", "-c", "cksum <big; ls d | wc -l").WantOut(sum + "\n500\n")
	wantNoChangeSets(t, s)
}

func TestDisksOfManySandboxesLeaveRoomForOthers(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, smallState(t, 256))
	b := newCowBed(t, s.Caller, "")
	var boxes []harness.Sandbox
	for n := range 24 {
		boxes = append(boxes, b.launch(fmt.Sprint("ls; echo ", n, " >mine")).box)
	}
	if n := loopDevices(s); n > 4 {
		t.Errorf("they have %d loop devices", n)
	}
	// One that shares a disk sees only its own files, and frees them when it goes.
	boxes[23].Sh("ls; cat mine; head -c 16M /dev/zero >big").WantOut("mine\n23\n")
	boxes[23].Teardown()
	boxes[23].Supctl("discard").OK()
	for _, box := range boxes[:23] {
		box.Sh("cat /dev/zero >big").WantErr("No space left")
	}
	for range 8 {
		if b.Sh("cat /dev/zero >big", "--workspace", ".", "--cow").Code == 125 {
			break
		}
	}
	b.Sh("true", "--workspace", ".", "--cow").WantCode(125).WantErr("no room for another", "supctl changes")
	b.Sh("true", "--workspace", ".").OK()
	newCowBed(t, s.As(harness.Bob), "").launch("head -c 8M /dev/zero >f").box.Teardown()

	for _, box := range boxes[:23] {
		box.Teardown()
	}
	awaitLoopDevices(t, s, 0)
	for _, id := range strings.Fields(b.Supctl("changes", "-q").OK()) {
		if id != boxes[7].ID {
			b.Supctl("discard", id).OK()
		}
	}
	b.Sh("head -c 16M /dev/zero >big; rm big", "--workspace", ".", "--cow").OK()
	boxes[7].Supctl("apply").OK()
	b.Host("cat", "mine").WantOut("7\n")
}

func TestDiskOfAKeptSetTakesTheRoomOfItsContents(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("head -c 30M /dev/zero >gone; sync gone; rm gone; head -c 3M /dev/urandom >f")
	sum := b.inside("cksum f")
	b.box.Teardown()
	wantShrunk(t, s, diskOf(s, b.box), 3<<20)
	b.box.Supctl("apply").OK()
	b.Host("cksum", "f").WantOut(sum + "\n")
	awaitLoopDevices(t, s, 0)
}

func TestDiskOutlivesTheSupervisorOnOneDeviceAndLeavesNone(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 16MiB}"))
	signals := s.TempDir()
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--git", "private", "--cow", "--mount", signals+":/signals:rw")
	box.Sh(gitCommit).OK()
	box.Sh("set -e; until [ -e /signals/go ]; do sleep 0.02; done; "+diskFill+"fill big >/signals/new; mv /signals/new /signals/sum", "--detach").OK()
	if table := harness.ReadFile(t, fmt.Sprintf("/proc/%d/mountinfo", s.PID())); strings.Contains(table, s.StateDir) {
		t.Errorf("the host's mounts are\n%s", table)
	}
	s.Kill()
	harness.WriteFile(t, harness.Alice, signals+"/go", "")
	testenv.Eventually(t, "the disk to be full", func() bool { return harness.Exists(signals + "/sum") })
	s.Restart()
	box.Supctl("diff").WantOutHas("big")
	g.export(box.ID).OK()
	awaitLoopDevices(t, s, 1)

	s.PowerOff()
	awaitLoopDevices(t, s, 0)
	s.Restart()
	g.export(box.ID).OK()
	box.Supctl("apply").OK()
	g.want("cksum <w/big", strings.TrimSpace(harness.ReadFile(t, signals+"/sum")))
	wantNoChangeSets(t, s)
	awaitLoopDevices(t, s, 0)
}

func TestDiskIsRecoveredAfterAPowerFailure(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	b := newCowBed(t, s.Caller, "").launch("mkdir d; echo synced >d/f; sync d/f d .")
	// A copy of a mounted image is what a power failure would leave.
	root, copied := s.As(harness.Root), harness.TempDir(t, harness.Root)+"/image"
	root.Host("cp", "--sparse=always", diskOf(s, b.box), copied).OK()
	root.Host("fallocate", "-l", "64MiB", copied).OK()
	s.PowerOff()
	awaitLoopDevices(t, s, 0)
	root.Host("mv", copied, diskOf(s, b.box)).OK()
	s.Restart()
	wantShrunk(t, s, diskOf(s, b.box), 0)
	b.box.Supctl("apply").OK()
	b.Host("cat", "d/f").WantOut("synced\n")
}

func TestCowRunDoesNotSyncTheStateFilesystem(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	unrelated, err := os.Create(s.StateDir + "/lost+found/unrelated")
	harness.Check(t, err)
	defer unrelated.Close()
	b := newCowBed(t, s.Caller, "")
	var stat unix.Cachestat_t
	isDirty := func() bool {
		if err := unix.Cachestat(uint(unrelated.Fd()), &unix.CachestatRange{}, &stat, 0); err != nil {
			testenv.Unavailable(t, "cachestat is there from Linux 6.5 on: %v", err)
		}
		return stat.Dirty > 0
	}
	// Anybody's sync cleans it, so once is proof enough.
	for range 5 {
		_, err = unrelated.Write(make([]byte, 1<<20))
		harness.Check(t, err)
		b.Sh("true", "--workspace", ".", "--cow").OK()
		b.Sh("echo kept >f", "--workspace", ".", "--cow").OK()
		if isDirty() {
			return
		}
	}
	t.Error("each run wrote out an unrelated file")
}

// withoutLoopDevices gives the supervisor a /dev with only the basic nodes, as in a container.
func withoutLoopDevices() harness.Option {
	return harness.Wrapper("unshare", "-m", "sh", "-ec",
		`mount -t tmpfs -o mode=755 dev /dev; for node in null:3 zero:5 full:7 random:8 urandom:9; do mknod -m 666 /dev/${node%:*} c 1 ${node#*:}; done; mknod -m 666 /dev/tty c 5 0; exec "$@"`, "sh")
}

func TestWithoutLoopDevicesTheLaunchSaysSoOrIsRefused(t *testing.T) {
	s := harness.Start(t, withoutLoopDevices())
	g := newGitShell(t, s.Caller, `repo w`)
	g.inside(gitCommit, "--git", "private", "--cow").WantCode(0).WantErr("1 new commit arrived", "only the supervisor's free space bounds", "no loop devices")
	g.Supctl("apply", g.Supctl("changes", "-q").OK()).OK()
	if out := s.Supctl("doctor").Stdout; !strings.Contains(out, "no loop devices") {
		t.Errorf("doctor says\n%s", out)
	}
	s.Reload("disks: {enabled: false}")
	g.inside("true", "--cow").WantCode(0).WantNowhere("loop")
	s.Reload("disks: {size: 1GiB}")
	g.inside("true", "--cow").WantCode(125).WantErr("the operator has set the size", "no loop devices")
	wantNoChangeSets(t, s)
}
