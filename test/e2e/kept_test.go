package e2e

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	running = cordonv1.SandboxState_SANDBOX_STATE_RUNNING
	stopped = cordonv1.SandboxState_SANDBOX_STATE_STOPPED
)

func keptDir(s *harness.Supervisor, box harness.Sandbox) string {
	return filepath.Join(s.StateDir, "kept/v1", fmt.Sprint(s.User.UID), box.ID)
}

func wantKeptDirs(t *testing.T, s *harness.Supervisor, want int) {
	t.Helper()
	if dirs, _ := filepath.Glob(s.StateDir + "/kept/v1/*/*"); len(dirs) != want {
		t.Errorf("want %d disks and snapshots, got %q", want, dirs)
	}
}

func awaitState(t *testing.T, c harness.Caller, box harness.Sandbox, want cordonv1.SandboxState) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(box.ID, " to be listed as ", want), func() bool {
		for _, listed := range c.List() {
			if listed.GetId() == box.ID {
				return listed.GetState() == want
			}
		}
		return false
	})
}

func stopAndStart(box harness.Sandbox) {
	box.Supctl("stop").OK()
	box.Supctl("start").OK()
}

func TestKeptSandboxOutlastsStopShutdownAndRebootUntilItsTeardown(t *testing.T) {
	for name, c := range map[string]struct{ flags []string }{
		"host":  {},
		"image": {[]string{"--image", imageArchive(t, imageSaying(t, "")), "--root"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			before := s.Footprint()
			box := s.Launch(append(c.flags, "--name", "dev", "--keep", "--disk", "64MiB", "--env", "WORD=kept")...)
			const read, files = "cat f ~/f /tmp/f /var/tmp/f; echo $WORD", "1\n2\n3\n4\nkept\n"
			box.Sh("echo 1 >f; echo 2 >~/f; echo 3 >/tmp/f; echo 4 >/var/tmp/f; setsid sleep 601 &").OK()
			if got := box.Supctl("stop").WantCode(0); got.Stderr != "" {
				t.Errorf("the stop says %q", got.Stderr)
			}
			box.Supctl("stop").OK()
			s.AwaitFootprint(before)
			wantShrunk(t, s, keptDir(s, box)+"/disk.img", 0)
			awaitState(t, s.Caller, box, stopped)
			box.Sh("true").WantCode(125).WantErr("is stopped", "supctl start dev")
			s.Supctl("launch", "--name", "dev").WantCode(125).WantErr("stopped sandbox", "supctl start dev")
			s.As(harness.Bob).Supctl("start", box.ID).WantCode(125).WantErr("no sandbox")
			s.As(harness.Root).Supctl("start", box.ID).WantCode(125).WantErr("only its owner")
			s.Supctl("images", "prune").OK()

			for _, interrupt := range []func(){func() {}, s.Restart, func() { s.PowerOff(); s.Restart() }, func() { box.Supctl("stop").OK(); crashAndRestart(s) }} {
				interrupt()
				awaitState(t, s.Caller, box, stopped)
				s.Supctl("start", "dev").OK()
				box.Sh(read).WantOut(files)
			}
			box.Supctl("start").OK()
			crashAndRestart(s)
			awaitState(t, s.Caller, box, running)
			stopAndStart(box)
			box.Sh(read).WantOut(files)
			box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_STARTED, "")

			box.Supctl("stop").OK()
			box.Teardown()
			box.Teardown()
			wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_TORN_DOWN)
			box.Supctl("start").WantCode(125).WantErr("torn down")
			s.Launch("--name", "dev", "--keep", "--disk", "8MiB").Teardown()
			wantKeptDirs(t, s, 0)
			awaitLoopDevices(t, s, 0)
		})
	}
}

