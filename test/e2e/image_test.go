package e2e

import (
	"archive/tar"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/cordon/cordon/test/harness"
)

func TestImageOfEveryKindRunsAndIsUnpackedOnce(t *testing.T) {
	s, registry := imageSupervisor(t, ""), newImageRegistry(t, "")
	image, err := mutate.AppendLayers(imageOf(t), imageLayer(t, []imageEntry{imageFile("says", "hello")}, tarball.WithCompression(compression.ZStd)))
	harness.Check(t, err)
	digest, err := image.Digest()
	harness.Check(t, err)
	layout, archive := imageLayout(t, image), imageArchive(t, image)
	s.As(harness.Root).Host("sh", "-ec", `gzip -1k "$0"; tar -C "$1" -cf "$0.oci" .`, archive, layout).OK()
	platforms := mutate.AppendManifests(empty.Index,
		mutate.IndexAddendum{Add: imageSaying(t, "wrong"), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: "s390x"}}},
		mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: runtime.GOARCH}}})
	tag := registry.push("one:v1", image)
	for kind, source := range map[string]string{
		"directory": imageDirectory(t, harness.Root, append(imageBase(t), imageFile("says", "hello"))...),
		"layout":    layout, "layout in a tar file": archive + ".oci", "archive": archive, "compressed archive": archive + ".gz",
		"tag": tag, "digest": registry.host + "/one@" + digest.String(), "index": registry.push("many", platforms),
	} {
		t.Run(kind, func(t *testing.T) {
			s.T(t).Sh("cat /says; test ! -e /usr", "--image", source).WantOut("hello")
			s.T(t).Supctl("images", "prune").OK()
			s.T(t).As(harness.Bob).Supctl("images", "pull", source).OK()
		})
	}
	id, err := image.ConfigName()
	harness.Check(t, err)
	stored := imagesOf(s.As(harness.Bob))
	if len(stored) != 2 || stored[0].GetDigest() != id.String() && stored[1].GetDigest() != id.String() {
		t.Errorf("want the directory and %s, and the store has %v", id, stored)
	}
}

func TestImageGetsTheSandboxsAccountsNetworkAndEnvironment(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--image", imageArchive(t, imageOf(t)), "--allow", "a.test", "--workspace", s.TempDir(harness.File{Name: "f", Content: "mine\n"}),
		"--mount", s.TempDir(harness.File{Name: "g", Content: "mounted\n"})+":/not/in/the/image")
	box.Sh(`id -un; id -u; id -u service; echo "[$FROM_IMAGE]"; touch ~/x /tmp/x /dev/shm/x; cat f /not/in/the/image/g`).
		WantOut("cordon\n41001\n100\n[1]\nmine\nmounted\n")
	box.Sh("wget -qO- http://a.test/x").WantCode(0).WantOutHas("a.test /x")
	box.Sh("wget -qO- http://b.test/x").WantFailure()
	box.Sh("tty", "-t").WantOutHas("/dev/pts/")
	box.Supctl("inspect", "-o", "json").WantOutHas("ISOLATION_STATUS_SANDBOXED")
}

func TestImageWritesAreOneSandboxsAndBounded(t *testing.T) {
	s, image := harness.Start(t), imageArchive(t, imageSaying(t, "original"))
	first, second := s.Launch("--image", image, "--memory", "64MiB"), s.Launch("--image", image)
	first.Sh("echo changed >/says; mv /etc /etc2; cat /says").WantOut("changed\n")
	first.Sh("dd if=/dev/zero of=/big bs=1M count=60").WantFailure().WantErr("No space left")
	second.Sh("cat /says; test -d /etc").WantOut("original")
	for _, dir := range []string{"/dev", "/proc", "/run", "/run/cordon", "/sys"} {
		second.Exec("mv", dir, dir+".aside").WantFailure()
	}
	s.Kill()
	s.Restart()
	s.Sh("cat /says; test ! -e /big", "--image", image).WantOut("original")
}

