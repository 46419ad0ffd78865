package keeper

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/test/testenv"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string, opts Options) *Keeper {
	t.Helper()
	k, err := Open(dir, opts)
	must(t, err)
	t.Cleanup(func() {
		if !k.stopped() {
			must(t, k.Close())
		}
	})
	return k
}

func pipe(t *testing.T) (r, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func (k *Keeper) child() int {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.process == nil {
		return 0
	}
	return k.process.PID
}

func TestValuesAndDescriptorsOutliveTheirSupervisor(t *testing.T) {
	dir := t.TempDir() + "/" + strings.Repeat("long", 40)
	must(t, os.Mkdir(dir, 0o700))
	first := open(t, dir, Options{})
	r, w := pipe(t)
	large := strings.Repeat("0123456789", 100_000)
	bucket := first.Bucket("a")
	must(t, errors.Join(bucket.Put("pipe", "old"), bucket.Put("pipe", large, w), bucket.Put("gone", 1),
		bucket.Sub("sub").Put("x", 1), bucket.Put("subway", 1), first.Bucket("b").Put("x", 1)))
	bucket.Delete("gone")
	bucket.Sub("sub").Clear()
	first.Bucket("b").Clear()
	first.Leave()
	must(t, w.Close())

	next := open(t, dir, Options{})
	bucket = next.Bucket("a")
	if buckets, names := next.Buckets(), bucket.Names(""); !slices.Equal(buckets, []string{"a"}) || !slices.Equal(names, []string{"pipe", "subway"}) {
		t.Errorf("the buckets are %q, and the first has %q", buckets, names)
	}
	if _, err := bucket.Get("gone", nil); !errors.Is(err, ErrNotFound) {
		t.Errorf("a deleted entry gives %v", err)
	}
	var value string
	files, err := bucket.Get("pipe", &value)
	if must(t, err); value != large || len(files) != 1 {
		t.Fatalf("got %d bytes and %d files", len(value), len(files))
	}
	_, err = files[0].WriteString("still open")
	bucket.Delete("pipe")
	must(t, errors.Join(err, files[0].Close()))
	// It ends only if the keeper has closed its copy.
	if text, err := io.ReadAll(r); string(text) != "still open" {
		t.Errorf("read %q: %v", text, err)
	}
}

func TestSizeFollowsEveryChangeToOneBucket(t *testing.T) {
	k := open(t, t.TempDir(), Options{})
	bucket := k.Bucket("a")
	must(t, errors.Join(bucket.Put("x", 1000), bucket.Put("x", 1), bucket.Put("y", 22), bucket.Sub("s").Put("z", 333), k.Bucket("b").Put("x", 1)))
	bucket.Sub("s").Clear()
	if now, peak := bucket.Size(); now != len("a/x1a/y22") || peak != now+len("a/s/z333") {
		t.Errorf("it has %d bytes, and has had %d", now, peak)
	}
}

func TestKilledKeeperIsReplacedAndRefilled(t *testing.T) {
	dir := t.TempDir()
	first := open(t, dir, Options{})
	_, w := pipe(t)
	must(t, first.Bucket("a").Put("before", 1, w))
	killed := first.child()
	must(t, unix.Kill(killed, unix.SIGKILL))
	must(t, first.Bucket("a").Put("meanwhile", 2))
	testenv.Eventually(t, "another keeper", func() bool { return first.child() != 0 && first.child() != killed })
	first.Leave()

	bucket := open(t, dir, Options{}).Bucket("a")
	files, err := bucket.Get("before", nil)
	if must(t, err); len(files) != 1 || len(bucket.Names("")) != 2 {
		t.Errorf("the new keeper has %q, with %d files", bucket.Names(""), len(files))
	}
}

func TestHalfSentEntryIsNotKept(t *testing.T) {
	dir := t.TempDir()
	first := open(t, dir, Options{})
	must(t, first.Bucket("a").Put("x", "whole"))
	must(t, first.outbox.wire.sendPacket(opMore, []byte("a/x\x00\"hal"), nil))
	first.Leave()
	var value string
	if _, err := open(t, dir, Options{}).Bucket("a").Get("x", &value); value != "whole" {
		t.Errorf("got %q: %v", value, err)
	}
}

func TestKeeperWithNothingToKeepEndsWithItsSupervisor(t *testing.T) {
	k := open(t, t.TempDir(), Options{})
	pid := k.child()
	k.Leave()
	testenv.Eventually(t, "the keeper to exit", func() bool { return unix.Kill(pid, 0) != nil })
}

func TestKeeperTellsAnotherUserNothingWhateverItsSocketsMode(t *testing.T) {
	testenv.RequireRoot(t)
	dir := t.TempDir()
	first := open(t, dir, Options{})
	must(t, first.Bucket("a").Put("secret", 1))
	first.Leave()
	must(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(dir+"/"+SocketName, 0o666)))

	var stranger *wire
	must(t, first.inDir(func(address *unix.SockaddrUnix) error {
		return osthread.Do(func() (err error) {
			const keep = ^uintptr(0)
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, 1001, keep); errno != 0 {
				return errno
			}
			fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			stranger = newWire(fd)
			return unix.Connect(fd, address)
		})
	}))
	if op, _, _, err := stranger.receive(); !errors.Is(err, io.EOF) {
		t.Errorf("another user was sent %q: %v", op, err)
	}
	must(t, stranger.file.Close())
	if names := open(t, dir, Options{}).Bucket("a").Names(""); len(names) != 1 {
		t.Errorf("root finds %q", names)
	}
}

