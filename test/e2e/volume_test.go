package e2e

import (
	"fmt"
	"path/filepath"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func volumeDir(s *harness.Supervisor, name string) string {
	return filepath.Join(s.StateDir, "volumes/v1", fmt.Sprint(s.User.UID), name)
}

func volumeImage(s *harness.Supervisor, name string) string { return volumeDir(s, name) + "/disk.img" }

func listVolumes(c harness.Caller, flags ...string) []*cordonv1.Volume {
	return harness.JSON[cordonv1.ListVolumesResponse](c.Supctl(append([]string{"volume", "ls", "-o", "json"}, flags...)...)).GetVolumes()
}

func TestVolumeIsSharedByItsOwnersSandboxesAndOutlastsThem(t *testing.T) {
	s := harness.Start(t)
	first, second := s.Launch("--name", "first", "--volume", "data:/data"), s.Launch("--volume", "data:/other:ro")
	first.Sh("ls -A /data; echo one >/data/f; grep ' /data ' /proc/mounts | grep -c rw,nosuid,nodev").WantOut("1\n")
	second.Sh("cat /other/f; ! touch /other/g").WantOut("one\n").WantErr("Read-only")
	holder := first.Background("exec", "--", "flock", "/data/f", "sh", "-c", "echo locked; exec sleep 600")
	holder.AwaitOut("locked")
	second.Sh("flock -n /other/f true").WantCode(1)
	first.Supctl("inspect").WantOutHas("data at /data (rw)")
	s.Supctl("volume", "rm", "data").WantCode(125).WantErr("in use", "first", second.ID)
	s.Supctl("volume", "resize", "data", "5GiB").WantCode(125).WantErr("in use")

	bob := s.As(harness.Bob)
	bob.Supctl("volume", "rm", "data").WantCode(125).WantErr("no volume data")
	bob.Supctl("volume", "rm", "data", "--owner", fmt.Sprint(s.User.UID)).WantCode(125).WantErr("only an admin")
	bob.Supctl("volume", "ls", "--all-owners").WantCode(125).WantErr("only an admin")
	if got := listVolumes(bob); len(got) != 0 {
		t.Errorf("another caller sees %v", got)
	}
	bob.Sh("ls -A /data", "--volume", "data:/data").WantOut("")
	s.Host("cat", volumeImage(s, "data")).WantErr("Permission denied")

	first.Teardown()
	second.Sh("cat /other/f").WantOut("one\n")
	second.Teardown()
	wantShrunk(t, s, volumeImage(s, "data"), 0)
	if got := s.Sh("cat f; touch g", "--volume", "data:/workspace").WantOut("one\n"); got.Stderr != "" {
		t.Errorf("a volume as the workspace: %v", got)
	}
	s.Supctl("volume", "rm", "data").OK()
	s.Sh("ls -A /data", "--volume", "data:/data").WantOut("")
	root := s.As(harness.Root)
	root.Supctl("volume", "rm", "data", "--owner", fmt.Sprint(harness.Bob.UID)).OK()
	if got := listVolumes(root, "--all-owners"); len(got) != 1 || got[0].GetOwnerUid() != uint32(s.User.UID) {
		t.Errorf("an admin sees %v", got)
	}
}

func TestVolumeAtHomeKeepsNothingOfTheMountsOnItAndFollowsNoLink(t *testing.T) {
	s := harness.Start(t)
	host := s.TempDir()
	harness.WriteFile(t, s.User, host+"/settings", "from the host\n")
	home := []string{"--env", "HOME=/run/home", "--volume", "home:~"}
	all := append([]string{
		"--volume", "cache:~/.cache/go", "--mount", host + "/settings:/run/home/.tool/deep/settings", "--mount", host + "/settings:/run/home/.rc",
		"--mount", host + ":/run/home/.skills", "--tmpfs", "/run/home/tmp:1MiB",
	}, home...)
	const list = "cd; find . -mindepth 1 | sed 's/link-.*/link/' | sort | xargs"

	// The mounts of a sandbox stay when another that has the same ones ends.
	box := s.Launch(all...)
	s.Sh("cd; echo saved >.tool/session; echo cached >.cache/go/f; getent passwd $(id -u) | cut -d: -f6", all...).WantOut("/run/home\n")
	box.Sh("cd; cat .tool/deep/settings .rc .skills/settings .tool/session").WantOut("from the host\nfrom the host\nfrom the host\nsaved\n")
	box.Teardown()
	s.Sh(list, home...).WantOut("./.tool ./.tool/session\n")

	s.Sh("cd; ln -s /tmp .tool/deep; ln -s /etc/passwd .rc; ln -s / .cache; mkdir .skills; chmod 0 .tool", home...).OK()
	s.Sh("cd; cat .tool/deep/settings .rc .cache/go/f; ls -A /tmp; grep -c ^root: /etc/passwd", all...).
		WantOut("from the host\nfrom the host\ncached\n1\n").WantErr(`link ".tool/deep" in the volume home`, `link ".rc"`, `link ".cache"`)
	s.Sh("chmod 700 ~/.tool; "+list, home...).WantOut("./.cache.link ./.rc.link ./.skills ./.tool ./.tool/deep.link ./.tool/session\n")
	s.Sh("test $HOME != /run/home && cat ~/.tool/session", "--volume", "home:~").WantOut("saved\n")
}