func TestKeptSandboxIsStoppedGentlyByWhatWouldEndAnother(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--keep", "--disk", "16MiB", "--idle-timeout", "2s")
	box.Sh(`setsid sh -c 'trap "echo saved >state; exit" TERM; touch ready; while sleep 0.1; do :; done; sleep 600' >/dev/null 2>&1 &
		until test -e ready; do sleep 0.05; done`).OK()
	awaitState(t, s.Caller, box, stopped)
	if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_STOPPED, ""); e.GetReason() != cordonv1.EventReason_EVENT_REASON_IDLE {
		t.Errorf("it stopped with %v", e)
	}
	box.Supctl("start").OK()
	box.Sh("cat state").WantOut("saved\n")

	s.Sh("echo ran >f", "--keep", "--disk", "16MiB", "--name", "once").WantCode(0).WantErr("supctl start once").WantNowhere("dropped")
	s.Supctl("start", "once").OK()
	s.Supctl("exec", "once", "--", "cat", "f").WantOut("ran\n")

	plain := s.Launch("--disk", "16MiB")
	plain.Supctl("stop").WantCode(125).WantErr("--keep")
	plain.Teardown()
	s.Supctl("launch", "--keep", "--hide", "missing").WantCode(125)
	wantKeptDirs(t, s, 2)
}

func TestKeptSandboxHasItsRulesCountersAndQuotasAfterAReboot(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--keep", "--disk", "16MiB", "--allow", "a.test", "--allow", "*.wild.test", "--max-send", "20KiB")
	const upload = "head -c 12000 /dev/zero | curl -sS --data-binary @- http://b.test/"
	box.Supctl("allow", "b.test").OK()
	box.Supctl("revoke", "a.test").OK()
	box.Supctl("deny", "x.wild.test").OK()
	box.Sh(upload).OK()
	sent := harness.HostCounters(box.Counters(), "b.test").GetTxBytes()
	testenv.Eventually(t, "the counters to be stored", func() bool {
		return strings.Contains(harness.ReadFile(t, keptDir(s, box)+"/record.json"), `"host":"b.test"`)
	})
	s.PowerOff()
	s.Restart()
	if got := harness.HostCounters(box.Counters(), "b.test").GetTxBytes(); got < 12000 || got > sent+1000 {
		t.Errorf("it had sent %d bytes, and now has %d", sent, got)
	}
	box.Supctl("inspect").WantOutHas("b.test", "x.wild.test")

	box.Supctl("start").OK()
	box.Sh("curl -sS http://b.test/ http://y.wild.test/").OK()
	box.Sh("curl -sS http://a.test/").WantFailure()
	box.Sh("curl -sS http://x.wild.test/").WantFailure()
	crashAndRestart(s)
	if got := harness.HostCounters(box.Counters(), "b.test").GetTxBytes(); got <= sent || got > sent+2000 {
		t.Errorf("it had sent %d bytes, and with one more request has %d", sent, got)
	}
	box.Sh(upload).WantFailure().WantErr("quota")
}