func TestImageLayersApplyInOrderWithTheirWhiteouts(t *testing.T) {
	image := imageOf(t, []imageEntry{
		imageFile("t/gone", ""), imageFile("t/kept", "old"), imageFile("t/opaque/old", ""), imageFile("t/opaque/sub/old", ""),
		imageFile("t/was-dir/x", ""), imageFile("t/was-file", ""), {tar.TypeDir, "t/closed", "", 0o555},
		imageFile("t/real/a", ""), imageLink("t/alias", "/t/real"),
	}, []imageEntry{
		imageFile("t/.wh.gone", ""), imageFile("t/kept", "new"), imageFile("t/.wh.kept", ""),
		imageFile("t/opaque/sub/new", ""), imageFile("t/opaque/.wh..wh..opq", ""),
		imageFile("t/was-dir", ""), {tar.TypeDir, "t/was-file", "", 0o755}, imageFile("t/closed/in", ""),
		imageFile("t/alias/b", ""), {tar.TypeLink, "t/hard", "t/kept", 0}, imageFile("t/absent/.wh.x", ""),
	})
	harness.Start(t).Sh("cd /t; find . -type f | sort | xargs; cat hard; test -d was-file -a ! -e absent", "--image", imageLayout(t, image)).
		WantOut("./closed/in ./hard ./kept ./opaque/sub/new ./real/a ./real/b ./was-dir\nnew")
}

func TestImageEntriesCannotReachTheHost(t *testing.T) {
	s := harness.Start(t)
	// The helper's user could write here.
	host := s.TempDir(harness.File{Name: "victim", Content: "intact"})
	up := strings.Repeat("../", 16)
	image := imageOf(t, []imageEntry{
		imageFile(up+host+"/dotdot", "x"), imageFile(host+"/absolute", "x"),
		imageLink("abs", host), imageFile("abs/through", "x"), imageLink("rel", up+host), imageFile("rel/relative", "x"),
		imageLink("last", host+"/victim"), imageFile("last", "x"),
		{tar.TypeReg, "setuid", "x", 0o6755}, {tar.TypeChar, "device", "", 0o666}, {tar.TypeFifo, "fifo", "", 0o666},
	}, []imageEntry{imageFile("abs/.wh.victim", "")})
	s.Sh(fmt.Sprintf("ls %s | xargs; stat -c %%a /setuid; test ! -e /device -a -p /fifo", host), "--image", imageArchive(t, image)).
		WantOut("absolute dotdot relative through\n755\n")

	for problem, entry := range map[string]imageEntry{
		"no such file":     {tar.TypeLink, "stolen", host + "/victim", 0},
		"names no file":    imageFile("etc/.wh...", ""),
		"directories deep": imageFile(strings.Repeat("d/", 200)+"f", ""),
	} {
		s.Sh("true", "--image", imageArchive(t, imageOf(t, []imageEntry{entry}))).WantCode(125).WantErr(problem)
	}
	s.Host("sh", "-c", `ls "$0"; cat "$0/victim"`, host).WantOut("victim\nintact")
}

func TestImageLinksNeverLeadInitToTheHost(t *testing.T) {
	s := harness.Start(t)
	host := harness.TempDir(t, harness.Root, harness.File{Name: "passwd", Content: "host-secret"})
	var dirs []imageEntry
	for _, dir := range []string{"etc", "dev", "proc", "sys", "run", "tmp", "var", "home", "root"} {
		dirs = append(dirs, imageLink(dir, host))
	}
	files := []imageEntry{imageLink("dev/pts", host), imageLink("run/cordon", host), imageLink("home/cordon", host), imageLink("sys/devices", host)}
	for _, file := range []string{"etc/passwd", "etc/group", "etc/hosts", "etc/resolv.conf", "dev/null"} {
		files = append(files, imageLink(file, host+"/passwd"))
	}
	for _, links := range [][]imageEntry{dirs, files} {
		image := imageArchive(t, imageOf(t, links))
		for _, root := range []string{"--root=false", "--root"} {
			s.Sh("cat /etc/passwd /etc/group /etc/hosts; echo x >/dev/null && touch ~/x /tmp/x /run/x && ls /proc/1", "--image", image, root).
				WantCode(0).WantOutHas("localhost").WantNowhere("host-secret")
		}
	}
	linked := imageArchive(t, imageOf(t, []imageEntry{imageLink("workspace", host)}))
	s.Sh("true", "--image", linked, "--workspace", s.TempDir()+":/workspace").WantCode(125).WantErr("/workspace is a symbolic link")
	s.Sh("ls /workspace/", "--image", linked, "--workspace", s.TempDir(harness.File{Name: "mine"})).WantOut("mine\n")
	s.Host("sh", "-c", `ls "$0"; cat "$0/passwd"`, host).WantOut("passwd\nhost-secret")
	harness.WantOwner(t, host, harness.Root)
}

