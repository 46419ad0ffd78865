package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

// imageWithHeaders adds a layer in which each regular file holds its own name.
func imageWithHeaders(t *testing.T, base v1.Image, headers ...tar.Header) v1.Image {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, h := range headers {
		var content string
		if h.Typeflag == tar.TypeReg {
			content = h.Name + "\n"
		}
		h.Size, h.ModTime = int64(len(content)), time.Unix(1000, 0)
		harness.Check(t, w.WriteHeader(&h))
		_, err := io.WriteString(w, content)
		harness.Check(t, err)
	}
	harness.Check(t, w.Close())
	image, err := mutate.AppendLayers(base, static.NewLayer(out.Bytes(), types.DockerUncompressedLayer))
	harness.Check(t, err)
	return image
}

// fileCapabilities returns the PAX record that gives a program the capabilities in a mask.
func fileCapabilities(mask uint16) map[string]string {
	return map[string]string{"SCHILY.xattr.security.capability": string([]byte{1, 0, 0, 2, byte(mask), byte(mask >> 8), 19: 0})}
}

// imageWithOwners has files of several users, in two layers.
func imageWithOwners(t *testing.T) v1.Image {
	return imageWithHeaders(t, imageWithHeaders(t, imageOf(t),
		tar.Header{Typeflag: tar.TypeDir, Name: "t/data", Mode: 0o2700, Uid: 100, Gid: 101},
		tar.Header{Typeflag: tar.TypeReg, Name: "t/data/private", Mode: 0o600, Uid: 100, Gid: 101, PAXRecords: map[string]string{
			"SCHILY.xattr.user.note": "kept", "SCHILY.xattr.trusted.overlay.redirect": "/etc",
		}},
		tar.Header{Typeflag: tar.TypeLink, Name: "t/hard", Linkname: "t/data/private"},
		tar.Header{Typeflag: tar.TypeDir, Name: "t/closed", Mode: 0o555},
		tar.Header{Typeflag: tar.TypeReg, Name: "t/setuid", Mode: 0o4755},
		tar.Header{Typeflag: tar.TypeReg, Name: "t/setgid", Mode: 0o2755, Gid: 101},
		tar.Header{Typeflag: tar.TypeFifo, Name: "t/fifo", Mode: 0o620, Uid: 100},
		tar.Header{Typeflag: tar.TypeSymlink, Name: "t/link", Linkname: "data", Uid: 100},
		tar.Header{Typeflag: tar.TypeReg, Name: "t/stranger", Mode: 0o600, Uid: 1 << 20},
		tar.Header{Typeflag: tar.TypeReg, Name: "caps/both", Mode: 0o755, PAXRecords: fileCapabilities(1<<unix.CAP_SETUID | 1<<unix.CAP_NET_RAW)},
		tar.Header{Typeflag: tar.TypeReg, Name: "caps/raw", Mode: 0o755, PAXRecords: fileCapabilities(1 << unix.CAP_NET_RAW)},
	), tar.Header{Typeflag: tar.TypeReg, Name: "t/data/later", Mode: 0o644})
}

const imageListing = "cd /t; stat -c '%n %A %u:%g %Y' * data/*; [ $(stat -c %i hard) = $(stat -c %i data/private) ]"

const imageOwnersListed = `closed dr-xr-xr-x 0:0 1000
data drwx--S--- 100:101 1000
fifo prw--w---- 100:0 1000
hard -rw------- 100:101 1000
link lrwxrwxrwx 100:0 1000
setgid -rwxr-sr-x 0:101 1000
setuid -rwsr-xr-x 0:0 1000
stranger -rw------- 65534:0 1000
data/later -rw-r--r-- 0:0 1000
data/private -rw------- 100:101 1000
`

// storedLayers returns the directories of a user's layers.
func storedLayers(t *testing.T, s *harness.Supervisor, owner harness.User) []string {
	t.Helper()
	dirs, err := filepath.Glob(fmt.Sprintf("%s/images/v2/%d/layers/*", s.StateDir, owner.UID))
	harness.Check(t, err)
	return dirs
}

