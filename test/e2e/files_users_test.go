package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func (b filesBox) as(user string) filesBox {
	b.api = b.api.As(user)
	return b
}

// filesLaunchWithUsers launches a root sandbox with the users ann and bob, whose homes are closed to others.
func filesLaunchWithUsers(t *testing.T, s *harness.Supervisor, flags ...string) filesBox {
	t.Helper()
	b := filesLaunch(t, s.Caller, append(flags, "--image", imageArchive(t, imageWithOwners(t)), "--root")...)
	b.Sh(`printf 'root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/t/ann:/bin/sh\nbob:x:1001:1001::/t/bob:/bin/sh\n' >/etc/passwd
		printf 'root:x:0:\nann:x:1000:\nbob:x:1001:\nteam:x:50:ann\n' >/etc/group
		cd /t; mkdir -m 700 ann bob; chown ann:ann ann; chown bob:bob bob; echo ours >team; chown :team team; chmod 640 team`).OK()
	return b
}

func TestFileCallsAsAUserHaveThatUsersRightsAndHome(t *testing.T) {
	s := harness.Start(t)
	b := filesLaunchWithUsers(t, s)
	ann, bob := b.as("ann"), b.as("1001")
	harness.Check(t, ann.write("notes/a", "ann's"))
	b.Sh("stat -c %U:%G /t/ann/notes /t/ann/notes/a").WantOut("ann:ann\nann:ann\n")
	info, err := ann.api.Stat(b.ctx, "notes/a")
	if got := fmt.Sprintf("%s %d:%d %s:%s", info.GetPath(), info.GetUid(), info.GetGid(), info.GetOwner(), info.GetGroup()); err != nil || got != "/t/ann/notes/a 1000:1000 ann:ann" {
		t.Fatalf("got %s (%v)", got, err)
	}
	ann.wantContent("/t/team", "ours\n")
	filesWantError(t, bob.readErr("/t/team"), client.ErrPermissionDenied)
	filesWantError(t, bob.readErr("/t/ann/notes/a"), client.ErrPermissionDenied)
	filesWantError(t, ann.write("/t/roots", ""), client.ErrPermissionDenied)
	_, err = ann.api.Chown(b.ctx, "notes/a", "bob")
	filesWantError(t, err, client.ErrPermissionDenied)
	if info, err = ann.api.Chown(b.ctx, "notes/a", ":team"); err != nil || info.GetOwner() != "ann" || info.GetGroup() != "team" {
		t.Fatalf("got %v (%v)", info, err)
	}
	for _, nobody := range []string{"carol", "ann:nothing", "70000"} {
		filesWantError(t, b.as(nobody).readErr("/t/team"), client.ErrInvalidArgument, "no such user")
	}
	filesWantError(t, filesLaunch(t, s.Caller).as("0").readErr("/etc/passwd"), client.ErrInvalidArgument, "root")
}

