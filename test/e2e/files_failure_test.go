package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func filesHelpers(s *harness.Supervisor) []harness.Member {
	return slices.DeleteFunc(s.Processes(), func(m harness.Member) bool { return m.Command != "cordon-files" })
}

// stallWrite begins a write, and returns once the helper has taken data: more has
// been sent than the buffers on the way hold. finish sends the end.
func (b filesBox) stallWrite(ctx context.Context, path string) (finish func() error) {
	b.t.Helper()
	content, feed := io.Pipe()
	result := make(chan error, 1)
	go func() {
		_, err := b.api.WriteFile(ctx, path, content)
		_ = content.CloseWithError(err)
		result <- err
	}()
	b.t.Cleanup(func() { _ = feed.Close() })
	_, err := feed.Write(make([]byte, 4<<20))
	harness.Check(b.t, err)
	return func() error {
		_ = feed.Close()
		return <-result
	}
}

// filesOverlay returns a workspace on overlayfs, which before Linux 6.10 cannot
// make a file without a name.
func filesOverlay(t *testing.T, s *harness.Supervisor) string {
	base, merged := s.TempDir(), s.TempDir()
	harness.Check(t, syscall.Mount("layers", base, "tmpfs", 0, ""))
	t.Cleanup(func() { harness.Check(t, syscall.Unmount(base, syscall.MNT_DETACH)) })
	for _, layer := range []string{"lower", "upper", "work"} {
		harness.Mkdir(t, s.User, base+"/"+layer)
	}
	harness.Check(t, syscall.Mount("overlay", merged, "overlay", 0, fmt.Sprintf("lowerdir=%[1]s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", base)))
	t.Cleanup(func() { harness.Check(t, syscall.Unmount(merged, syscall.MNT_DETACH)) })
	return merged
}

func TestUnfinishedWriteLeavesTheOldFileAndNothingElse(t *testing.T) {
	s := harness.Start(t)
	for name, cut := range map[string]func(*testing.T, filesBox){
		"the content fails": func(t *testing.T, b filesBox) {
			broken := errors.New("broken source")
			_, err := b.api.WriteFile(b.ctx, "f", io.MultiReader(strings.NewReader("part"), iotest.ErrReader(broken)))
			filesWantError(t, err, broken)
		},
		"the stream has no end": func(t *testing.T, b filesBox) {
			stream, err := s.T(t).Stub().WriteFile(b.ctx)
			harness.Check(t, err)
			start := &cordonv1.WriteFileStart{Sandbox: b.ID, Path: []byte("f")}
			harness.Check(t, stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Start{Start: start}}))
			harness.Check(t, stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Data{Data: []byte("part")}}))
			if _, err := stream.CloseAndRecv(); err == nil || !strings.Contains(err.Error(), "without its end") {
				t.Fatalf("got %v", err)
			}
		},
		"the call is cancelled": func(t *testing.T, b filesBox) {
			ctx, cancel := context.WithCancel(b.ctx)
			finish := b.stallWrite(ctx, "f")
			cancel()
			testenv.Eventually(t, "the helper to end", func() bool { return len(filesHelpers(s)) == 0 })
			filesWantError(t, finish(), context.Canceled)
		},
		"the helper is killed": func(t *testing.T, b filesBox) {
			harness.NativeOnly(t, harness.HostsView)
			finish := b.stallWrite(b.ctx, "f")
			harness.Check(t, syscall.Kill(filesHelpers(s)[0].PID, syscall.SIGKILL))
			filesWantError(t, finish(), client.ErrInternal, `/f"`)
		},
		"the sandbox is paused": func(t *testing.T, b filesBox) {
			finish := b.stallWrite(b.ctx, "f")
			b.Supctl("pause").OK()
			filesWantError(t, finish(), client.ErrSandboxNotRunning, "paused")
		},
		"the sandbox is torn down": func(t *testing.T, b filesBox) {
			finish := b.stallWrite(b.ctx, "f")
			b.Teardown()
			filesWantError(t, finish(), client.ErrSandboxNotRunning, "torn down")
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := filesOverlay(t, s)
			harness.WriteFile(t, s.User, dir+"/f", "old")
			b := filesLaunch(t, s.T(t), "--workspace", dir)
			defer b.Teardown()
			cut(t, b)
			entries, err := os.ReadDir(dir)
			if got := harness.ReadFile(t, dir+"/f"); err != nil || got != "old" || len(entries) != 1 {
				t.Fatalf("the file holds %.20q, among %v (%v)", got, entries, err)
			}
		})
	}
}

func TestOldFileIsReadUntilTheNewOneIsWhole(t *testing.T) {
	s := harness.Start(t)
	dir := filesOverlay(t, s)
	b := filesLaunch(t, s.Caller, "--workspace", dir)
	harness.Check(t, b.write("f", "old"))
	finish := b.stallWrite(b.ctx, "f")
	b.Exec("cat", "f").WantOut("old")
	harness.Check(t, finish())
	b.wantList(".", true, dir+"/f REGULAR 4194304")
}

func TestPausedSandboxRefusesFileCallsUntilItIsResumed(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	harness.Check(t, b.write("f", "one"))
	b.Supctl("pause").OK()
	filesWantError(t, b.write("f", "two"), client.ErrSandboxNotRunning, "resume it")
	filesWantError(t, b.readErr("f"), client.ErrSandboxNotRunning, "resume it")
	b.Supctl("resume").OK()
	harness.Check(t, b.write("f", "three"))
	b.wantContent("f", "three")
}

