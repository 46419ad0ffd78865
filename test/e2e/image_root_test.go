package e2e

import (
	"archive/tar"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// imageWithApt is a root directory with this machine's apt and dpkg, and no package.
func imageWithApt(t *testing.T) string {
	t.Helper()
	paths := []string{"/usr/lib/apt/methods/http", "/usr/lib/apt/methods/store", "/usr/lib/apt/methods/gpgv"}
	for _, tool := range []string{"apt-get", "dpkg", "dpkg-deb", "dpkg-split", "tar"} {
		paths = append(paths, testenv.RequireTool(t, tool))
	}
	libraries, err := exec.Command("ldd", paths...).Output()
	harness.Check(t, err)
	for word := range strings.FieldsSeq(string(libraries)) {
		if strings.HasPrefix(word, "/") && !strings.HasSuffix(word, ":") && !slices.Contains(paths, word) {
			paths = append(paths, word)
		}
	}
	entries := append(imageBase(t),
		imageFile("etc/passwd", "root:x:0:0::/root:/bin/sh\n_apt:x:42:65534::/:/bin/false\nservice:x:100:101::/:/bin/sh\n"),
		imageFile("etc/apt/sources.list", "deb [trusted=yes] http://apt.wild.test/ ./\n"),
		imageFile("var/lib/dpkg/status", ""), imageLink("sbin/ldconfig", "/bin/busybox"))
	for _, path := range append(paths, "/usr/share/dpkg/cputable", "/usr/share/dpkg/tupletable") {
		entries = append(entries, imageEntry{tar.TypeReg, path, harness.ReadFile(t, path), 0o755})
	}
	dir := imageDirectory(t, harness.Root, entries...)
	for _, empty := range []string{"etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/dpkg/updates", "var/lib/dpkg/info", "var/lib/apt/lists", "var/cache/apt/archives", "var/log/apt"} {
		harness.Mkdir(t, harness.Root, filepath.Join(dir, empty))
	}
	return dir
}

// imageServePackages serves "daemon", whose files are not all root's, and "elevated", which has a setuid file.
func imageServePackages(t *testing.T) {
	t.Helper()
	repository := harness.TempDir(t, harness.Root)
	harness.NewCaller(t, "").As(harness.Root).In(repository).Host("sh", "-ec", `
		umask 022
		for p in daemon elevated; do
			mkdir -p $p/DEBIAN $p/usr/bin
			printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: a <a@a.test>\nDescription: a fixture\n' $p >$p/DEBIAN/control
			printf '#!/bin/sh\necho %s runs\n' $p >$p/usr/bin/$p
		done
		mkdir -p daemon/srv/shipped
		chown 100:101 daemon/srv/shipped
		printf '#!/bin/sh -e\nmkdir -m 700 /srv/made\nchown service: /srv/made\nsu service -c "touch /srv/made/state"\n' >daemon/DEBIAN/postinst
		chmod 755 daemon/DEBIAN/postinst daemon/usr/bin/daemon
		chmod 4755 elevated/usr/bin/elevated
		for p in daemon elevated; do
			dpkg-deb -Zgzip -b $p $p.deb
			cat $p/DEBIAN/control >>Packages
			printf 'Filename: %s\nSize: %s\nSHA256: %.64s\n\n' $p.deb $(wc -c <$p.deb) "$(sha256sum $p.deb)" >>Packages
		done`).OK()
	t.Cleanup(harness.World(t).Handle("apt.wild.test", http.FileServer(http.Dir(repository))))
}

func TestImageRootInstallsPackages(t *testing.T) {
	s, image := harness.Start(t), imageWithApt(t)
	imageServePackages(t)
	const install = "apt-get update >&2 && apt-get install -y daemon >&2"
	s.Sh(install, "--image", image, "--allow", "apt.wild.test").WantFailure().WantErr("superuser")

	box := s.Launch("--image", image, "--root", "--allow", "apt.wild.test")
	box.Sh(install + " && daemon && stat -c %U:%G /srv/shipped /srv/made/state").
		WantOut("daemon runs\nservice:service\nservice:service\n").WantNowhere("unsandboxed")
	box.Sh("apt-get install -y elevated >&2 && elevated && stat -c %a /usr/bin/elevated").WantOut("elevated runs\n4755\n")
	s.Sh("daemon", "--image", image, "--root").WantCode(127)
}

func TestImageRootLeavesOnlyTheCallersFilesOnTheHost(t *testing.T) {
	s, image := harness.Start(t), imageArchive(t, imageOf(t))
	for _, user := range []harness.User{harness.Alice, harness.Root} {
		workspace, other := harness.TempDir(t, user), harness.TempDir(t, user)
		box := s.As(user).Launch("--image", image, "--root", "--workspace", workspace, "--mount", other+":/other:rw")
		box.Sh("touch /own && chown service:service /own && su service -c 'touch /tmp/own'").WantCode(0)
		for inside, outside := range map[string]string{"/workspace": workspace, "/other": other} {
			box.Sh("chmod 777 . && touch file && chown 0:0 file && stat -c %u:%g file", "--cwd", inside).WantOut("0:0\n")
			for _, script := range []string{"chown service file", "chgrp service file", "su service -c 'touch foreign'", "chmod u+s file"} {
				box.Sh(script, "--cwd", inside).WantFailure()
			}
			box.Sh("chmod g+s file; chmod 6755 /own; cp -p /own copy; mv /own .; touch /own; chown service /own", "--cwd", inside)
			s.As(harness.Root).Host("find", outside, "!", "-uid", fmt.Sprint(user.UID), "-o", "!", "-gid", fmt.Sprint(user.GID), "-o", "-perm", "/6000").WantOut("")
		}
	}
}

func TestImageRootReadsNoMoreThanTheCaller(t *testing.T) {
	s := harness.Start(t)
	const barred = 43001
	member := harness.User{UID: harness.Alice.UID, GID: harness.Alice.GID, Groups: []uint32{barred}}
	dir := harness.TempDir(t, harness.Root)
	for name, file := range map[string]struct {
		owner harness.User
		mode  os.FileMode
	}{
		"open": {harness.Root, 0o644}, "roots": {harness.Root, 0o600}, "bobs": {harness.User{UID: harness.Bob.UID, GID: member.GID}, 0o600},
		"services": {harness.User{UID: 100, GID: 101}, 0o660}, "all-but-a-group": {harness.User{GID: barred}, 0o604},
		"all-but-my-group": {harness.User{GID: member.GID}, 0o604},
	} {
		harness.WriteFile(t, file.owner, dir+"/"+name, name+"\n")
		harness.Check(t, os.Chmod(dir+"/"+name, file.mode))
	}
	s.As(member).Sh("cat /m/*; su service -c 'id -u; cat /m/*'; true", "--image", imageArchive(t, imageOf(t)), "--root", "--mount", dir+":/m").
		WantOut("open\n100\nopen\n")
}

func TestImageRootHasNoPowerOverTheSandboxAndIsReported(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	box := s.Launch("--image", imageArchive(t, imageOf(t)), "--root", "--allow", "a.test")
	box.Sh("id -un; echo $USER $HOME; awk '/^(CapEff|CapBnd|NoNewPrivs)/ {print $2}' /proc/self/status; ps -o stat | grep -c Z; true").
		WantOut("root\nroot /root\n00000000000000fb\n00000000000000fb\n0\n0\n")
	box.Sh("chroot / true").WantErr(filterRefused + "chroot")
	box.Sh("mkfifo -m 666 /tmp/up; su service -c 'echo >/tmp/up; exec sleep 600' & cat /tmp/up; kill $!").WantCode(0)
	for _, script := range []string{
		"mount -t tmpfs x /tmp", "umount /proc/keys", "ip link set eth0 down", "hostname other", "mknod /null c 1 3", "chroot / true",
		"unshare -U true", "nsenter -U/proc/self/ns/user true", "kill -9 1", "cat /proc/1/environ", "ls /proc/1/root/",
		"touch /run/cordon/x", "chmod 777 /dev", "echo 1 >/proc/sys/net/ipv4/ip_forward",
	} {
		box.Sh(script).WantFailure()
	}

	box.Background("exec", "--", "sh", "-c", "echo up; exec sleep 601").AwaitOut("up")
	for _, m := range s.Processes() {
		if !strings.Contains(m.Cgroup, ".work/") {
			continue
		}
		if uid := strings.Fields(harness.ProcStatus(t, m.PID)["Uid"])[1]; strings.Contains(m.Command, "601") && uid != fmt.Sprint(harness.Alice.UID) {
			t.Errorf("on the host, %q is uid %s", m.Command, uid)
		}
		// Whoever owned the namespace could enter it from the host, and be any of its users there.
		s.Host("nsenter", "--preserve-credentials", "--user", "--target", fmt.Sprint(m.PID), "true").WantFailure()
	}
	report := box.Inspect().Isolation
	if m := report.GetMechanisms(); report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED ||
		m.GetUid() != harness.Alice.UID || m.GetCapabilities() != 0xfb || !slices.Contains(m.GetNamespaces(), "user") {
		t.Errorf("the report is %v", report)
	}
}

func TestImageRootSandboxesShareNoIDs(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s, image := harness.Start(t, harness.Config("images: {root_sandboxes: 2, first_id: 1310720}")), imageArchive(t, imageOf(t))
	const showMap = "xargs </proc/self/uid_map"
	first := s.Launch("--image", image, "--root")
	first.Sh(showMap).WantOut("0 41001 1 1 1310721 65535\n")
	s.As(harness.Bob).Launch("--image", image, "--root").Sh(showMap).WantOut("0 41002 1 1 1376257 65535\n")
	s.Sh("true", "--image", image, "--root").WantCode(125).WantErr("images.root_sandboxes")
	first.Teardown()
	s.Sh("true", "--image", image, "--root").WantCode(0)
	s.As(harness.User{UID: 1310720, GID: 1}).Sh("true", "--image", image, "--root").WantCode(125).WantErr("images.first_id")

	s.Reload("images: {root_sandboxes: 0}")
	s.Sh("true", "--image", image, "--root").WantCode(125).WantErr("does not permit")
	s.Sh("true", "--image", image).WantCode(0)
}

func TestImageRootRefusesAWritableGrantThatCannotBeIDMapped(t *testing.T) {
	s, image, dir := harness.Start(t), imageArchive(t, imageOf(t)), harness.TempDir(t, harness.Alice)
	harness.Check(t, unix.Mount("ramfs", dir, "ramfs", 0, "mode=777"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	s.Sh("true", "--image", image, "--root", "--mount", dir+":/m:rw").WantCode(125).WantErr("cannot be id-mapped")
	s.Sh("ls /m", "--image", image, "--root", "--mount", dir+":/m").WantCode(0)
}

func TestImageRootWorksWithGitAndFileCalls(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It does not report a chown that the host refuses.
	s := harness.Start(t)
	workspace := s.TempDir(harness.File{Name: "f", Content: "copied"})
	s.In(workspace).Host("git", "init", "-q").OK()
	box := s.Launch("--image", imageArchive(t, imageOf(t)), "--root", "--workspace", workspace, "--git", "private")
	box.Sh("touch .git/x && ! chown service .git/x").WantCode(0)
	s.Supctl("cp", workspace+"/f", box.ID+":/etc/f").OK()
	box.Sh("stat -c %U /etc/f; cat /etc/f").WantOut("root\ncopied")
}

func TestImageRootOwnsEveryChangeToACopyOnWriteWorkspace(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It does not report a chown that the host refuses.
	s := harness.Start(t)
	workspace := s.TempDir(harness.File{Name: "old", Content: "old"})
	box := s.Launch("--image", imageArchive(t, imageOf(t)), "--root", "--workspace", workspace, "--cow")
	box.Sh("chmod 777 . && echo new >new && ! chown service old && ! su service -c 'touch foreign'").WantCode(0)
	box.Supctl("apply").OK()
	harness.WantOwner(t, workspace+"/new", harness.Alice)
}