func TestImageKeepsItsOwnersModesLinksAndAttributesUnderRoot(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--image", imageArchive(t, imageWithOwners(t)), "--root", "--mount", s.TempDir(harness.File{Name: "f", Content: "f\n"})+"/f:/t/data/.sub/mounted")
	box.Sh(strings.ReplaceAll(imageListing, "* data/*", "closed fifo hard link set* stranger data/*") + "; stat -c %A%U data; cat data/.sub/mounted").
		WantOut(strings.Replace(imageOwnersListed, "data drwx--S--- 100:101 1000\n", "", 1) + "drwx--S---service\nf\n")
	box.Sh("su service -c 'echo more >>/t/hard; cat /t/data/private'").WantOut("t/data/private\nmore\n")
	box.Sh("cat later", "--cwd", "/t/data").WantOut("t/data/later\n")
	box.Sh("su service -c 'touch /t/new'").WantFailure().WantErr("Permission denied")

	xattrs := map[string]string{}
	for _, dir := range storedLayers(t, s, harness.Alice) {
		for _, name := range []string{"t/hard user.note", "t/hard trusted.overlay.redirect", "caps/both security.capability", "caps/raw security.capability"} {
			file, key, _ := strings.Cut(name, " ")
			value := make([]byte, 64)
			if n, err := unix.Lgetxattr(dir+"/files/"+file, key, value); err == nil {
				xattrs[name] = fmt.Sprintf("%x", value[:n])
			}
		}
	}
	// The capability is CAP_SETUID alone, and only in a namespace whose root is the first stored id.
	if want := "map[caps/both security.capability:01000003800000000000000000000000000000000000fe7f t/hard user.note:6b657074]"; fmt.Sprint(xattrs) != want {
		t.Errorf("the stored attributes are %v", xattrs)
	}
	store := s.StateDir + "/images"
	s.As(harness.Root).Host("find", store, "-name", "setuid", "-perm", "-4000", "-printf", "%U\n").WantOut("2147352576\n")
	s.As(harness.Root).Host("find", store, "-perm", "/6000", "(", "-uid", "-2147352576", "-o", "-gid", "-2147352576", ")").WantOut("")
	s.As(harness.User{UID: 0x7FFE0000, GID: 0x7FFE0000}).Host("ls", store+"/v2").WantFailure().WantErr("Permission denied")
}

func TestImageBelongsWhollyToAWorkloadThatIsNotRoot(t *testing.T) {
	box := harness.Start(t).Launch("--image", imageArchive(t, imageWithOwners(t)))
	box.Sh("find /t ! -user $(id -u) -o ! -group $(id -g) -o -perm /6000").WantOut("")
	box.Sh("cd /t; echo more >>hard; cat data/private data/later stranger; touch closed/new; cp -a /t /tmp/copy; rm -r /t").
		WantOut("t/data/private\nmore\nt/data/later\nt/stranger\n")
}

func TestImageDirectoryKeepsItsOwners(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It counts holes among the blocks of a file.
	// Holes do not count against the limit.
	s := harness.Start(t, harness.Config("images: {max_size: 16MiB}"))
	dir := imageDirectory(t, harness.Root, append(imageBase(t), imageFile("t/open", ""), imageFile("t/secret", "read\n"), imageFile("t/.wh.file", ""))...)
	s.As(harness.Root).In(dir+"/t").Host("sh", "-ec", "chown 100:101 open secret; chmod 4755 open; chmod 600 secret; truncate -s 64M holes").OK()
	const list = "cd /t; stat -c '%n %a %U' .wh.file open; stat -c '%s %b' holes; cat secret"
	const listed = ".wh.file 644 root\nopen 4755 service\n67108864 0\n"
	harness.Check(t, os.Chmod(dir+"/t/holes", 0o644))
	s.As(harness.Root).Sh(list, "--image", dir, "--root").WantOut(listed + "read\n")
	s.Sh(list, "--image", dir, "--root").WantFailure().WantOutHas(listed).WantErr("cannot read", "t/secret")
}

