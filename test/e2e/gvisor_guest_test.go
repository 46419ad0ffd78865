package e2e

import (
	"fmt"
	"path"
	"runtime"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestUnderGVisorFileCallsKeepExtendedAttributes(t *testing.T) {
	harness.Runsc(t)
	s := harness.Start(t)
	flags := []string{"--isolation", "gvisor", "--tmpfs", "/own:8MiB"}
	plain := filesLaunch(t, s.Caller, append(flags, "--workspace", s.TempDir()+":/w")...)
	root := filesLaunchWithUsers(t, s, flags...)
	beside := filesLaunchWithUsers(t, s, append(flags, "--workspace", s.TempDir()+":/w")...)
	for _, c := range []struct {
		filesBox
		dir string
	}{{plain, "/w/d"}, {plain, "/tmp/d"}, {plain, "/own/d"}, {root, "/d"}, {root.as("ann"), "d"}, {beside.as("ann"), "d"}} {
		want := func(info *cordonv1.FileInfo, err error) {
			t.Helper()
			harness.Check(t, err)
			note := map[string]string{"noted": "\x00\xff", "moved": "\x00\xff"}[path.Base(string(info.GetPath()))]
			if string(info.GetAttributes()["note"]) != note {
				t.Errorf("in %s, got %v, and want the note %q", c.dir, info, note)
			}
		}
		note := client.Attributes(map[string][]byte{"note": {0, 0xff}})
		want(c.api.WriteFile(c.ctx, c.dir+"/noted", strings.NewReader("first"), note))
		harness.Check(t, c.write(c.dir+"/plain", ""))
		want(c.api.WriteFile(c.ctx, c.dir+"/noted", strings.NewReader("text")))
		want(c.api.Stat(c.ctx, c.dir+"/noted"))
		want(c.api.Rename(c.ctx, c.dir+"/noted", c.dir+"/moved"))
		listed := 0
		for info, err := range c.api.ListFiles(c.ctx, c.dir, client.ListFilesOptions{}) {
			want(info, err)
			listed++
		}
		if content, err := c.read(c.dir + "/moved"); listed != 2 || content != "text" {
			t.Errorf("%s has %d files, and one has %q (%v)", c.dir, listed, content, err)
		}
	}
}

func TestUnderGVisorARawTerminalDeliversTheKeysThatSignal(t *testing.T) {
	harness.Runsc(t)
	s := harness.Start(t)
	box := s.Launch("--isolation", "gvisor")
	// There are more keys than the terminal looks at in one go. Afterwards only ISIG is put back.
	const keys, times = "\x03\x1a\x1c\x00", 3000
	script := `stty raw -echo; echo raw; head -c 12000 | od -An -v -tx1 -w4 | uniq -c; stty isig; echo cooked; exec sleep 600`
	id := strings.TrimSpace(box.Supctl("exec", "--detach", "--open-stdin", "-t", "--", "sh", "-c", script).OK())
	press := func(text string) {
		harness.Check(t, s.Client().Sandbox(box.ID).SendInput(t.Context(), id, &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: []byte(text)}}))
	}
	attached := box.Background("attach", id)
	attached.AwaitOut("raw")
	press(strings.Repeat(keys, times))
	attached.AwaitOut("cooked")
	press("\x03")
	attached.Wait().WantCode(130).WantOutHas("3000  03 1a 1c 00")
}

func TestUnderGVisorCtrlSpaceIsNotTakenForAKeyThatIsTurnedOff(t *testing.T) {
	harness.Runsc(t)
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", gVisor, "--", "sh", "-c",
		`stty -icanon -echo quit undef susp undef; echo ready; echo "got:$(head -c 2 | od -An -tx1 | tr -d ' ')"`)
	u.expect("ready")
	u.press("\x00a")
	u.expect("got:0061")
}

func TestUnderGVisorACommandCannotTakeTheGuestsDescriptorsOrLeaveItsLimit(t *testing.T) {
	harness.Runsc(t)
	const take = `import ctypes, os, subprocess
libc, pidfd_getfd = ctypes.CDLL(None, use_errno=True), 438
for pid in subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 1:
    print("taken" if libc.syscall(pidfd_getfd, os.pidfd_open(pid), 0, 0) >= 0 else os.strerror(ctypes.get_errno()))`
	box := harness.Start(t).Launch(gVisor, "--pids", "16")
	box.Exec("python3", "-c", take).WantOut("taken\nOperation not permitted\n")
	box.Exec("unshare", "-Ur", "python3", "-c", take).WantOut("taken\nOperation not permitted\n")
	box.Exec("unshare", "-Urm", "sh", "-c", `mkdir /tmp/m; mount -t tmpfs none /tmp/m && echo mounted
		mount -t cgroup -o pids none /tmp/m; echo $$ >/tmp/m/cgroup.procs; echo max >/tmp/m/cordon/pids.max
		for i in $(seq 32); do sleep 600 & done`).WantFailure().WantOutHas("mounted").WantErr("limit of 16 processes")
}

