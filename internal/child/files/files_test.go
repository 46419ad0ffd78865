package files

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// bed is a worker that serves in this process, unconfined, and a directory for it to work in.
type bed struct {
	*testing.T
	dir    string
	worker *worker
	conn   *ipc.Conn
	data   *os.File
	// served is closed when the worker has stopped serving.
	served chan struct{}
}

// newBed makes a directory with the given entries: "name=content", "name/" or "name->target".
// In a target, $ stands for the directory.
func newBed(t *testing.T, entries ...string) *bed {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	check(t, err)
	b := &bed{T: t, dir: dir, served: make(chan struct{})}
	for _, entry := range entries {
		if name, target, ok := strings.Cut(entry, "->"); ok {
			check(t, os.Symlink(strings.ReplaceAll(target, "$", dir), b.path(name)))
		} else if name, content, ok := strings.Cut(entry, "="); ok {
			check(t, os.WriteFile(b.path(name), []byte(content), 0o644))
		} else {
			check(t, os.MkdirAll(b.path(entry), 0o755))
		}
	}
	conn, peer, err := ipc.Pair(ipc.Limits{Bytes: filesmsg.MaxReplyBytes})
	check(t, err)
	theirs, err := ipc.FromFile(peer, ipc.Limits{Bytes: ipc.MaxBytes})
	check(t, err)
	data, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	self, err := unix.Open("/proc/self/fd", unix.O_PATH|unix.O_CLOEXEC, 0)
	check(t, err)
	b.conn, b.data = conn, os.NewFile(uintptr(data[0]), "data")
	b.worker = &worker{conn: theirs, data: os.NewFile(uintptr(data[1]), "data"), self: self, selfPath: "/proc/self/fd/", staging: map[inode]int{}, buffer: make([]byte, filesmsg.ChunkBytes)}
	go func() {
		defer close(b.served)
		if err := errors.Join(b.worker.serve(), theirs.Close(), b.worker.data.Close(), unix.Close(self)); err != nil {
			t.Error(err)
		}
	}()
	t.Cleanup(b.hangUp)
	return b
}

func (b *bed) hangUp() {
	_, _ = b.conn.Close(), b.data.Close()
	<-b.served
}

// path does not clean name, so that a test can have ".." in it.
func (b *bed) path(name string) string {
	if strings.HasPrefix(name, "/") {
		return name
	}
	return b.dir + "/" + name
}

func (b *bed) request(op filesmsg.Op, name string) filesmsg.Request {
	return filesmsg.Request{Op: op, Entry: filesmsg.Entry{Path: []byte(b.path(name)), Type: filesmsg.Regular}, Temp: ".temp"}
}

// answer is all the replies to a request.
type answer struct {
	infos   []filesmsg.Info
	content []byte
	replies int
	failure *filesmsg.Failure
}

func (a answer) cause() error {
	if a.failure == nil {
		return nil
	}
	return a.failure.Cause()
}

func (b *bed) await() (a answer) {
	b.Helper()
	for {
		var r filesmsg.Reply
		_, err := b.conn.Recv(&r)
		check(b.T, err)
		if !r.Valid() {
			b.Fatalf("the supervisor would refuse %+v", r)
		}
		chunk := make([]byte, r.Bytes)
		_, err = io.ReadFull(b.data, chunk)
		check(b.T, err)
		a = answer{append(a.infos, r.Infos...), append(a.content, chunk...), a.replies + 1, r.Failure}
		if r.Done {
			return a
		}
	}
}

func (b *bed) call(req filesmsg.Request) answer {
	b.Helper()
	check(b.T, b.conn.Send(req))
	return b.await()
}

// feed ignores errors, since a worker that has refused the write stops listening.
func (b *bed) feed(content []byte) {
	for chunk := range slices.Chunk(content, filesmsg.ChunkBytes) {
		_ = b.conn.Send(filesmsg.Piece{Bytes: len(chunk)})
		_, _ = b.data.Write(chunk)
	}
}

func (b *bed) write(req filesmsg.Request, content string) answer {
	b.Helper()
	check(b.T, b.conn.Send(req))
	b.feed([]byte(content))
	_ = b.conn.Send(filesmsg.Piece{End: true})
	return b.await()
}

// wantTree compares the directory with entries in the notation of newBed, in order of name.
func (b *bed) wantTree(want ...string) {
	b.Helper()
	var got []string
	check(b.T, fs.WalkDir(os.DirFS(b.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
		case entry.IsDir():
			got = append(got, name+"/")
		case entry.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(b.path(name))
			got = append(got, name+"->"+target)
		default:
			content, _ := os.ReadFile(b.path(name))
			got = append(got, name+"="+string(content))
		}
		return err
	}))
	if !slices.Equal(got, want) {
		b.Errorf("the directory holds %q, want %q", got, want)
	}
}