func TestImagesShareTheirLowerLayers(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	one, two := imageSaying(t, "one"), imageSaying(t, "two")
	first, second := registry.push("one", one), registry.push("two", two)
	want := func(layers int) {
		t.Helper()
		if dirs := storedLayers(t, s, harness.Alice); len(dirs) != layers {
			t.Fatalf("want %d layers, and the store has %q", layers, dirs)
		}
	}
	s.Supctl("images", "pull", first).OK()
	fetched, release := registry.holdLayer(imageOf(t))
	release()
	s.Restart()
	box := s.Launch("--image", second)
	if want(3); len(fetched) > 0 {
		t.Error("the shared layer was fetched again")
	}
	s.Supctl("images", "prune", first).OK()
	want(2)
	box.Sh("cat /says").WantOut("two")
	box.Teardown()

	// A prune spares the layers that a pull is building on.
	begun, release := registry.holdLayer(one)
	run := s.Background("run", "--image", first, "--", "cat", "/says")
	imageAwait(t, begun)
	s.Supctl("images", "prune", second).OK()
	release()
	run.Wait().WantOut("one")
	want(2)
	s.Supctl("images", "prune").OK()
	imageWantNone(t, s)
}

func TestImageDirectoryThatALayerReplacesHidesTheOldOne(t *testing.T) {
	dir := func(name string) imageEntry { return imageEntry{tar.TypeDir, name, "", 0o755} }
	image := imageOf(t, []imageEntry{imageFile("t/a/old", ""), imageFile("t/a/sub/old", ""), imageFile("t/b/old", ""), imageFile("t/lower", "linked")},
		[]imageEntry{imageFile("t/.wh.a", ""), dir("t/a"), imageFile("t/a/sub/new", ""), imageFile("t/b", ""), {tar.TypeLink, "t/hard", "t/lower", 0}},
		[]imageEntry{dir("t/b")})
	harness.Start(t).Sh("cd /t; find . | sort | xargs; cat hard; stat -c %h lower", "--image", imageLayout(t, image)).
		WantOut(". ./a ./a/sub ./a/sub/new ./b ./hard ./lower\nlinked2\n")
}

func TestImageOfMoreLayersThanAreStackedRuns(t *testing.T) {
	s, image := harness.Start(t), imageOf(t)
	for n := range 40 {
		image = imageWithHeaders(t, image, tar.Header{Typeflag: tar.TypeReg, Name: fmt.Sprint("t/", n), Mode: 0o600, Uid: 100},
			tar.Header{Typeflag: tar.TypeReg, Name: fmt.Sprint("t/.wh.", n-12)})
	}
	layout := imageLayout(t, image)
	const list = "cat /t/* | wc -l; stat -c %U /t/28 /t/39"
	s.Sh(list, "--image", layout).WantOut("12\ncordon\ncordon\n")
	s.Sh(list, "--image", layout, "--root").WantOut("12\nservice\nservice\n")
}

func TestImageRunsFromAStoreThatCannotBeIDMapped(t *testing.T) {
	s := harness.Start(t)
	s.Stop()
	store := s.StateDir + "/images"
	harness.Check(t, unix.Mount("ramfs", store, "ramfs", 0, "mode=700"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(store, unix.MNT_DETACH)) })
	s.Restart()
	image := imageArchive(t, imageWithOwners(t))
	s.Sh("find /t ! -user $(id -u) -o -perm /6000; cat /t/hard", "--image", image).WantOut("t/data/private\n").WantNowhere("without its owners")
	s.Sh("stat -c %U:%a /t/data", "--image", image, "--root").WantOut("root:700\n").WantErr("without its owners")
}