func TestFileCallsAsRootOverrideTheSandboxsUsersAndNoOthers(t *testing.T) {
	s := harness.Start(t)
	hosts := harness.TempDir(t, harness.Root)
	harness.WriteFile(t, harness.User{UID: 1000, GID: 1000}, hosts+"/secret", "host-secret")
	harness.WriteFile(t, harness.Alice, hosts+"/open", "open")
	harness.Check(t, os.Chmod(hosts+"/secret", 0o600))
	b := filesLaunchWithUsers(t, s, "--mount", hosts+":/m:ro")
	root := b.as("root")
	harness.Check(t, root.write("/t/ann/for/bob/f", "x", client.Owner("bob:team"), client.FileMode(0o400)))
	harness.Check(t, root.write("/t/ann/for/bob/f", "replaced"))
	harness.Check(t, root.write("/t/ann/for/roots/f", "y"))
	b.Sh("cd /t/ann; stat -c '%U:%G %a' . for for/bob/f for/roots").WantOut("ann:ann 700\nbob:team 755\nbob:team 400\nroot:root 755\n")
	root.wantContent("/t/ann/for/bob/f", "replaced")
	_, err := root.api.Rename(b.ctx, "/t/ann/for", "/t/bob/moved")
	harness.Check(t, err)
	_, err = root.api.Chown(b.ctx, "/t/bob/moved", "ann")
	harness.Check(t, err)
	_, err = root.api.Chmod(b.ctx, "/t/bob/moved", 0o500)
	harness.Check(t, err)
	b.Sh("stat -c '%U:%G %a' /t/bob/moved").WantOut("ann:ann 500\n")
	harness.Check(t, root.api.RemoveAll(b.ctx, "/t/bob"))
	b.Sh("test ! -e /t/bob").WantCode(0)

	root.wantContent("/m/open", "open")
	filesWantError(t, root.readErr("/m/secret"), client.ErrPermissionDenied)
	filesWantError(t, root.write("/m/open", ""), client.ErrPermissionDenied)
	filesWantError(t, root.readErr(hosts+"/../../../../../../etc/shadow"), client.ErrPathNotFound)
	filesWantError(t, root.readErr("/proc/self/status"), client.ErrFileFailed, "/proc")
	filesWantError(t, root.api.Remove(b.ctx, "/m"), client.ErrFileFailed, "mount point")
	_, err = root.api.Rename(b.ctx, "/m", "/n")
	filesWantError(t, err, client.ErrFileFailed, "mount point")
	b.Sh("cat /m/open").WantOut("open")

	// A guarded sandbox's root has no capabilities in a file call, and still cannot read what is hidden.
	work := s.TempDir(harness.File{Name: "hidden", Content: "hidden"}, harness.File{Name: "shown", Content: "shown"})
	guarded := filesLaunchWithUsers(t, s, "--workspace", work+":/w", "--hide", "/w/hidden").as("root")
	guarded.wantContent("/w/shown", "shown")
	if content, _ := guarded.read("/w/hidden"); content != "" {
		t.Errorf("read %q from a hidden file", content)
	}
	harness.Check(t, guarded.write("/w/new", "new"))
	guarded.Flush()
	s.Host("cat", work+"/new").WantOut("new")
}

func TestFilesCanBeRenamedChangedAndReadInPartInAWorkspace(t *testing.T) {
	s := harness.Start(t)
	work := s.TempDir(harness.File{Name: "a/b/c/f", Content: "0123456789"})
	b := filesLaunch(t, s.Caller, "--workspace", work)
	for _, c := range []struct {
		offset, length uint64
		want           string
	}{{0, 0, "0123456789"}, {3, 0, "3456789"}, {3, 2, "34"}, {8, 5, "89"}, {1 << 63, 1, ""}} {
		file, err := b.api.ReadFileRange(b.ctx, "a/b/c/f", c.offset, c.length)
		harness.Check(t, err)
		if got, err := io.ReadAll(file); err != nil || string(got) != c.want {
			t.Errorf("%v: got %q (%v)", c, got, err)
		}
	}
	var listed []string
	for info, err := range b.api.ListFiles(b.ctx, "a", client.ListFilesOptions{AllTypes: true, Depth: 2}) {
		harness.Check(t, err)
		_, name, _ := strings.Cut(string(info.GetPath()), "/a/")
		listed = append(listed, name)
	}
	if !slices.Equal(listed, []string{"b", "b/c"}) {
		t.Errorf("two levels list as %q", listed)
	}
	_, err := b.api.Rename(b.ctx, "a/b/c/f", "g")
	harness.Check(t, err)
	_, err = b.api.Chmod(b.ctx, "g", 0o751)
	harness.Check(t, err)
	b.Flush()
	s.In(work).Host("sh", "-c", "stat -c %a g; cat g; ls a/b/c").WantOut("751\n0123456789")
	_, err = b.api.Rename(b.ctx, "g", "/tmp/g")
	filesWantError(t, err, client.ErrFileFailed, "another mount")
	_, err = b.api.Rename(b.ctx, "missing", "h")
	filesWantError(t, err, client.ErrPathNotFound, "missing")
	_, err = b.api.Chmod(b.ctx, "g", 0o4755)
	filesWantError(t, err, client.ErrInvalidArgument, "setuid")

	harness.Check(t, b.write("noted", "", client.Attributes(map[string][]byte{"note": {0, 0xff}})))
	if info, err := b.api.Stat(b.ctx, "noted"); err != nil || !bytes.Equal(info.GetAttributes()["note"], []byte{0, 0xff}) {
		t.Errorf("got %v (%v)", info, err)
	}
	filesWantError(t, b.write("noted", "", client.Attributes(map[string][]byte{"note": make([]byte, 9000)})), client.ErrInvalidArgument, "8192")
}