func TestImageSourceIsReadWithTheCallersRights(t *testing.T) {
	s := harness.Start(t)
	archive := imageArchive(t, imageSaying(t, "private"))
	harness.Check(t, os.Chown(archive, int(harness.Bob.UID), -1))
	harness.Check(t, os.Chmod(archive, 0o600))
	s.As(harness.Bob).Sh("cat /says", "--image", archive).WantOut("private")
	s.Sh("cat /says", "--image", archive).WantCode(125).WantErr("permission denied")

	dir := imageDirectory(t, harness.Bob, append(imageBase(t), imageEntry{tar.TypeReg, "secret", "private", 0o600})...)
	s.As(harness.Bob).Sh("cat /secret", "--image", dir).WantOut("private")
	s.As(harness.Root).Sh("cat /secret", "--image", dir).WantOut("private")
	s.Sh("cat /secret", "--image", dir, "--root").WantFailure().WantErr("cannot read", `"secret"`).WantNowhere("private")

	s.Reload(fmt.Sprintf("shared_roots: [%s]", dir))
	s.As(harness.Bob).Sh("true", "--image", dir).WantCode(0)
	s.As(harness.Bob).Sh("true", "--image", archive).WantCode(125).WantErr("the operator shares only")
}

func TestImageFollowsItsSourceButASandboxDoesNot(t *testing.T) {
	s := harness.Start(t)
	dir := imageDirectory(t, harness.Alice, append(imageBase(t), imageFile("says", "one"))...)
	box := s.Launch("--image", dir)
	harness.WriteFile(t, harness.Alice, dir+"/says", "two")
	s.In(dir).Sh("cat /says", "--image", ".").WantOut("two")
	box.Sh("cat /says").WantOut("one")

	archive := imageArchive(t, imageSaying(t, "one"))
	s.Sh("cat /says", "--image", archive).WantOut("one")
	harness.Check(t, exec.Command("cp", imageArchive(t, imageSaying(t, "two")), archive).Run())
	s.Sh("cat /says", "--image", archive).WantOut("two")
}

func TestImageServesEachUserThatRootRunsAs(t *testing.T) {
	s, image := harness.Start(t), imageArchive(t, imageOf(t))
	root := s.As(harness.Root)
	root.Sh("touch /bin/x; stat -c %u /bin/busybox", "--image", image, "--user", "41002").WantOut("41002\n")
	root.Sh("touch /bin/x; stat -c %u /bin/busybox", "--image", image).WantOut("65521\n")
	if stored := imagesOf(root); len(stored) != 1 {
		t.Errorf("the store has %v", stored)
	}
}

func TestImageThatIsDamagedOrUnfitIsRefusedAndLeavesNothing(t *testing.T) {
	s := harness.Start(t)
	swapped := imageSaying(t, "genuine")
	layout := imageLayout(t, swapped)
	manifest, err := swapped.Manifest()
	harness.Check(t, err)
	forged := string(imageTar(t, imageFile("says", "forged")))
	harness.WriteFile(t, harness.Root, filepath.Join(layout, "blobs/sha256", manifest.Layers[1].Digest.Hex), forged)
	// An archive has no manifest digest, so only the config vouches for its layers.
	archive := imageArchive(t, swapped)
	s.As(harness.Root).Host("sh", "-ec", `cd "${0%/*}"; cp "$1/blobs/sha256/$2" "$2.tar.gz"; tar -rf "$0" "$2.tar.gz"`, archive, layout, manifest.Layers[1].Digest.Hex).OK()
	foreign, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "s390x"})
	harness.Check(t, err)
	files := s.TempDir(harness.File{Name: "text", Content: "not an archive"}, harness.File{Name: "plain", Content: forged},
		harness.File{Name: "cut", Content: harness.ReadFile(t, archive)[:100_000]})

	for source, problem := range map[string]string{
		layout: "has the digest", archive: "has the digest",
		imageLayout(t, foreign):              "linux/s390x",
		imageLayout(t, swapped, imageOf(t)):  "holds 2 images",
		files + "/text":                      "neither a docker-save archive nor an OCI layout",
		files + "/plain":                     "unpack a plain root filesystem",
		files + "/cut":                       "read the archive: unexpected EOF",
		files + "/absent":                    "no such file",
		"/dev/null":                          "neither a directory nor a regular file",
		"registry.wild.test/Capitals Spaced": "not of the form",
		"image.tar":                          "./image.tar",
	} {
		s.Sh("true", "--image", source).WantCode(125).WantErr(problem)
	}
	s.Sh("true", "--root").WantCode(125).WantErr("image")
	imageWantNone(t, s)
}

