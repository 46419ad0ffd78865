package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

// filesBox is a sandbox of Alice's, through supctl and through the Go client.
type filesBox struct {
	harness.Sandbox
	t   *testing.T
	ctx context.Context
	api *client.Sandbox
}

func filesLaunch(t *testing.T, user harness.Caller, flags ...string) filesBox {
	t.Helper()
	box := user.Launch(flags...)
	return filesBox{box, t, harness.Context(t), user.Client().Sandbox(box.ID)}
}

func (b filesBox) write(path, content string, options ...client.WriteOption) error {
	_, err := b.api.WriteFile(b.ctx, path, strings.NewReader(content), options...)
	return err
}

func (b filesBox) read(path string) (string, error) {
	file, err := b.api.ReadFile(b.ctx, path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(file)
	return string(content), err
}

func (b filesBox) readErr(path string) error {
	_, err := b.read(path)
	return err
}

func (b filesBox) wantContent(path, want string) {
	b.t.Helper()
	if got, err := b.read(path); err != nil || got != want {
		b.t.Fatalf("%s holds %.80q (%v), want %.80q", path, got, err, want)
	}
}

// list returns sorted lines of path, type and size.
func (b filesBox) list(path string, allTypes bool) (lines []string, err error) {
	for info, listErr := range b.api.ListFiles(b.ctx, path, client.ListFilesOptions{AllTypes: allTypes}) {
		if err = listErr; err == nil {
			kind := strings.TrimPrefix(info.GetType().String(), "FILE_TYPE_")
			lines = append(lines, fmt.Sprintf("%s %s %d", info.GetPath(), kind, info.GetSizeBytes()))
		}
	}
	slices.Sort(lines)
	return lines, err
}

func (b filesBox) wantList(path string, allTypes bool, want ...string) {
	b.t.Helper()
	if got, err := b.list(path, allTypes); err != nil || !slices.Equal(got, want) {
		b.t.Fatalf("%s lists as %q (%v), want %q", path, got, err, want)
	}
}

func filesWantError(t *testing.T, err, kind error, texts ...string) {
	t.Helper()
	if !errors.Is(err, kind) || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(err.Error(), text) }) {
		t.Fatalf("got the error %v, want %q with %q", err, kind, texts)
	}
}

func TestFileCallsCarryEveryByteBothWays(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	for _, size := range []int{0, 1, 256 << 10, 3<<20 + 7} {
		content := make([]byte, size)
		_, _ = rand.Read(content)
		info, err := b.api.WriteFile(b.ctx, "new/dir/f", bytes.NewReader(content))
		harness.Check(t, err)
		if string(info.GetPath()) != "/workspace/new/dir/f" || info.GetSizeBytes() != uint64(size) || info.GetMode() != 0o644 {
			t.Fatalf("wrote %d bytes, and was told %v", size, info)
		}
		b.Exec("cat", "new/dir/f").WantOut(string(content))
		b.wantContent("/workspace/new/dir/f", string(content))
	}
}

func TestWrittenFileIsTheCallersAndKeepsItsModeWithoutSetID(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "tool", Content: "old"})
	harness.Check(t, os.Chmod(dir+"/tool", 0o750|fs.ModeSetuid|fs.ModeSetgid))
	b := filesLaunch(t, s.Caller, "--workspace", dir)

	// By its name on the host, which the mounts translate.
	harness.Check(t, b.write(dir+"/tool", "new"))
	b.Flush()
	info, err := os.Stat(dir + "/tool")
	harness.Check(t, err)
	if owner := info.Sys().(*syscall.Stat_t).Uid; info.Mode() != 0o750 || owner != harness.Alice.UID || harness.ReadFile(t, dir+"/tool") != "new" {
		t.Fatalf("the file has mode %v and owner %d", info.Mode(), owner)
	}
	filesWantError(t, b.write("tool", "x", client.FileMode(0o4755)), client.ErrInvalidArgument, "setuid")
	harness.Check(t, b.write("tool", "x", client.FileMode(0o666)))
	b.Exec("stat", "-c", "%a", "tool").WantOut("666\n")
}

func TestListFilesGivesRegularFilesUnlessAskedForAll(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	b.Sh(`mkdir -p a/b empty && printf 123 >a/b/f && printf 1 >"$(printf 'bad\377')" && ln -s a link && mkfifo pipe`).OK()
	b.wantList(".", false, "/workspace/a/b/f REGULAR 3", "/workspace/bad\xff REGULAR 1")
	b.wantList(".", true, "/workspace/a DIRECTORY 0", "/workspace/a/b DIRECTORY 0", "/workspace/a/b/f REGULAR 3",
		"/workspace/bad\xff REGULAR 1", "/workspace/empty DIRECTORY 0", "/workspace/link SYMLINK 0", "/workspace/pipe SPECIAL 0")
	b.wantList("link", false, "/workspace/link/b/f REGULAR 3")
	b.wantList("a/b/f", false, "/workspace/a/b/f REGULAR 3")
	b.wantList("/no/such/place", false)
	b.wantContent("bad\xff", "1")
}