func TestWritesCountAgainstTheSandboxsSpaceAndMemory(t *testing.T) {
	harness.NativeOnly(t, harness.OwnUse)
	const mebibyte = 1 << 20
	b := filesLaunch(t, harness.Start(t).Caller, "--memory", "16MiB", "--tmpfs", "/small:1MiB", "--tmpfs", "/large:1GiB")
	fill := func(path string, size int64) error {
		_, err := b.api.WriteFile(b.ctx, path, bytes.NewReader(make([]byte, size)))
		return err
	}
	harness.Check(t, b.write("/small/f", "old"))
	filesWantError(t, fill("/small/f", 2*mebibyte), client.ErrQuotaExceeded, "/small/f", "no space")
	b.wantList("/small", true, "/small/f REGULAR 3")

	filesWantError(t, fill("/large/f", 32*mebibyte), client.ErrQuotaExceeded, "/large/f", "no space")
	// With shared memory taking over half, the memory runs out before the space.
	b.Exec("perl", "-e", `$id = shmget(0, 9<<20, 0600); shmwrite($id, "x", $_<<12, 1) or die for 0..2303`).OK()
	filesWantError(t, fill("/large/f", 9*mebibyte), client.ErrQuotaExceeded, "/large/f", "out of memory")
	b.Exec("ipcrm", "-a").OK()
	b.wantList("/large", true)
	harness.Check(t, fill("/large/f", 6*mebibyte))
	if used := b.Inspect().Usage.GetMemoryBytes(); used < 6*mebibyte {
		t.Fatalf("the sandbox is charged %d bytes for a file of 6 MiB", used)
	}
}

func TestFilesCanBeFetchedAndRemovedAtThePidLimit(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller, "--pids", "4")
	b.Sh("echo result >f; for i in 1 2 3; do sleep 600 & done").OK()
	b.Supctl("exec", "--detach", "--", "sleep", "600").OK()
	if r := b.Sh("true & wait"); r.Code == 0 {
		t.Fatalf("the sandbox can still fork: %s", r)
	}
	b.wantContent("f", "result\n")
	harness.Check(t, b.api.Remove(b.ctx, "f"))
}

func TestFileHelperIsUnprivilegedAndOutOfTheWorkloadsSight(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	dir := s.TempDir()
	b := filesLaunch(t, s.Caller, "--workspace", dir)
	finish := b.stallWrite(b.ctx, "f")
	status, err := procfs.ReadStatus(fmt.Sprint("/proc/", filesHelpers(s)[0].PID))
	harness.Check(t, err)
	supervisor, err := procfs.ReadStatus(fmt.Sprint("/proc/", s.PID()))
	harness.Check(t, err)
	if status.UID != s.User.UID || status.Capabilities != 0 || !status.NoNewPrivs || status.SeccompFilters <= supervisor.SeccompFilters {
		t.Errorf("the helper has %+v", status)
	}
	b.Sh("cat /proc/[0-9]*/cmdline").WantOutHas("cordon-init").WantNowhere("cordon-files")
	held := s.As(harness.Root).Host("ls", "-l", fmt.Sprintf("/proc/%d/fd", s.PID()))
	held.WantOutHas("socket:").WantNowhere("/workspace").WantNowhere(dir)
	harness.Check(t, finish())
}

func TestFileCallsAreBoundedPerCallerAndLeaveNothingBehind(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t, harness.Config("per_caller: {file_calls: 1}"))
	b, bob := filesLaunch(t, s.Caller), filesLaunch(t, s.As(harness.Bob))
	for _, box := range []filesBox{b, bob} {
		_, err := box.api.Get(box.ctx)
		harness.Check(t, err)
	}
	before := s.Footprint()
	// The groups for a sandbox's helpers are made on first use, and stay until teardown.
	for _, box := range []filesBox{b, bob} {
		filesWantError(t, box.readErr("g"), client.ErrPathNotFound)
	}
	before.Cgroups = len(s.Cgroups())
	finish := b.stallWrite(b.ctx, "f")
	brief, cancel := context.WithTimeout(b.ctx, 200*time.Millisecond)
	defer cancel()
	_, err := b.api.WriteFile(brief, "cancelled", strings.NewReader("x"))
	filesWantError(t, err, context.DeadlineExceeded)
	harness.Check(t, bob.write("g", "x"))
	harness.Check(t, finish())
	harness.Check(t, b.write("g", "x"))
	b.wantContent("g", "x")
	filesWantError(t, b.readErr("cancelled"), client.ErrPathNotFound)
	s.AwaitFootprint(before)
}

func TestReaderThatStallsDoesNotHoldUpTeardown(t *testing.T) {
	s := harness.Start(t)
	b := filesLaunch(t, s.Caller)
	b.Exec("truncate", "-s", "1G", "f").OK()
	file, err := b.api.ReadFile(b.ctx, "f")
	harness.Check(t, err)
	defer file.Close()
	b.Teardown()
	if left := filesHelpers(s); len(left) > 0 {
		t.Fatalf("helpers outlived the sandbox: %v", left)
	}
	_, err = io.Copy(io.Discard, file)
	filesWantError(t, err, client.ErrSandboxNotRunning)
}