func TestKeptSandboxReadsItsSecretsAgainAndStoresNone(t *testing.T) {
	const second, fromFile, added = "ghp_Second0Token0123456789abcdefghijklmn", "file-token-0123456789", "added-token-0123456789"
	s, user := startTrusting(t)
	up, other := routeServe(t, nil), routeServe(t, nil)
	file := s.TempDir(harness.File{Name: "token", Content: "first-" + fromFile}) + "/token"
	box := user.Launch("--keep", "--disk", "16MiB", up.secret(), "--env", "COPY="+realToken, "--route", "name=filed,url="+up.url("")+",file="+file)
	user.Env("ADDED="+added).Supctl("allow", box.ID, "--secret", "env=ADDED,host="+other.host).OK()
	placeholder := box.Sh("echo $TOKEN").OK()
	box.Supctl("stop").OK()
	s.As(harness.Root).Host("grep", "-rla", "-e", fromFile, "-e", added, s.StateDir).WantCode(1)
	// COPY gave the workload this one, so it is in any memory that was saved.
	s.As(harness.Root).Host("grep", "-rla", "--exclude-dir=memory", "-e", realToken, s.StateDir).WantCode(1)

	s.Supctl("start", box.ID).WantCode(125).WantErr("ADDED is not set")
	harness.WriteFile(t, s.User, file, fromFile)
	s.Env("OTHER="+second, "ADDED="+added).Supctl("start", box.ID, "--secret", "TOKEN=OTHER").OK()
	use := func(box harness.Sandbox) {
		box.Sh("curl -fsS " + withToken + up.url("/")).OK()
		up.wantLast("Authorization", "Bearer "+second)
		box.Sh("curl -fsS 127.0.0.1:8787/filed/").OK()
		up.wantLast("Authorization", "Bearer "+fromFile)
		box.Sh(`curl -fsS -H "X-Key: $ADDED" ` + other.url("/")).OK()
		other.wantLast("X-Key", added)
	}
	use(box)
	if got := box.Sh("echo $TOKEN$COPY").OK(); got != placeholder {
		t.Errorf("the placeholder %q has become %q", placeholder, got)
	}
	use(s.Sandbox(s.Supctl("fork", box.ID).OK()))
}

func TestKeptSandboxGoesOnWithItsChangesCommitsAndHeldFiles(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--keep", "--disk", "16MiB", "--git", "sync", "--cow")
	box.Sh(gitCommit + "; echo loose >loose; rm a").OK()
	stopAndStart(box)
	box.Sh("git log -1 --format=%s; git status -s; git add loose; git commit -qm more").WantOut("work\n D a\n?? loose\n")
	s.PowerOff()
	s.Restart()
	box.Supctl("start").OK()
	box.Supctl("stop").OK()
	g.want("cd w; git log -1 --format=%s; cat loose || true", "second")
	box.Supctl("apply").OK()
	g.want("cd w; git log -2 --format=%s; git status -s", "more\nwork\n D a")
	box.Supctl("start").OK()
	box.Sh("git log -1 --format=%s; echo last >last").WantOut("more\n")
	box.Supctl("stop").OK()
	box.Supctl("teardown").WantCode(0).WantErr("supctl apply")
	box.Supctl("diff").WantOutHas("last")

	dir := s.TempDir()
	box = s.Launch("--keep", "--disk", "16MiB", "--workspace", dir)
	box.Sh("echo held >.envrc").OK()
	stopAndStart(box)
	stopAndStart(box)
	box.Sh("echo more >>.envrc; cat .envrc").WantOut("held\nmore\n")
	box.Supctl("stop").OK()
	s.Host("ls", "-A", dir).WantOut("")
	box.Supctl("apply").OK()
	s.Host("cat", dir+"/.envrc").WantOut("held\nmore\n")
}

func TestDiskIsALimitThatHoldsOnAHostThatFillsUp(t *testing.T) {
	s := harness.Start(t, smallState(t, 256), harness.Config("disks: {max_size_per_caller: 160MiB}"))
	s.Supctl("launch", "--disk", "200MiB").WantCode(125).WantErr("no room for a disk of 200 MiB", "max_size_per_caller")
	s.Supctl("launch", "--disk", "1MiB").WantCode(125).WantErr("8MiB")
	box, other := s.Launch("--keep", "--disk", "64MiB", "--memory", "32MiB"), s.As(harness.Bob).Launch("--disk", "32MiB")
	free := fillState(t, s)
	box.Sh("head -c 40M /dev/urandom >data; md5sum data >sum; sync data sum; head -c 40M /dev/zero >/tmp/more").WantFailure().WantErr("No space left")
	other.Sh("head -c 16M /dev/zero >f; sync f").OK()
	s.Supctl("snapshot", "save", box.ID, "full").WantCode(125)
	box.Sh("rm /tmp/more").OK()
	box.Supctl("stop", "--files-only").OK()
	free()
	box.Supctl("start").OK()
	box.Sh("md5sum -c sum").OK()

	box.Supctl("stop", "--files-only").OK()
	s.Reload("disks: {max_size_per_caller: 16MiB}")
	box.Supctl("start").WantCode(0).WantErr("room is short")
	box.Sh("md5sum -c sum && rm data").OK()
	s.Supctl("snapshot", "save", box.ID, "over").WantCode(125).WantErr("no room for a copy")
	wantKeptDirs(t, s, 2)
}