func TestKeeperOfAnUnknownVersionIsReportedAndReplaced(t *testing.T) {
	dir := t.TempDir()
	listener, err := listen(&unix.SockaddrUnix{Name: dir + "/" + SocketName})
	must(t, err)
	defer listener.Close()
	socket := int(listener.Fd())
	go func() {
		if fd, _, err := unix.Accept4(socket, unix.SOCK_CLOEXEC); err == nil {
			future := newWire(fd)
			defer future.file.Close()
			_ = future.send(message{op: opHello, name: "2"})
		}
	}()
	var warning error
	k := open(t, dir, Options{Warn: func(err error) { warning = err }})
	if warning == nil || !strings.Contains(warning.Error(), `version "2"`) || k.child() == 0 {
		t.Errorf("the warning is %v, and the keeper %d", warning, k.child())
	}
}

func TestClosedFileFailsOnlyItsOwnPut(t *testing.T) {
	k := open(t, t.TempDir(), Options{Warn: func(err error) { t.Error(err) }})
	_, w := pipe(t)
	must(t, w.Close())
	if err := k.Bucket("a").Put("x", 1, w); !errors.Is(err, os.ErrClosed) || len(k.Buckets()) > 0 {
		t.Errorf("got %v, and the buckets %q", err, k.Buckets())
	}
}

func TestOnlySyncWaitsForAStalledKeeperAndNothingIsLostOrReordered(t *testing.T) {
	dir := t.TempDir()
	k := open(t, dir, Options{Warn: func(err error) { t.Error(err) }})
	bucket, pid := k.Bucket("a"), k.child()
	must(t, unix.Kill(pid, unix.SIGSTOP))
	large := strings.Repeat("x", 8<<20)
	_, closedMidway := pipe(t)
	_, kept := pipe(t)
	must(t, errors.Join(bucket.Put("gone", large, closedMidway), bucket.Put("large", large), bucket.Put("x", 1), bucket.Put("x", 2, kept)))
	bucket.Delete("gone")
	must(t, closedMidway.Close())
	if names := bucket.Names(""); !slices.Equal(names, []string{"large", "x"}) {
		t.Errorf("while the keeper is stopped, the names are %q", names)
	}

	var synced, after atomic.Bool
	go func() { k.Sync(); synced.Store(true) }()
	testenv.Eventually(t, "Sync to join the queue", func() bool {
		k.mu.Lock()
		defer k.mu.Unlock()
		return k.outbox.queue[len(k.outbox.queue)-1].reached != nil
	})
	if bucket.AfterSync(func() { after.Store(true) }); synced.Load() || after.Load() {
		t.Error("Sync or AfterSync did not wait")
	}
	must(t, unix.Kill(pid, unix.SIGCONT))
	testenv.Eventually(t, "Sync to return", func() bool { return synced.Load() && after.Load() })
	k.Leave()

	bucket = open(t, dir, Options{}).Bucket("a")
	var text string
	var x int
	_, largeErr := bucket.Get("large", &text)
	files, err := bucket.Get("x", &x)
	if must(t, errors.Join(largeErr, err)); text != large || x != 2 || len(files) != 1 || len(bucket.Names("")) != 2 {
		t.Errorf("got %d bytes, x = %d with %d files, and the names %q", len(text), x, len(files), bucket.Names(""))
	}
}

func TestRecordReadsItsOwnAndEarlierVersionsAndRefusesLaterOnes(t *testing.T) {
	type state struct {
		N int `json:"n,omitempty"`
	}
	bucket := open(t, t.TempDir(), Options{}).Bucket("a")
	table := Record[state]{Name: "item/", Version: 2}
	must(t, errors.Join(table.At("0").Save(bucket, state{}), table.At("1").Save(bucket, state{1}), bucket.Put("item/2", state{2})))
	for i, key := range table.Keys(bucket) {
		if got, _, err := table.At(key).Load(bucket); got.N != i || err != nil {
			t.Errorf("item %s is %v: %v", key, got, err)
		}
	}
	if _, _, err := (Record[state]{Name: "item/1", Version: 1}).Load(bucket); !errors.Is(err, ErrVersion) {
		t.Errorf("an older reader gets %v", err)
	}
	table.At("1").Delete(bucket)
	if _, _, err := table.At("1").Load(bucket); !errors.Is(err, ErrNotFound) || len(table.Keys(bucket)) != 2 {
		t.Errorf("after a deletion: %v, with the keys %q", err, table.Keys(bucket))
	}
}