func TestWatchReportsChangesAndHoldsNoPlaceAmongTheFileCalls(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {file_calls: 1, file_watches: 2}"))
	b := filesLaunchWithUsers(t, s).as("ann")
	harness.Check(t, b.api.Mkdir(b.ctx, "w/old"))
	deep, err := b.api.WatchFiles(b.ctx, "w", true)
	harness.Check(t, err)
	flat, err := b.api.WatchFiles(b.ctx, "w", false)
	harness.Check(t, err)
	_, err = b.api.WatchFiles(b.ctx, "w", false)
	filesWantError(t, err, client.ErrQuotaExceeded, "file_watches")
	want := func(next func() ([]*cordonv1.FileEvent, error), want ...string) {
		t.Helper()
		var got []string
		for len(got) < len(want) {
			events, err := next()
			harness.Check(t, err)
			for _, e := range events {
				got = append(got, strings.TrimPrefix(e.GetType().String(), "FILE_EVENT_TYPE_")+" "+string(e.GetName()))
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got the events %q, want %q", got, want)
		}
	}
	harness.Check(t, b.write("w/old/f", "1"))
	harness.Check(t, b.write("w/old/f", "2"))
	want(deep, "CREATE old/f", "WRITE old/f", "WRITE old/f")
	b.Sh("cd /t/ann/w; mv old new").OK()
	want(deep, "RENAME old", "CREATE new")
	b.Sh("cd /t/ann/w; echo 3 >>new/f; chmod 600 new/f; rm -r new").OK()
	want(deep, "WRITE new/f", "ATTRIBUTES new/f", "REMOVE new/f", "REMOVE new")
	want(flat, "RENAME old", "CREATE new", "REMOVE new")
	b.Sh("rmdir /t/ann/w").OK()
	_, err = deep()
	filesWantError(t, err, client.ErrPathNotFound)
	_, err = b.as("bob").api.WatchFiles(b.ctx, "/t/ann", false)
	filesWantError(t, err, client.ErrPermissionDenied)
}

func TestDetachedExecLosesNoOutputAndOutlivesItsCall(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	const size = 5 << 20
	ctx, leave := context.WithCancel(b.ctx)
	defer leave()
	output, stdout := io.Pipe()
	cmd := b.api.Command(ctx, "sh", "-c", fmt.Sprintf("head -c %d /dev/zero; cat", size))
	cmd.Detach, cmd.OpenStdin, cmd.Annotation, cmd.Stdout = true, true, "mine", stdout
	harness.Check(t, cmd.Start())
	_, err := io.CopyN(io.Discard, output, size)
	harness.Check(t, err)
	leave()
	filesWantError(t, cmd.Wait(), context.Canceled)

	stdin := &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: []byte("later")}}
	commands, err := b.api.Commands(b.ctx)
	harness.Check(t, err)
	info := commands[len(commands)-1]
	if info.GetAnnotation() != "mine" || info.GetResult() != nil || info.GetStdoutOffset() < size-256<<10 {
		t.Fatalf("the command's record is %v", info)
	}
	harness.Check(t, b.api.SendInput(b.ctx, cmd.ID(), stdin))
	harness.Check(t, b.api.SendInput(b.ctx, cmd.ID(), &cordonv1.Input{Input: &cordonv1.Input_StdinEnd{}}))
	var rest strings.Builder
	attachment := b.api.Attach(b.ctx, cmd.ID())
	attachment.Stdout, attachment.StdoutOffset = &rest, size
	if err := attachment.Run(); err != nil || rest.String() != "later" {
		t.Fatalf("got %q (%v)", rest.String(), err)
	}
	filesWantError(t, b.api.SendInput(b.ctx, cmd.ID(), stdin), client.ErrCommandNotFound, "ended")
}
