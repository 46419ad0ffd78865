package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func TestCallerIsWhoTheKernelSays(t *testing.T) {
	s := harness.Start(t)
	for _, user := range []harness.User{harness.Alice, harness.Bob, harness.Root} {
		box, err := s.As(user).Client().Launch(harness.Context(t), &cordonv1.Spec{})
		harness.Check(t, err)
		if got := s.As(user).Sandbox(box.ID()).Inspect().Sandbox.GetOwnerUid(); got != user.UID {
			t.Errorf("uid %d launched a sandbox that uid %d owns", user.UID, got)
		}
	}
}

func TestWorkloadHasTheCallersIDsAndGroups(t *testing.T) {
	s := harness.Start(t)
	user := harness.User{UID: 41005, GID: 42005, Groups: []uint32{43001, 43002}}
	s.As(user).Sh("id -u; id -G").WantOut("41005\n42005 43001 43002\n")
	s.As(user).Sh("id -g", "--user", "41005:43002").WantOut("43002\n")
	s.As(user).Sh("id -g", "--user", "41005:43003").WantCode(125).WantErr("not in group 43003")
}

func TestPathsAreOpenedWithTheCallersGroups(t *testing.T) {
	const team = 43001
	s := harness.Start(t)
	dir := harness.TempDir(t, harness.User{GID: team}, harness.File{Name: "sub/plan", Content: "ours\n"})
	harness.Check(t, os.Chmod(dir, 0o750))
	member := harness.Alice
	member.Groups = []uint32{team}

	s.As(member).Sh("cat /m/plan", "--mount", dir+"/sub:/m").WantOut("ours\n")
	s.Sh("cat /m/plan", "--mount", dir+"/sub:/m").WantCode(125).WantErr("permission denied")
}

func TestWorkloadsFilesAreTheCallersAndRootsStayRoots(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	project := s.TempDir()
	harness.WriteFile(t, harness.Root, filepath.Join(project, "roots"), "")
	s.Sh("touch mine; stat -c %u roots /usr/bin; ! echo x >roots", "--workspace", project).WantOut("0\n0\n")
	harness.WantOwner(t, filepath.Join(project, "mine"), harness.Alice)
}

func TestAnotherCallersSandboxLooksLikeNone(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--allow", "a.test")
	job := box.Supctl("exec", "-d", "--", "sleep", "600").OK()
	bob := s.As(harness.Bob)

	// In an order in which they all succeed for the owner.
	for _, call := range [][]string{
		{"inspect"}, {"counters"}, {"events"}, {"stats"}, {"ps"}, {"suggest"}, {"exec", "--", "true"},
		{"allow", "b.test"}, {"pause"}, {"resume"}, {"kill", job}, {"teardown"},
	} {
		for _, ref := range []string{box.ID, box.ID[:6], "dev"} {
			bob.Sandbox(ref).Supctl(call[0], call[1:]...).WantCode(125).WantErr("there is no sandbox")
		}
		box.Supctl(call[0], call[1:]...).OK()
	}
	bob.Supctl("events").WantCode(0).WantNowhere(box.ID[:6])
	bob.Supctl("ls", "-a", "-q").WantOut("")
}

func TestNamesAreEachCallersOwn(t *testing.T) {
	s := harness.Start(t)
	for _, user := range []harness.User{harness.Alice, harness.Bob} {
		s.As(user).Launch("--name", "dev")
		s.As(user).Sandbox("dev").Exec("id", "-u").WantOut(fmt.Sprintln(user.UID))
	}
}

func TestAdminsSeeEverySandboxButOpenPathsAsThemselves(t *testing.T) {
	s := harness.Start(t, harness.Config(fmt.Sprintf("admins: [%d]", harness.Bob.UID)))
	admin, root := s.As(harness.Bob), s.As(harness.Root)
	home := s.TempDir(harness.File{Name: "sub/f"})
	harness.Check(t, os.Chmod(home, 0o700))
	box := s.Launch("--mount", home+"/sub")

	admin.Supctl("ls", "-q").WantOut(box.ID + "\n")
	root.Supctl("ls", "-q").WantOut("")
	for _, caller := range []harness.Caller{admin, root} {
		caller.Sh("true", "--mount", home+"/sub").WantCode(125).WantErr("permission denied")
		caller.Sh("true", "--user", fmt.Sprint(harness.Alice.UID)).WantCode(125).WantErr("only root")
	}

	s.Reload("admins: [0]")
	admin.Sandbox(box.ID).Supctl("teardown").WantCode(125)
	root.Sandbox(box.ID).Teardown()
}

func TestOnlyPathsBeneathSharedRootsMayBeNamed(t *testing.T) {
	shared := harness.TempDir(t, harness.Alice, harness.File{Name: "project/f", Content: "in\n"})
	outside := harness.TempDir(t, harness.Alice, harness.File{Name: "f", Content: "out\n"})
	harness.Check(t, os.Symlink(outside, filepath.Join(shared, "absolute")))
	harness.Check(t, os.Symlink("../"+filepath.Base(outside), filepath.Join(shared, "relative")))
	s := harness.Start(t, harness.Config(fmt.Sprintf("shared_roots: [%s]", shared)))

	s.Sh("cat f", "--workspace", shared+"/project").WantOut("in\n")
	for _, source := range []string{outside, shared + "/absolute", shared + "/relative", shared + "/../" + filepath.Base(outside)} {
		for _, user := range []harness.User{harness.Alice, harness.Root} {
			spec := &cordonv1.Spec{Workspace: &cordonv1.Workspace{Source: source}}
			_, err := s.As(user).Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: spec})
			harness.Refusal{Code: codes.PermissionDenied, Reason: "PERMISSION_DENIED", Field: "spec.workspace.source"}.Check(t, err)
		}
	}
	s.Sh("true", "--broker", "unix:"+outside+"/broker.sock").WantCode(125).WantErr("shares only")

	s.Reload("")
	s.Sh("cat f", "--workspace", outside).WantOut("out\n")
}

func TestPeerInsideASandboxIsRefused(t *testing.T) {
	s := harness.Start(t)
	supctl := harness.Binary(t, "supctl")
	argv := []string{supctl, "--socket", s.Socket, "launch"}
	box := s.Launch("--mount", supctl, "--mount", s.Socket)

	box.Exec(argv...).WantCode(125).WantErr("no calls from inside a sandbox")
	s.Supctl("ls", "-q").WantOut(box.ID + "\n")
	s.Host(argv[0], argv[1:]...).OK()
}