func (b *bed) wantCause(what string, a answer, want error) {
	b.Helper()
	if !errors.Is(a.cause(), want) {
		b.Errorf("%s: got %v, want %v", what, a.cause(), want)
	}
}

func TestPathsResolveAsTheKernelWouldResolveThem(t *testing.T) {
	b := newBed(t, "a/b/", "a/f=inner", "f=outer", "rel->a/f", "abs->$/a/f", "chain->rel", "deep->a/b", "loop->loop", "dangling->nowhere")
	for name, want := range map[string]string{
		"a/f": "inner", "a//./f": "inner", "a/b/../../f": "outer", "rel": "inner", "abs": "inner", "chain": "inner",
		"deep/../f": "inner", "/../.." + b.path("f"): "outer",
	} {
		if a := b.call(b.request(filesmsg.Read, name)); a.failure != nil || string(a.content) != want {
			t.Errorf("%s: read %q, %v; want %q", name, a.content, a.cause(), want)
		}
	}
	for name, want := range map[string]error{"loop": unix.ELOOP, "dangling": unix.ENOENT, "no/f": unix.ENOENT, "f/x": unix.ENOTDIR, "a": unix.EISDIR} {
		b.wantCause(name, b.call(b.request(filesmsg.Read, name)), want)
	}
}

func TestStatDescribesALinkOnlyIfAskedNotToFollowIt(t *testing.T) {
	b := newBed(t, "f=four", "link->f")
	req := b.request(filesmsg.Stat, "link")
	if a := b.call(req); a.failure != nil || a.infos[0].Type != filesmsg.Regular || a.infos[0].Size != 4 {
		t.Errorf("followed: %+v", a)
	}
	req.NoFollow = true
	if a := b.call(req); a.failure != nil || a.infos[0].Type != filesmsg.Symlink || string(a.infos[0].Target) != "f" {
		t.Errorf("not followed: %+v", a)
	}
}

func TestReadRefusesWhatCouldBlockOrLeadOut(t *testing.T) {
	b := newBed(t, "magic->/proc/self/cwd")
	check(t, unix.Mkfifo(b.path("fifo"), 0o600))
	for name, want := range map[string]error{"fifo": filesmsg.ErrSpecial, "/proc/self/status": filesmsg.ErrKernel, "magic/x": filesmsg.ErrKernel} {
		b.wantCause(name, b.call(b.request(filesmsg.Read, name)), want)
	}
}

func TestContentOfManyChunksSurvivesAWriteAndARead(t *testing.T) {
	content := strings.Repeat("0123456", filesmsg.ChunkBytes/3) + strings.Repeat("\x00", 1<<20)
	for _, sparse := range []bool{false, true} {
		b := newBed(t)
		req := b.request(filesmsg.Write, "new/parents/f")
		req.Sparse = sparse
		b.wantCause("write", b.write(req, content), nil)
		if a := b.call(b.request(filesmsg.Read, "new/parents/f")); a.failure != nil || !bytes.Equal(a.content, []byte(content)) {
			t.Errorf("sparse=%v: read %d of %d bytes, %v", sparse, len(a.content), len(content), a.cause())
		}
	}
}

func TestWriteKeepsTheOldModeUnlessGivenOne(t *testing.T) {
	b := newBed(t, "old=1", "given=1")
	check(t, os.Chmod(b.path("old"), 0o750|fs.ModeSetuid))
	for name, want := range map[string]fs.FileMode{"old": 0o750, "given": 0o600, "new": 0o644} {
		req := b.request(filesmsg.Write, name)
		if name == "given" {
			req.Mode = &want
		}
		b.wantCause(name, b.write(req, "2"), nil)
		info, err := os.Stat(b.path(name))
		check(t, err)
		if info.Mode() != want {
			t.Errorf("%s has mode %v, want %v", name, info.Mode(), want)
		}
	}
	b.wantTree("given=2", "new=2", "old=2")
}

func TestFileIsWrittenThroughALinkButALinkReplacesIt(t *testing.T) {
	b := newBed(t, "f=old", "one->f", "two->f")
	b.wantCause("file", b.write(b.request(filesmsg.Write, "one"), "new"), nil)
	req := b.request(filesmsg.Write, "two")
	req.Type, req.Target = filesmsg.Symlink, []byte("elsewhere")
	b.wantCause("link", b.call(req), nil)
	b.wantTree("f=new", "one->f", "two->elsewhere")
}

func TestFailedWriteChangesNothingAndEndsTheWorker(t *testing.T) {
	for name, want := range map[string]error{"dir": unix.EISDIR, "f/x": unix.ENOTDIR} {
		b := newBed(t, "dir/", "f=old")
		b.wantCause(name, b.write(b.request(filesmsg.Write, name), "new"), want)
		<-b.served
		b.wantTree("dir/", "f=old")
	}
}

