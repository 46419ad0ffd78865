package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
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
	options := "rw,nosuid,nodev"
	if harness.UnderGVisor() {
		options = "rw,nosuid" // Its devices are its own.
	}
	first.Sh("ls -A /data; echo one >/data/f; grep ' /data ' /proc/mounts | grep -c " + options).WantOut("1\n")
	second.Sh("cat /other/f; ! touch /other/g").WantOut("one\n").WantErr("Read-only")
	holder := first.Background("exec", "--", "flock", "/data/f", "sh", "-c", "echo locked; exec sleep 600")
	holder.AwaitOut("locked")
	// Under gVisor there is no second writer, whom a lock would have to keep out.
	if !harness.UnderGVisor() {
		second.Sh("flock -n /other/f true").WantCode(1)
	}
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
	if got := listVolumes(root, "--all-owners"); len(got) != 1 || got[0].GetOwnerUid() != s.User.UID {
		t.Errorf("an admin sees %v", got)
	}
}

func TestVolumeAtHomeKeepsNothingOfTheMountsOnItAndFollowsNoLink(t *testing.T) {
	s := harness.Start(t)
	host := s.TempDir()
	harness.WriteFile(t, s.User, host+"/settings", "from the host\n")
	home := []string{"--env", "HOME=/run/home", "--volume", "home:~:nolock"}
	all := append([]string{
		"--volume", "cache:~/.cache/go:nolock", "--mount", host + "/settings:/run/home/.tool/deep/settings", "--mount", host + "/settings:/run/home/.rc",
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
	s.Sh("true", append(home, "--tmpfs", "/run/home/.tool/session:1MiB")...).WantCode(125).WantErr("/run/home/.tool/session is not a directory")

	box = s.Launch(append(home, "--tmpfs", "/run/home/private:1MiB")...)
	s.Sh("rmdir ~/private", home...).OK()
	box.Sh("true").WantCode(125).WantErr("has lost a writable mount")
}

func TestVolumeAtHomeShowsALoginsCopyAndGitsSettingsWithoutKeepingThem(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	_, login := serveOAuth(t).logIn(s.Caller)
	g := newGitShell(t, s.Caller, `repo w; mkdir w/node_modules`)
	flags := []string{"--volume", "home:~", "--volume", "modules:/workspace/node_modules", "--git", "private"}
	g.inside(`grep -c "$TOKEN" ~/.tool/auth.json; echo refreshed >~/.tool/auth.json; touch node_modules/m; git config --global alias.st status; `+gitCommit, append(flags, login)...).
		WantOutHas("1\n").WantErr("1 new commit arrived")
	g.inside("ls -A ~ node_modules | grep -v : | xargs; git config alias.st", flags...).WantOut(".gitconfig m\nstatus\n")
	g.want("ls -A w/node_modules", "")

	// The guard still holds a write to a workspace that lies in the volume, and file calls reach the volume.
	dir := s.TempDir(harness.File{Name: "seed", Content: "seeded\n"})
	box := s.Launch("--env", "HOME=/run/home", "--volume", "home:~", "--workspace", dir+":/run/home/src/project")
	s.Supctl("cp", dir+"/seed", box.ID+":/run/home/seed").OK()
	box.Sh("echo held >.envrc; echo written >f").OK()
	box.Teardown()
	s.In(dir).Host("ls", "-A").WantOut("f\nseed\n")
	s.Sh("ls ~; cat ~/seed", "--volume", "home:~").WantOut("seed\nseeded\n")
}

func TestVolumesFilesBelongToEachLaterUser(t *testing.T) {
	s := harness.Start(t)
	root := s.As(harness.Root)
	image := imageDirectory(t, harness.Root, imageBase(t)...)
	asRoot := []string{"--image", image, "--root"}
	for n, flags := range [][]string{{"--user", "4001:4002"}, {}, {"--user", "4003", "--image", image}, asRoot, {"--user", "4001:4002", "--filesystem", "full"}} {
		root.Sh(`set -e; cd; mkdir -p -m 700 d; echo x >>d/f; test "$(stat -c %u:%g . d d/f | uniq)" = $(id -u):$(id -g); wc -l <d/f`,
			append(flags, "--volume", "home:~", "--tmpfs", "/tmp/t:1MiB")...).WantOut(fmt.Sprintln(n + 1))
	}

	// The two sandboxes have different blocks of ids on the host.
	flags := append(asRoot, "--volume", "home:/data:nolock")
	root.Launch(flags...).Sh("mkdir /data/db && chown service:service /data/db").OK()
	root.Sh("stat -c %U:%G /data/db", flags...).WantOut("service:service\n")
	root.Sh("rmdir /data/db", "--volume", "home:/data").OK()
}

func TestVolumeThatIsFullHarmsNobodyAndCanBeEnlarged(t *testing.T) {
	s := harness.Start(t, smallState(t, 512))
	box := s.Launch("--volume", "data:/data:32MiB")
	other := s.StateDir + "/lost+found/other"
	s.As(harness.Root).Host("fallocate", "-l", "400MiB", other).OK()
	free := fillState(t, s)
	sum := box.Sh("cd /data; set -e; " + diskFill + "fill big").OK()
	free()
	harness.Check(t, os.Remove(other))
	box.Teardown()
	s.As(harness.Bob).Sh("head -c 8M /dev/zero >/data/f", "--volume", "data:/data").OK()

	// Root has room left for the mount point.
	s.Sh("cksum </data/big", "--volume", "data:/data", "--tmpfs", "/data/a/b:1MiB").WantOut(sum+"\n").WantErr("volume data is full", "supctl volume resize")
	s.Supctl("volume", "resize", "data", "16MiB").WantCode(125).WantErr("cannot shrink")
	s.Supctl("volume", "resize", "data", "1GiB").WantCode(125).WantErr("no room for the volume data")
	s.Supctl("volume", "resize", "data", "150MiB").OK()
	s.Sh("fallocate -l 100M /data/more", "--volume", "data:/data:32MiB").WantCode(0).WantErr("keeps its size of 150 MiB")
	s.Sh("cd /data; fallocate -l 150M more && rm more && cksum <big", "--volume", "data:/data:200MiB").WantOut(sum + "\n")
	wantShrunk(t, s, volumeImage(s, "data"), 26<<20)
}

func TestVolumeWithNoSizeGrowsBetweenUsesUpToTheOperatorsBounds(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 16MiB, max_size_per_caller: 96MiB}"))
	fill := func(name string, mebibytes uint64) {
		t.Helper()
		s.Sh("cd /data; set -e; "+diskFill+"fill "+name, "--volume", "data:/data").OK()
		if got := listVolumes(s.Caller)[0]; got.GetSizeBytes() != mebibytes<<20 || got.GetFixedSize() {
			t.Fatalf("want %d MiB, got %v", mebibytes, got)
		}
	}
	fill("a", 16)
	fill("b", 16)
	s.Reload("disks: {size: 32MiB, max_size_per_caller: 96MiB}")
	fill("c", 32)

	// Volumes and other disks count against one total.
	s.Sh("true", "--volume", "big:/big:80MiB").WantCode(125).WantErr("no room for the volume big", "disks.max_size_per_caller")
	box, b := s.Launch("--volume", "big:/big:64MiB"), newCowBed(t, s.Caller, "")
	b.Sh("true", "--workspace", ".", "--cow").WantCode(125).WantErr("no room for another")
	box.Teardown()
	b.launch("true")
	s.Sh("true", "--volume", "other:/other:48MiB").WantCode(125).WantErr("no room")
	s.As(harness.Bob).Sh("true", "--volume", "other:/other:48MiB").OK()
}

func TestVolumeOpensWithLessRoomWhenTheHostIsShortAndLosesNothing(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	s.Sh("echo kept >/data/f", "--volume", "data:/data:150MiB").OK()
	s.As(harness.Root).Host("fallocate", "-l", "170MiB", s.StateDir+"/lost+found/other").OK()
	box := s.Launch("--volume", "data:/data")
	box.Supctl("inspect").WantOutHas("room is short")
	if used := listVolumes(s.Caller)[0].GetUsedBytes(); used > 1<<20 {
		t.Errorf("%d bytes are said to be used", used)
	}
	free := fillState(t, s)
	sum := box.Sh("cd /data; set -e; " + diskFill + "mkdir d; (cd d; seq 300 | xargs mkdir); fill big").OK()
	box.Teardown()
	free()
	harness.Check(t, os.Remove(s.StateDir+"/lost+found/other"))
	s.Sh("cd /data; cat f; cksum <big; ls d | wc -l; fallocate -l 100M more && rm -r more big d", "--volume", "data:/data").WantOut("kept\n" + sum + "\n300\n")
	wantShrunk(t, s, volumeImage(s, "data"), 0)
}

func TestVolumeSurvivesACrashAndAPowerFailure(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "writer", "--volume", "data:/data:64MiB", "--tmpfs", "/data/placeholder:1MiB")
	box.Sh("echo before >/data/f").OK()
	s.Kill()
	s.Restart()
	s.Supctl("volume", "rm", "data").WantCode(125).WantErr("writer")
	s.Sh("echo after >>/data/f", "--volume", "data:/data:nolock").OK()
	box.Sh("touch /data/placeholder/f; sync /data/f /data; cat /data/f").WantOut("before\nafter\n")
	awaitLoopDevices(t, s, 1)

	// A copy of a mounted image is what a power failure would leave.
	root, copied := s.As(harness.Root), harness.TempDir(t, harness.Root)+"/image"
	root.Host("cp", "--sparse=always", volumeImage(s, "data"), copied).OK()
	s.PowerOff()
	awaitLoopDevices(t, s, 0)
	root.Host("mv", copied, volumeImage(s, "data")).OK()
	for _, name := range []string{"half-made", "later"} {
		harness.Mkdir(t, harness.Root, volumeDir(s, name))
		harness.WriteFile(t, harness.Root, volumeImage(s, name), "not an image")
	}
	harness.WriteFile(t, harness.Root, volumeDir(s, "later")+"/volume.json", `{"version":2}`)
	s.Restart()
	s.Sh("ls /data; cat /data/f", "--volume", "data:/data:200MiB").WantOut("f\nbefore\nafter\n")
	wantShrunk(t, s, volumeImage(s, "data"), 0)
	testenv.Eventually(t, "the half-made volume to be removed", func() bool { return !harness.Exists(volumeDir(s, "half-made")) })
	s.Sh("true", "--volume", "later:/data").WantCode(125).WantErr("version 2")
	if got := harness.ReadFile(t, volumeImage(s, "later")); got != "not an image" {
		t.Errorf("a later release's volume has become %q", got)
	}
	s.Supctl("volume", "rm", "later", "data").OK()
}