func TestUnderGVisorAFileThatIsClosedToItsOwnerCanBeOpenedAgain(t *testing.T) {
	s := startWithRunsc(t)
	const script = `for d in . /tmp /v; do mkdir -m 0 $d/d; echo text >$d/f; chmod 0 $d/f; ! cat $d/f && chmod 700 $d/d $d/f && cat $d/f && stat -c %a $d/d; done`
	s.Launch(gVisor, "--workspace", s.TempDir(), "--volume", "v:/v:16MiB").Sh(script).WantOut(strings.Repeat("text\n700\n", 3))
}

func TestUnderGVisorAHiddenFileStaysInPlace(t *testing.T) {
	s := startWithRunsc(t)
	dir := s.TempDir(harness.File{Name: "d/key", Content: "secret"}, harness.File{Name: "d/other"}, harness.File{Name: "free/f"})
	box := s.Launch(gVisor, "--workspace", dir, "--hide", "d/key")
	for _, change := range []string{"rm -f d/key", "mv d/key d/moved", "mv -f d/other d/key", "mv d moved"} {
		box.Sh(change).WantFailure().WantErr("busy")
	}
	box.Sh("mv free moved && rm d/other && cat d/key && ls d").WantOut("key\n")
}

func TestUnderGVisorEmptyFilesFillATmpfs(t *testing.T) {
	startWithRunsc(t).Sh("cd /t; seq 100 | xargs touch && echo fits; seq 1000 | xargs touch", gVisor, "--tmpfs", "/t:1MiB").WantFailure().WantOutHas("fits").WantErr("No space left")
}

func TestUnderGVisorFilesThatItWouldConfuseAreRefused(t *testing.T) {
	harness.Runsc(t)
	// Each tmpfs numbers its files from the start.
	const layers = `cd "$SCRATCH"; mkdir one two plain xino
		for name in one two; do mount -t tmpfs -o mode=755 none $name; mkdir $name/$name; echo $name >$name/$name/f; done
		mount -t overlay -o lowerdir=one:two,xino=off none plain; mount -t overlay -o lowerdir=one:two,xino=on none xino
		cd /; exec "$@"`
	dir := harness.TempDir(t, harness.Alice)
	s := harness.Start(t, harness.Environment("SCRATCH="+dir), harness.Wrapper("unshare", "--mount", "sh", "-ec", layers, "sh"))
	const readBoth = "exec 3<one/f; cat one/f two/f"
	s.Sh(readBoth, gVisor, "--workspace", dir+"/xino").WantOut("one\ntwo\n")
	s.Sh(readBoth, gVisor, "--workspace", dir+"/plain").WantCode(125).WantErr(`"one/f" and "two/f" have one inode number`)
	s.Sh("cat one/f", gVisor, "--workspace", dir+"/plain", "--hide", "two").WantOut("one\n")

	for xino, code := range map[string]int{"on": 0, "off": 125} {
		etc := strings.Replace(layers, "cd /;", "mount -t overlay -o lowerdir=one:two:/etc,xino="+xino+" none /etc; cd /;", 1)
		s := harness.Start(t, harness.Environment("SCRATCH="+harness.TempDir(t, harness.Root)), harness.Wrapper("unshare", "--mount", "sh", "-ec", etc, "sh"))
		s.Sh("cd /etc; " + readBoth).WantOut("one\ntwo\n")
		if got := s.Sh("cd /etc; "+readBoth, gVisor).WantCode(code); code == 0 {
			got.WantOut("one\ntwo\n")
		} else {
			got.WantErr("have one inode number", "xino=on")
		}
	}
}

