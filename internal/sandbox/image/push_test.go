package image

import (
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"golang.org/x/crypto/bcrypt"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/imagefs"
	_ "github.com/cordon/cordon/internal/child/layer"
	_ "github.com/cordon/cordon/internal/child/unpack"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) { world.Main(m) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

var alice = caller.Identity{UID: 41001, GID: 41001}

func anywhere(uint32, cgroup.Limits) (cgroup.Placement, func(), error) {
	return cgroup.Placement{}, func() {}, nil
}

func newStore(t *testing.T, settings string) (*Store, *config.Config) {
	world.Get(t)
	store, err := Open(t.TempDir(), slog.New(slog.DiscardHandler))
	must(t, err)
	cfg, err := config.Parse([]byte(settings))
	must(t, err)
	return store, cfg
}

// startRegistry runs Debian's registry on the world's loopback. It admits alice with the password s3cret.
func startRegistry(t *testing.T) (host string) {
	const address = "localhost:5000"
	program, err := filepath.Abs("../../../.cache/docker-registry/usr/bin/docker-registry")
	must(t, err)
	hash, err := bcrypt.GenerateFromPassword([]byte("s3cret"), bcrypt.MinCost)
	dir := t.TempDir()
	must(t, err, os.WriteFile(dir+"/users", append([]byte("alice:"), hash...), 0o600), os.WriteFile(dir+"/config", fmt.Appendf(nil,
		"{version: 0.1, http: {addr: '127.0.0.1:5000'}, storage: {filesystem: {rootdirectory: %s/data}}, auth: {htpasswd: {realm: test, path: %[1]s/users}}}", dir), 0o600))
	registry := exec.Command(testenv.RequireTool(t, program), "serve", dir+"/config")
	must(t, registry.Start())
	t.Cleanup(func() { _, _ = registry.Process.Kill(), registry.Wait() })
	testenv.Eventually(t, "the registry to listen", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address
}

// sandboxRoot returns a tree with one of everything, under the stored ids.
func sandboxRoot(t *testing.T) (dir string, tree Tree) {
	dir = t.TempDir()
	script := exec.Command("sh", "-ec", `
		mkdir -p closed/deep empty; echo private >closed/deep/file; ln closed/deep/file hard; ln -s /nowhere link; mkfifo fifo; ln fifo fifo2
		echo program >setuid; echo literal >.wh.file; echo odd >"$(printf 'odd\377\n%0200d' 0)"
		echo start >sparse; truncate -s 64M sparse; echo middle >>sparse; truncate -s 128M sparse; truncate -s 2M hole
		chown -hR $0:$0 .; chown -hR $(($0 + 100)):$(($0 + 65534)) closed link
		chmod 4711 setuid; chmod 0 hard; chmod 2700 closed; chmod 1777 empty`, fmt.Sprint(account.StoredID))
	if script.Dir = dir; script.Run() != nil {
		t.Fatal("cannot make the tree")
	}
	// It lets the user 7 read.
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\xfe\x7f" + "\x04\x00\x00\x00\xff\xff\xff\xff" +
		"\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
	must(t, unix.Setxattr(dir+"/hard", "user.binary", []byte("a\x00\xff"), 0), unix.Setxattr(dir+"/sparse", "user.empty", nil, 0),
		unix.Setxattr(dir+"/closed", "system.posix_acl_default", []byte(acl), 0), unix.Setxattr(dir+"/hole", "system.posix_acl_access", []byte(acl), 0))
	mount, err := detached.TreeAt(dir, false)
	must(t, err)
	t.Cleanup(func() { must(t, mount.Close()) })
	return dir, Tree{Dir: mount, Field: "to", Config: Config{Env: []string{"A=b"}, WorkingDir: "/closed", Labels: map[string]string{"cordon.note": "kept"}}}
}

// describe returns a line for each entry beneath dir. Ids are counted from first.
func describe(t *testing.T, dir string, first uint32, withXattrs bool) (lines []string) {
	names := map[uint64]string{}
	must(t, fs.WalkDir(rawFS(dir), ".", func(name string, _ fs.DirEntry, err error) error {
		if name == "." || err != nil {
			return err
		}
		info, err := os.Lstat(dir + "/" + name)
		must(t, err)
		stat := info.Sys().(*syscall.Stat_t)
		if names[stat.Ino] == "" {
			names[stat.Ino] = name
		}
		target, _ := os.Readlink(dir + "/" + name)
		line := fmt.Sprintf("%q %v %d:%d %d is %q %s", name, info.Mode(), stat.Uid-first, stat.Gid-first, stat.Mtim.Nano(), names[stat.Ino], target)
		if info.IsDir() || info.Mode().IsRegular() {
			file, err := os.Open(dir + "/" + name)
			must(t, err)
			defer file.Close()
			if xattrs, err := imagefs.Xattrs(file); withXattrs {
				must(t, err)
				line += fmt.Sprintf(" %q", xattrs)
			}
			if !info.IsDir() {
				sum := crc32.NewIEEE()
				size, err := io.Copy(sum, file)
				must(t, err)
				line += fmt.Sprintf(" %d bytes %x, small on disk %v", size, sum.Sum32(), stat.Blocks < 64)
			}
		}
		lines = append(lines, line)
		return nil
	}))
	return lines
}

// rawFS is os.DirFS without its demand for UTF-8.
type rawFS string

func (dir rawFS) Open(name string) (fs.File, error) { return os.Open(string(dir) + "/" + name) }

func wantSame(t *testing.T, got, want []string) {
	t.Helper()
	if !slices.Equal(got, want) || len(want) != 13 {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// wantImage checks that a lease has the files of dir, and a config.
func wantImage(t *testing.T, lease *Lease, dir string, config Config) {
	t.Helper()
	layers, err := lease.MountStored(true)
	must(t, err)
	defer ipc.CloseAll(layers)
	if len(layers) != 1 || !reflect.DeepEqual(lease.Config, config) || lease.Notice != "" {
		t.Errorf("the image has %d layers, the config %v and the notice %q", len(layers), lease.Config, lease.Notice)
	}
	wantSame(t, describe(t, fmt.Sprint("/proc/self/fd/", layers[0].Fd()), account.StoredID, true), describe(t, dir, account.StoredID, true))
}

func TestATreeComesBackFromARealRegistryExactly(t *testing.T) {
	store, cfg := newStore(t, "")
	dir, tree := sandboxRoot(t)
	to := Destination{startRegistry(t) + "/team/dev:ready", "alice", "s3cret-stale"}
	if _, err := store.Push(t.Context(), cfg, alice, tree, to, anywhere); !strings.Contains(fmt.Sprint(err), "UNAUTHORIZED") && !strings.Contains(fmt.Sprint(err), "401") {
		t.Errorf("a push with the wrong password: %v", err)
	}
	to.Password = "s3cret"
	pushed, err := store.Push(t.Context(), cfg, alice, tree, to, anywhere)
	must(t, err)
	for _, reference := range []string{pushed, to.Reference} {
		lease, err := store.Get(t.Context(), cfg, alice, Request{Image: spec.Image{Reference: reference}, Username: to.Username, Password: to.Password}, anywhere)
		must(t, err)
		wantImage(t, lease, dir, tree.Config)
	}

	// Other tools can read it too.
	reference, err := name.ParseReference(pushed)
	must(t, err)
	image, err := remote.Image(reference, remote.WithAuth(&authn.Basic{Username: to.Username, Password: to.Password}))
	must(t, err)
	must(t, validate.Image(image))
	layers, err := image.Layers()
	must(t, err)
	if size, _ := layers[0].Size(); size > 8<<10 {
		t.Errorf("the layer has %d bytes, so the holes were sent", size)
	}
	extracted := t.TempDir()
	tar := exec.Command(testenv.RequireTool(t, "tar"), "-xzp", "--numeric-owner", "--delay-directory-restore", "-C", extracted)
	tar.Stdin, err = layers[0].Compressed()
	must(t, err, tar.Run())
	wantSame(t, describe(t, extracted, 0, false), describe(t, dir, account.StoredID, false))
}

func TestAPushObeysTheOperatorAndNeedsATag(t *testing.T) {
	for settings, refusal := range map[string]struct {
		reference string
		reason    errdefs.Reason
		text      string
	}{
		"network: {ceiling: {loopback_ports: []}}": {"/a", errdefs.PolicyConflict, "policy forbids"},
		"images: {max_entries: 3}":                 {"/a", errdefs.ImageUnavailable, "images.max_entries"},
		"images: {max_size: 1KiB}":                 {"/a", errdefs.ImageUnavailable, "images.max_size"},
		"":                                         {"/a:b@sha256:" + strings.Repeat("0", 64), errdefs.InvalidArgument, "name a tag"},
	} {
		t.Run(refusal.text, func(t *testing.T) {
			store, cfg := newStore(t, settings)
			_, tree := sandboxRoot(t)
			_, err := store.Push(t.Context(), cfg, alice, tree, Destination{startRegistry(t) + refusal.reference, "alice", "s3cret"}, anywhere)
			if errdefs.ReasonOf(err) != refusal.reason || !strings.Contains(fmt.Sprint(err), refusal.text) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestATreeIsImportedExactlyAndRootsOwnFilesBecomeTheImages(t *testing.T) {
	store, cfg := newStore(t, "")
	dir, tree := sandboxRoot(t)
	must(t, os.Chown(dir+"/.wh.file", 0, 0), os.Chmod(dir+"/.wh.file", 0o600))
	lease, err := store.Import(t.Context(), cfg, alice, tree, anywhere)
	must(t, err, os.Chown(dir+"/.wh.file", account.StoredID, account.StoredID))
	wantImage(t, lease, dir, tree.Config)

	if removed, err := store.Prune(alice, Selection{}); len(removed) > 0 || err != nil {
		t.Errorf("a prune under a lease removed %v: %v", removed, err)
	}
	reopened, err := Open(store.dir, slog.New(slog.DiscardHandler))
	must(t, err)
	wantImage(t, reopened.Hold(alice.UID, lease.Digest), dir, tree.Config)
}