func TestVolumeIsAPlainDirectoryWithoutLoopDevices(t *testing.T) {
	s := harness.Start(t, withoutLoopDevices())
	s.Sh("mkdir -p /data/a/b; echo kept >/data/f", "--volume", "data:/data", "--tmpfs", "/data/t:1MiB").WantCode(0).WantErr("only the supervisor's free space bounds")
	s.Stop()
	s.Restart()
	s.Sh("ls /data; cat /data/f", "--volume", "data:/data").WantOut("a\nf\nkept\n")
	s.Host("ls", volumeDir(s, "data")+"/files").WantErr("Permission denied")
	s.Sh("true", "--volume", "sized:/data:1GiB").WantCode(125).WantErr("cannot be given a size", "no loop devices")
	s.Supctl("volume", "resize", "data", "1GiB").WantCode(125).WantErr("cannot be given a size")
	s.Supctl("volume", "rm", "data").OK()
	if left, _ := os.ReadDir(volumeDir(s, "")); len(left) > 0 {
		t.Errorf("%v are left", left)
	}
}

func TestVolumeThatIsAskedForWronglyIsRefusedAndNotMade(t *testing.T) {
	s := harness.Start(t)
	for flags, want := range map[string]string{
		"./data:/data":               "use --mount",
		"data":                       "want a name and a path inside",
		"data:relative":              "want a name and a path inside",
		"a+b:/data":                  "at most 63 letters",
		"data:/data:1MiB":            "from 8MiB to 1TiB",
		"data:/proc/x":               "would cover the sandbox's own /proc",
		"data:~/../x":                "out of the home directory",
		"data:/usr/missing":          "create it first",
		"data:/a --volume data:/b":   "mounted twice",
		"data:/a --tmpfs /a:1MiB":    "already the target",
		"data:~ --env HOME=/dev":     "would cover",
		"data:~ --volume other:~/":   "already the target",
		"data:/a --volume big:/b:1T": "no room for the volume big",
	} {
		s.Sh("true", strings.Fields("--volume "+flags)...).WantCode(125).WantErr(want)
	}
	if got := listVolumes(s.Caller); len(got) != 0 {
		t.Errorf("the failed launches have left %v", got)
	}
	if err := s.Client().RemoveVolume(harness.Context(t), "data"); !errors.Is(err, client.ErrVolumeNotFound) {
		t.Errorf("removing a missing volume: %v", err)
	}
	s.Supctl("volume", "rm", "../0/data").WantCode(125).WantErr("at most 63 letters")
	newCIJob(t).standalone("true", "--volume", "data:/data").Wait().WantCode(125).WantErr("keeps nothing", "--mount")
}