func TestListFilesGoesOnPastAnUnreadableDirectoryAndNamesIt(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	b.Sh(`mkdir shut many && touch shut/f && chmod 0 shut && cd many && seq 3000 | xargs touch`).OK()
	lines, err := b.list(".", false)
	filesWantError(t, err, client.ErrPermissionDenied, "/workspace/shut")
	if len(slices.Compact(lines)) != 3000 {
		t.Fatalf("listed %d of the 3000 readable files", len(lines))
	}
	b.Exec("chmod", "700", "shut").OK()
	b.wantList("shut", false, "/workspace/shut/f REGULAR 0")
}

func TestStatFollowsALinkAndLstatDescribesIt(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	b.Sh(`printf abc >f && chmod 640 f && touch -d @1000000000 f && ln -s f link && ln -s loop loop`).OK()
	file, err := b.api.Stat(b.ctx, "link")
	if err != nil || file.GetSizeBytes() != 3 || file.GetMode() != 0o640 || file.GetModifyTime().GetSeconds() != 1e9 {
		t.Fatalf("Stat gave %v, %v", file, err)
	}
	link, err := b.api.Lstat(b.ctx, "link")
	if err != nil || link.GetType() != cordonv1.FileType_FILE_TYPE_SYMLINK || string(link.GetLinkTarget()) != "f" {
		t.Fatalf("Lstat gave %v, %v", link, err)
	}
	for path, want := range map[string]error{
		"gone": client.ErrPathNotFound, "loop": client.ErrFileFailed, "f/x": client.ErrFileFailed,
		"": client.ErrInvalidArgument, "a\x00b": client.ErrInvalidArgument, strings.Repeat("a/", 3000): client.ErrInvalidArgument,
	} {
		_, err := b.api.Stat(b.ctx, path)
		filesWantError(t, err, want)
	}
}

func TestRemoveTakesLinksAndNeverWhatTheyLeadTo(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	b.Sh(`mkdir -p keep tree/sub && echo k >keep/f && ln -s ../../keep tree/sub/link && ln -s keep top && cd tree && seq 2000 | xargs touch`).OK()
	filesWantError(t, b.api.Remove(b.ctx, "tree"), client.ErrFileFailed, "/workspace/tree", "not empty")
	filesWantError(t, b.api.Remove(b.ctx, "gone"), client.ErrPathNotFound, "/workspace/gone")
	for _, path := range []string{"tree", "top", "gone"} {
		harness.Check(t, b.api.RemoveAll(b.ctx, path))
	}
	// What cannot itself be removed is not emptied either.
	filesWantError(t, b.api.RemoveAll(b.ctx, "."), client.ErrPermissionDenied)
	filesWantError(t, b.api.RemoveAll(b.ctx, "/"), client.ErrFileFailed)
	b.wantList(".", true, "/workspace/keep DIRECTORY 0", "/workspace/keep/f REGULAR 2")
}

func TestFileCallsNeverFollowALinkToTheHost(t *testing.T) {
	s := harness.Start(t)
	host := s.TempDir(harness.File{Name: "secret", Content: "host"})
	b := filesLaunch(t, s.Caller, "--workspace", s.TempDir())
	b.Sh(fmt.Sprintf(`ln -s %[1]s abs && ln -s ../../../../../..%[1]s rel && ln -s /proc/1/root%[1]s magic && ln -s /proc/self/root%[1]s self
		echo inside >/tmp/f && ln -s ../../../../tmp/f fine`, host)).OK()
	for path, want := range map[string]error{
		"abs": client.ErrPathNotFound, "rel": client.ErrPathNotFound, "../../.." + host: client.ErrPathNotFound,
		"magic": client.ErrFileFailed, "self": client.ErrFileFailed,
	} {
		filesWantError(t, b.readErr(path+"/secret"), want)
		filesWantError(t, b.api.Remove(b.ctx, path+"/secret"), want)
	}
	for _, link := range []string{"abs", "rel", "magic", "self"} {
		// It may well succeed, in the sandbox's own directory of that name.
		_ = b.write(link+"/secret", "changed")
	}
	if got := harness.ReadFile(t, host+"/secret"); got != "host" {
		t.Fatalf("the host's file holds %q", got)
	}
	b.wantContent("fine", "inside\n")
	harness.Check(t, b.write("fine", "through"))
	b.Sh("test -L fine && cat /tmp/f").WantOut("through")
}