func TestUnderGVisorAVolumeHasOneWriterUnlessOneNeedsNoLocks(t *testing.T) {
	s := startWithRunsc(t)
	const data, refused = "--volume=data:/data:16MiB", "first can write to the volume data"
	first := s.Launch("--name", "first", data)
	s.Sh("echo native >>/data/f", data).OK()
	s.Sh("echo refused >>/data/f", data, gVisor).WantCode(125).WantErr(refused, "--volume NAME:DST:nolock")
	first.Teardown()

	first = s.Launch("--name", "first", data, gVisor, "--keep", "--disk", "32MiB")
	first.Supctl("fork").WantCode(125).WantErr(refused)
	s.Kill()
	s.Restart()
	s.Sh("echo refused >>/data/f", data).WantCode(125).WantErr(refused)
	s.Sh("echo refused >>/data/f", data, gVisor).WantCode(125).WantErr(refused)
	s.Sh("echo nolock >>/data/f", data+":nolock", gVisor).OK()
	s.Sh("cat /data/f", data+":ro", gVisor).WantOut("native\nnolock\n")

	first.Supctl("stop").OK()
	second := s.Launch("--name", "second", data, gVisor)
	first.Supctl("start").WantCode(125).WantErr("second can write to the volume data")
	second.Teardown()
	first.Supctl("start").OK()
	first.Sh("cat /data/f").WantOut("native\nnolock\n")
}

func TestUnderGVisorASecondAgentInAProjectHasVolumesOfItsOwn(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}\ngvisor: {runsc: "+harness.Runsc(t)+"}"))
	user, home, _ := agentProject(s)
	harness.WriteFile(t, s.User, home+"/.config/cordon/profiles/mine.yaml", "binary: sh")
	note := func(text, then string) []string {
		return []string{"agent", "mine", gVisor, "--", "-c", "for f in ~/note $XDG_CACHE_HOME/note; do echo " + text + " >>$f; cat $f; done; " + then}
	}
	first := user.Background(note("first", "echo ready; exec sleep 600")...)
	first.AwaitOut("ready")
	user.Supctl(note("second", "")...).WantOut("second\nsecond\n").WantErr("another run has the agent's home", ".home2.mine")
	user.Supctl(note("third", "")...).WantOut("second\nthird\nsecond\nthird\n")
}

func TestUnderGVisorOnlyMemoryThatTheHostCannotTakeBackMeetsTheLimit(t *testing.T) {
	harness.Runsc(t)
	box := harness.Start(t).Launch("--isolation", "gvisor", "--memory", "64MiB", "--disk", "256MiB")
	box.Sh("head -c 128M /dev/zero >big && sync big && md5sum <big").WantOut("fde9e0818281836e4fc0edfede2b8762  -\n")
	box.Sh(`python3 -c 'import time; [(n * b"y", time.sleep(0.03)) for n in range(2**20, 2**20 + 100)]'`).WantCode(137).WantErr("the command reached the memory limit")
	box.Sh("true").OK()
}

func TestUnderGVisorARawTerminalInsideTmuxGetsCtrlC(t *testing.T) {
	harness.Runsc(t)
	testenv.RequireTool(t, "tmux")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", gVisor, "--", "tmux", "new-session",
		`stty raw; echo raw; echo "got:$(head -c 3 | od -An -tx1 | tr -d ' ')"; stty -raw; trap 'echo interrupted' INT; echo cooked; while :; do sleep 0.1; done`)
	u.expect("raw")
	u.press("\x03\x1a\x1c")
	u.expect("got:031a1c")
	u.expect("cooked")
	u.press("\x03")
	u.expect("interrupted")
}

func TestUnderGVisorCommandsSeeAsManyProcessorsAsTheyMayUse(t *testing.T) {
	harness.Runsc(t)
	s := harness.Start(t)
	s.Sh("nproc", gVisor, "--cpus", "1").WantOut("1\n")
	s.Sh("nproc", gVisor).WantOut(fmt.Sprintln(runtime.NumCPU()))
}

func TestUnderGVisorEveryForkMeetsThePidLimit(t *testing.T) {
	harness.Runsc(t)
	const forkAll = `import os, signal
made = 0
for _ in range(100):
    try:
        if os.fork() == 0:
            signal.pause()
        made += 1
    except BlockingIOError:
        pass
print(made, flush=True)
signal.pause()`
	s := harness.Start(t)
	box := filesLaunch(t, s.Caller, gVisor, "--pids", "16")
	// The helper for files stays, and must take none of the pids.
	harness.Check(t, box.write("/tmp/before", "text"))
	full := box.Background("exec", "--", "python3", "-c", forkAll)
	if full.AwaitOut("\n"); full.Stdout() != "15\n" {
		t.Errorf("under a limit of 16, one process forked %q more", full.Stdout())
	}
	box.Exec("true").WantCode(125).WantErr("limit of processes")
	harness.Check(t, box.write("/tmp/after", "text"))
}