func TestVolumesPagesExamplesWork(t *testing.T) {
	s, page := harness.Start(t), harness.ReadPage(t, "docs/volumes.md")
	user := s.In(s.TempDir(harness.File{Name: "spec.yaml", Content: page.Block("yaml", "labels")}))
	user.Script(page.Block("sh", "cat /notes/today")).WantCode(0).WantOutHas("remember this\nNAME", "notes")
	user.Script(page.Block("sh", "spec.yaml")).WantCode(0).WantOutHas("shop-home", "project=/home/ann/shop")
	user.Supctl("schedule", "add", "count", "--cron", "@daily", "--volume", "notes:/notes", "--", "cat", "/notes/today").OK()
	user.Supctl("schedule", "run", "count").WantOut("remember this\n")
	user.Script(page.Block("sh", "resize")).OK()
	user.Script(page.Block("sh", "cp -a")).OK()
	user.Sh("cat /notes/today", "--volume", "small:/notes").WantOut("remember this\n")
	page.WantAllUsed()
}

func TestVolumeThatSandboxesMakeUseAndLeaveTogetherLosesNoWrite(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // Its appends can overwrite another sandbox's, so a volume has one writer.
	s := harness.Start(t)
	const workers, rounds = 4, 5
	var running []*harness.Process
	for range workers {
		running = append(running, s.Spawn(s.Command("sh", "-ec", fmt.Sprintf(
			`for n in $(seq %d); do supctl run --volume a:/a:16MiB --volume b:/a/b:16MiB -- sh -c 'echo >>/a/f; echo >>/a/b/f'; done`, rounds))))
	}
	for _, p := range running {
		p.Wait().OK()
	}
	s.Sh("cat /a/f /b/f | wc -l; ls /a", "--volume", "a:/a", "--volume", "b:/b").WantOut(fmt.Sprint(2*workers*rounds, "\nf\n"))
	wantShrunk(t, s, volumeImage(s, "a"), 0)
}

func TestVolumeOpensForACallerAtItsBoundSoThatFilesCanBeDeleted(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {max_size_per_caller: 2GiB}"))
	s.Sh("head -c 40M /dev/urandom >/data/big", "--volume", "data:/data:1GiB").OK()
	s.Reload("disks: {max_size_per_caller: 32MiB}")
	s.Sh("true", "--volume", "other:/other").WantCode(125).WantErr("no room")
	s.Sh("! fallocate -l 100M /data/more; rm -f /data/more; rm /data/big", "--volume", "data:/data").WantCode(0).WantErr("room is short")
}