func TestImageGivesItsEnvironmentAndWorkingDirectory(t *testing.T) {
	s := harness.Start(t)
	with := func(config v1.Config) string {
		image, err := mutate.Config(imageOf(t, []imageEntry{{tar.TypeReg, "opt/tools/tool", "#!/bin/sh\necho tool runs\n", 0o755}}), config)
		harness.Check(t, err)
		return imageArchive(t, image)
	}
	image := with(v1.Config{Env: []string{"PATH=/opt/tools:/bin", "A=image", "B=image", "C=a=b", "HOME=/nowhere", "UNSET"}, WorkingDir: "/srv/app/"})
	box := s.Launch("--image", image, "--env", "B=spec")
	s.Kill()
	s.Restart()
	box.Exec("tool").WantOut("tool runs\n")
	box.Sh("echo $A $B $C $HOME ${UNSET-unset}; pwd").WantOut("image spec a=b /home/cordon unset\n/srv/app\n")
	s.Supctl("cp", s.TempDir(harness.File{Name: "f", Content: "copied"})+"/f", box.ID+":f").OK()
	box.Exec("cat", "/srv/app/f").WantOut("copied")

	if got := startMCP(t, s.Caller, nil, "--gate", "allow-shell", "--image", image).sh(t, "", "rm -rf /srv/app"); got != "denied: the command deletes the whole workspace" {
		t.Errorf("an MCP server's gate: %s", got)
	}

	s.Sh("ls", "--image", image, "--workspace", s.TempDir(harness.File{Name: "mine"})).WantOut("mine\n")
	s.Sh("pwd", "--image", image, "--volume", "v:/workspace").WantOut("/workspace\n")
	s.Sh("pwd", "--image", with(v1.Config{WorkingDir: "/"})).WantOut("/workspace\n")
	s.Sh("true", "--image", with(v1.Config{Env: []string{"A=" + strings.Repeat("a", 256<<10)}})).WantCode(125).WantErr("its environment", "at most")
}

func TestFileCallsReachWhatAnImagesOtherUsersOwn(t *testing.T) {
	s := harness.Start(t)
	local, hosts := s.TempDir(harness.File{Name: "f", Content: "copied\n"}), harness.TempDir(t, harness.Root)
	harness.WriteFile(t, harness.User{UID: 100, GID: 101}, hosts+"/secret", "host-secret")
	harness.Check(t, os.Chmod(hosts+"/secret", 0o600))
	box := s.Launch("--image", imageArchive(t, imageWithOwners(t)), "--root", "--mount", hosts+":/m")
	for _, to := range []string{"/t/data/new/f", "/t/data/private", "/t/f"} {
		s.Supctl("cp", local+"/f", box.ID+":"+to).OK()
	}
	box.Sh("stat -c %U:%G /t/data/new/f /t/data/private /t/f; cat /t/data/private").WantOut("service:service\nservice:service\nroot:root\ncopied\n")
	s.Supctl("cp", box.ID+":/t/hard", local+"/hard").OK()
	s.Supctl("cp", box.ID+":/t/data", local+"/data").OK()
	s.In(local).Host("cat", "hard", "data/later", "data/new/f").WantOut("t/data/private\nt/data/later\ncopied\n")
	// The host's users are none of the sandbox's.
	s.Supctl("cp", box.ID+":/m/secret", local+"/secret").WantCode(125).WantErr("permission denied")

	_, err := s.Stub().Remove(harness.Context(t), &cordonv1.RemoveRequest{Sandbox: box.ID, Path: []byte("/t/data"), Recursive: true})
	harness.Check(t, err)
	box.Sh("test ! -e /t/data").WantCode(0)

	beneath := s.Launch("--image", imageArchive(t, imageWithOwners(t)), "--root", "--workspace", local+":/t/data/work")
	beneath.Sh("echo made >made; cat made").WantOut("made\n")
	s.Supctl("cp", local+"/f", beneath.ID+":copy").OK()
	beneath.Flush()
	s.Host("cat", local+"/copy").WantOut("copied\n")
}