func TestWriteThatIsCutShortLeavesOnlyTheOldFile(t *testing.T) {
	b := newBed(t, "f=old")
	check(t, b.conn.Send(b.request(filesmsg.Write, "f")))
	b.feed([]byte("half"))
	b.hangUp()
	b.wantTree("f=old")
}

func TestRemoveTempTakesWhatAKilledWriteLeft(t *testing.T) {
	b := newBed(t, "dir/", "dir/.temp=half", "link->dir/f")
	b.wantCause("remove", b.call(b.request(filesmsg.RemoveTemp, "link")), nil)
	b.wantTree("dir/", "link->dir/f")
}

func TestStagingDirectoryIsNeverEnteredAfterALink(t *testing.T) {
	b := newBed(t, "staged/inner/", "link->staged")
	w := &worker{staging: map[inode]int{}}
	check(t, w.openStaging(b.path("staged")))
	for name, want := range map[string]bool{"staged/f": true, "staged/inner/f": true, "link/f": false, "link/inner/f": false, "f": false} {
		p, err := w.resolve([]byte(b.path(name)), lookup{optional: true})
		check(t, err)
		if got := p.dir().staged != none; got != want {
			t.Errorf("%s: written through the staging directory: %v, want %v", name, got, want)
		}
		p.close()
	}
}

func TestListFollowsOnlyTheLinkThatItIsGiven(t *testing.T) {
	b := newBed(t, "top/sub/", "top/f=", "top/sub/g=", "top/up->..", "link->top")
	for _, c := range []struct {
		name    string
		options filesmsg.ListOptions
		want    string
	}{
		{"top", filesmsg.ListOptions{}, "top/f top/sub/g"},
		{"top", filesmsg.ListOptions{AllTypes: true}, "top/f top/sub top/sub/g top/up"},
		{"top", filesmsg.ListOptions{AllTypes: true, Depth: 1}, "top/f top/sub top/up"},
		{"link", filesmsg.ListOptions{}, "link/f link/sub/g"},
		{"top/f", filesmsg.ListOptions{}, "top/f"},
		{"missing", filesmsg.ListOptions{}, ""},
	} {
		req := b.request(filesmsg.List, c.name)
		req.ListOptions = c.options
		a := b.call(req)
		var names []string
		for _, info := range a.infos {
			names = append(names, strings.TrimPrefix(string(info.Path), b.dir+"/"))
		}
		slices.Sort(names)
		if got := strings.Join(names, " "); a.failure != nil || got != c.want {
			t.Errorf("%s with %+v: got %q, %v; want %q", c.name, c.options, got, a.cause(), c.want)
		}
	}
}

func TestLongListingComesInBatchesThatTheSupervisorAccepts(t *testing.T) {
	var entries []string
	for i := range 600 {
		entries = append(entries, fmt.Sprintf("%0200d=", i))
	}
	b := newBed(t, entries...)
	if a := b.call(b.request(filesmsg.List, ".")); a.failure != nil || len(a.infos) != len(entries) || a.replies < 2 {
		t.Errorf("listed %d of %d files in %d replies, %v", len(a.infos), len(entries), a.replies, a.cause())
	}
}

func TestListGoesOnPastPathsThatAreTooLongAndCountsThem(t *testing.T) {
	b := newBed(t, "f=")
	root, err := os.OpenRoot(b.dir)
	check(t, err)
	defer root.Close()
	for _, letter := range []string{"a", "b"} {
		check(t, root.MkdirAll(strings.Repeat(strings.Repeat(letter, 250)+"/", 17), 0o755))
	}
	a := b.call(b.request(filesmsg.List, "."))
	if !errors.Is(a.cause(), unix.ENAMETOOLONG) || a.failure.Others != 1 || len(a.failure.Path) != filesmsg.MaxPath || len(a.infos) != 1 {
		t.Errorf("listed %d files, with the failure %+v", len(a.infos), a.failure)
	}
}

func TestRemoveTakesALinkAndNotItsTarget(t *testing.T) {
	b := newBed(t, "keep/", "keep/f=1", "link->keep", "tree/sub/", "tree/sub/f=2", "tree/out->../keep")
	b.wantCause("a full directory", b.call(b.request(filesmsg.Remove, "tree")), unix.ENOTEMPTY)
	b.wantCause("a missing file", b.call(b.request(filesmsg.Remove, "missing")), unix.ENOENT)
	for _, name := range []string{"link", "tree"} {
		req := b.request(filesmsg.Remove, name)
		req.Recursive = true
		b.wantCause(name, b.call(req), nil)
	}
	b.wantTree("keep/", "keep/f=1")
}