func TestImageIsHeldToTheOperatorsLimits(t *testing.T) {
	s := harness.Start(t, harness.Config("images: {max_size: 8MiB, max_entries: 500, max_size_per_caller: 10MiB}"))
	var many []imageEntry
	for n := range 500 {
		many = append(many, imageFile(fmt.Sprint(n), ""))
	}
	s.Sh("true", "--image", imageArchive(t, imageSaying(t, strings.Repeat("0", 8<<20)))).WantCode(125).WantErr("images.max_size")
	s.Sh("true", "--image", imageArchive(t, imageOf(t, many))).WantCode(125).WantErr("images.max_entries")
	s.Sh("true", "--image", imageDirectory(t, harness.Root, append(many, imageFile("more", ""))...)).WantCode(125).WantErr("images.max_entries")
	imageWantNone(t, s)

	first, second := imageArchive(t, imageSaying(t, strings.Repeat("1", 4<<20))), imageArchive(t, imageSaying(t, strings.Repeat("2", 4<<20)))
	s.Sh("true", "--image", first).WantCode(0)
	s.Sh("true", "--image", second).WantCode(125).WantErr("supctl images prune", "max_size_per_caller")
	s.As(harness.Bob).Sh("true", "--image", second).WantCode(0)
	s.Supctl("images", "prune").OK()
	s.Sh("true", "--image", second).WantCode(0)
}

func TestImageStoresAreApartAndPruneSparesWhatIsInUse(t *testing.T) {
	s := harness.Start(t)
	bob, root := s.As(harness.Bob), s.As(harness.Root)
	used, idle := imageArchive(t, imageSaying(t, "used")), imageArchive(t, imageSaying(t, "idle"))
	digest := s.Supctl("images", "pull", idle).OK()
	box := s.Launch("--image", used)
	want := func(c harness.Caller, count int) {
		t.Helper()
		if stored := imagesOf(c); len(stored) != count {
			t.Fatalf("uid %d sees %v; want %d images", c.User.UID, stored, count)
		}
	}
	want(bob, 0)
	want(root, 2)
	bob.Supctl("images", "prune", digest).WantCode(125).WantErr("there is no image")
	bob.Supctl("images", "prune", "--all-owners").WantCode(125).WantErr("admin")
	bob.Supctl("images", "prune").OK()
	root.Supctl("images", "prune").OK()
	s.Supctl("images", "prune", "--unused-for", "1h").OK()
	s.Supctl("images", "prune", idle, used).WantCode(125).WantErr("in use")
	want(s.Caller, 2)
	s.Host("ls", s.StateDir+"/images/v2").WantFailure()

	s.Supctl("images", "prune").WantOutHas(idle).WantNowhere(used)
	box.Sh("cat /says").WantOut("used")
	s.Restart()
	s.Supctl("images", "ls").WantOutHas(used)
	root.Supctl("images", "prune", "--all-owners").WantOutHas(used)
	imageWantNone(t, s)
}

func TestImageStoreBoundsEvenEmptyImages(t *testing.T) {
	s, image := harness.Start(t), imageLayout(t, empty.Image)
	for n := range 1024 {
		dir := fmt.Sprintf("%s/images/v1/%d/%064x", s.StateDir, harness.Alice.UID, n)
		harness.Check(t, os.MkdirAll(dir, 0o700))
		harness.Check(t, os.WriteFile(dir+"/image.json", []byte("{}"), 0o600))
	}
	s.Restart()
	s.Supctl("images", "pull", image).WantCode(125).WantErr("1024 images", "supctl images prune")
	s.As(harness.Bob).Supctl("images", "pull", image).OK()
	s.Supctl("images", "prune", fmt.Sprintf("%064x", 0)).OK()
	s.Supctl("images", "pull", image).OK()
}