func TestKeptSandboxStartsOnADiskThatIsFull(t *testing.T) {
	s := harness.Start(t)
	for _, flags := range [][]string{nil, {"--image", imageArchive(t, imageSaying(t, "")), "--root"}} {
		box := s.Launch(append(flags, "--keep", "--disk", "8MiB")...)
		for range 2 {
			box.Sh(`cat /dev/zero >>big; for n in $(seq 2000); do echo >>f$n || break; done; for n in $(seq 2000); do true >>e$n || exit; done`).WantFailure().WantErr("No space left")
			stopAndStart(box)
		}
		box.Sh("rm e*").OK()
		box.Supctl("start", "--disk", "32MiB").WantCode(125).WantErr("stop the sandbox first")
		box.Supctl("stop").OK()
		box.Supctl("start", "--disk", "32MiB").OK()
		stopAndStart(box)
		box.Sh("head -c 20000000 /dev/zero >more && test -s big").OK()
	}
}

func TestVolumeOfAStoppedSandboxIsNotRemoved(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--keep", "--disk", "8MiB", "--volume", "data:/data:8MiB")
	box.Supctl("stop").OK()
	s.Supctl("volume", "ls").WantOutHas("dev")
	s.Supctl("volume", "rm", "data").WantCode(125).WantErr("stopped sandboxes: dev")
	s.Supctl("snapshot", "save", "dev", "ready").WantCode(0).WantErr("leaves out", "the volume data")
	box.Teardown()
	s.Supctl("volume", "rm", "data").OK()
}

func TestKeptSandboxHasGitsSettingsAndAFreshCopyOfItsLogin(t *testing.T) {
	s := harness.Start(t)
	_, login := serveOAuth(t).logIn(s.Caller)
	user, _, dir := agentProject(s)
	user.Script("git config --global alias.st status").OK()
	box := user.Launch(login, "--keep", "--disk", "16MiB", "--workspace", dir, "--git", "sync")
	const look = `grep -c "$TOKEN" ~/.tool/auth.json; echo stale >~/.tool/auth.json; git config alias.st; git config alias.own`
	box.Sh("git config --global alias.own log; " + look).WantOut("1\nstatus\nlog\n")
	stopAndStart(box)
	box.Sh(look).WantOut("1\nstatus\nlog\n")
	user.Sandbox(box.Supctl("fork").OK()).Sh(look).WantOut("1\nstatus\nlog\n")
}

func TestAStartCanReplaceAKeptSandboxsNetwork(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	box := s.Launch("--keep", "--allow", "a.test", "--allow", "b.test")
	start := func(allow ...string) error {
		box.Supctl("stop").OK()
		_, err := s.Client().Sandbox(box.ID).Start(harness.Context(t), &cordonv1.StartSandboxRequest{Network: &cordonv1.Network{Allow: allow}})
		return err
	}
	const reaches = `for h in a b c; do curl -so /dev/null $h.test && printf $h; done; true`
	if err := start("a b"); !errors.Is(err, client.ErrInvalidArgument) {
		t.Errorf("a bad rule gives %v", err)
	}
	box.Supctl("start").OK()
	box.Sh(reaches).WantOut("ab")
	harness.Check(t, start("b.test", "c.test"))
	box.Sh(reaches).WantOut("bc")
	box.Supctl("stop").OK()
	box.Supctl("start").OK()
	box.Sh(reaches).WantOut("bc")
}