func TestFileCallsRefuseWhatCouldBlockOrNeverEnd(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	b.Sh("mkfifo pipe && echo ok >plain").OK()
	for path, cause := range map[string]string{
		"pipe": "FIFO", "/dev/zero": "device", "/proc/1/pagemap": "/proc", "/proc/sys/kernel/hostname": "/proc", "/tmp": "is a directory",
	} {
		filesWantError(t, b.readErr(path), client.ErrFileFailed, path, cause)
		filesWantError(t, b.write(path, "x"), client.ErrFileFailed, path, cause)
	}
	b.wantContent("plain", "ok\n")
}

func TestReadFileEndsThoughTheFileGrowsAndFailsIfItShrinks(t *testing.T) {
	const size = 64 << 20
	b := filesLaunch(t, harness.Start(t).Caller)
	readDuring := func(change string) (int64, error) {
		b.Exec("truncate", "-s", fmt.Sprint(size), "f").OK()
		file, err := b.api.ReadFile(b.ctx, "f")
		harness.Check(t, err)
		defer file.Close()
		b.Exec("truncate", "-s", change, "f").OK()
		return io.Copy(io.Discard, file)
	}
	if n, err := readDuring("1T"); n != size || err != nil {
		t.Fatalf("read %d bytes (%v), want %d", n, err, size)
	}
	_, err := readDuring("0")
	filesWantError(t, err, client.ErrFileFailed, "shrank")
}

func TestFileCallsHaveOnlyTheWorkloadsRights(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "mine", Content: "mine"})
	harness.WriteFile(t, harness.Root, dir+"/roots/secret", "root")
	harness.Check(t, os.Chmod(dir+"/roots/secret", 0o640))
	b := filesLaunch(t, s.Caller, "--workspace", dir, "--mount", dir+":/ro")

	asRoot := b
	asRoot.api = s.As(harness.Root).Client().Sandbox(b.ID)
	for _, b := range []filesBox{b, asRoot} {
		filesWantError(t, b.readErr("roots/secret"), client.ErrPermissionDenied, dir+"/roots/secret")
		filesWantError(t, b.write("roots/new", "x"), client.ErrPermissionDenied)
		filesWantError(t, b.write("/ro/mine", "x"), client.ErrPermissionDenied, "read-only")
		harness.Check(t, b.write("mine", "again"))
		b.wantContent("/ro/mine", "again")
	}
	b.api = s.As(harness.Bob).Client().Sandbox(b.ID)
	filesWantError(t, b.readErr("mine"), client.ErrSandboxNotFound)
}

func TestFileCallsLeaveHiddenAndProtectedPathsAlone(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: ".env", Content: "token"}, harness.File{Name: "sub/rules", Content: "rules"}, harness.File{Name: "sub/free"})
	b := filesLaunch(t, s.Caller, "--workspace", dir, "--hide", ".env", "--protect", "sub/rules")
	b.wantContent(".env", "")
	for path, content := range map[string]string{".env": "token", "sub/rules": "rules"} {
		filesWantError(t, b.write(path, "x"), client.ErrPermissionDenied, path)
		filesWantError(t, b.api.Remove(b.ctx, path), client.ErrFileFailed, "mount point")
		filesWantError(t, b.api.RemoveAll(b.ctx, "sub"), client.ErrFileFailed, "mount point")
		if got := harness.ReadFile(t, dir+"/"+path); got != content {
			t.Fatalf("%s holds %q on the host", path, got)
		}
	}
	harness.Check(t, b.api.Remove(b.ctx, "sub/free"))
}

func TestOnlyFileCallsCanFillAPrivateReadOnlyRole(t *testing.T) {
	const uploads = "/mnt/user-data/uploads"
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "spec.yaml", Content: "layout: {uploads: {}, transcripts: {source: .}}"})
	b := filesLaunch(t, s.Caller, "-f", dir+"/spec.yaml")
	harness.Check(t, b.write(uploads+"/a/report", "first"))
	harness.Check(t, b.write(uploads+"/a/report", "second"))
	harness.Check(t, b.api.Mkdir(b.ctx, uploads+"/a", client.FileMode(0o750)))
	b.Exec("cat", uploads+"/a/report").WantOut("second")
	b.Exec("touch", uploads+"/a/report").WantFailure()
	b.Exec("ls", "/run/cordon/shelves").WantFailure()
	filesWantError(t, b.write("/mnt/transcripts/new", "x"), client.ErrPermissionDenied)

	// The workload cannot borrow the right by laying a link in the caller's way.
	b.Exec("ln", "-s", uploads+"/a/report", "notes").OK()
	filesWantError(t, b.write("notes", "x"), client.ErrPermissionDenied)
	b.wantContent("notes", "second")

	harness.Check(t, b.api.RemoveAll(b.ctx, uploads+"/a"))
	b.wantList(uploads, true)
}
