// Package keeper makes values and descriptors outlive the supervisor. They are
// copied to one small process, the keeper, which holds them in memory and hands
// them to the next supervisor. It runs as root, and talks to nobody else.
//
// Since it holds the supervisor's end of each child's connection, init and the gateway run on when
// the supervisor dies, without being trusted with anything more. If the keeper dies too, the
// children read EOF and exit.
package keeper

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jpillora/backoff"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	// SocketName is the keeper's socket in the directory given to Open.
	SocketName = "keeper.sock"
	// stallTimeout is how long a keeper may stall before it is replaced.
	stallTimeout = 20 * time.Second
	// The pause before a replacement doubles while keepers keep failing.
	minBackoff = time.Millisecond
	maxBackoff = 10 * time.Second
)

// Options say how to run a keeper. The zero value will do.
type Options struct {
	// Place kills what is left of an earlier keeper, and opens the cgroup v2 directory for a new
	// one. The keeper may freeze that cgroup's siblings for a moment: see watchPeer.
	Place func() (*os.File, error)
	// Warn is told of each keeper that is lost or cannot be started.
	Warn func(error)
	// Replaced is called when a lost keeper's successor has been sent everything.
	Replaced func()
}

// Keeper is the supervisor's copy of what is kept, and its link to the process that keeps it. If
// that process dies, a new one is started and sent the copy.
type Keeper struct {
	dir  string
	opts Options

	stop     chan struct{}
	watching sync.WaitGroup

	// mu guards the rest. Nothing is waited for under it.
	mu   sync.Mutex
	kept table
	// outbox is nil while there is no keeper. process is nil unless this supervisor started the
	// keeper.
	outbox  *outbox
	process *reexec.Process
}

// Open takes over from the keeper whose socket is in dir, or starts one. Only
// one Keeper may be open on a directory. If no keeper can be started, as on a
// full disk, Open says so through Warn and keeps trying in the background.
func Open(dir string, opts Options) (*Keeper, error) {
	if opts.Warn == nil {
		opts.Warn = func(error) {}
	}
	k := &Keeper{dir: dir, opts: opts, stop: make(chan struct{}), kept: table{}}
	err := k.inDir(k.connect)
	if err != nil {
		k.kept.clearAll()
	}
	switch {
	case errors.Is(err, unix.EMFILE):
		// With a higher limit the next try finds everything still there.
		return nil, fmt.Errorf("take over from the keeper: %w; raise the limit on open files", err)
	case err != nil:
		if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ECONNREFUSED) {
			opts.Warn(fmt.Errorf("cannot take over from the keeper: %w", err))
		}
		k.replace()
	}
	k.watching.Go(k.watch)
	return k, nil
}

// inDir calls fn with the socket's address. The address goes through /proc/self/fd, so that it fits
// sun_path however long k.dir is.
func (k *Keeper) inDir(fn func(*unix.SockaddrUnix) error) error {
	dir, err := os.Open(k.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return fn(&unix.SockaddrUnix{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), SocketName)})
}

func dial(address *unix.SockaddrUnix) (*wire, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err = os.NewSyscallError("connect", unix.Connect(fd, address)); err == nil && !peerIsSameUser(fd) {
		err = errors.New("its socket is another user's")
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return newWire(fd), nil
}

func (k *Keeper) connect(address *unix.SockaddrUnix) error {
	w, err := dial(address)
	if err != nil {
		return err
	}
	if err := greet(w, k.kept); err != nil {
		return errors.Join(err, w.file.Close())
	}
	k.outbox = &outbox{wire: w}
	return nil
}

// greet checks a keeper's protocol version, and reads its entries into t.
func greet(w *wire, t table) error {
	if err := w.file.SetDeadline(time.Now().Add(stallTimeout)); err != nil {
		return err
	}
	op, spoken, _, err := w.receive()
	if err != nil {
		return err
	}
	if op != opHello || string(spoken) != version {
		return fmt.Errorf("it speaks version %.20q, and this supervisor version %s", spoken, version)
	}
	if op, err = w.apply(t); err == nil && op != opWhole {
		err = fmt.Errorf("unknown operation %q", op)
	}
	return errors.Join(err, w.file.SetReadDeadline(time.Time{}))
}

// replace starts a keeper, and sends it the whole table.
func (k *Keeper) replace() {
	if err := k.inDir(k.start); err != nil {
		k.opts.Warn(fmt.Errorf("cannot start a keeper: %w", err))
	}
}

func (k *Keeper) start(address *unix.SockaddrUnix) error {
	opts := reexec.Options{Env: []string{"GOMAXPROCS=1"}}
	if k.opts.Place != nil {
		var err error
		if opts.CgroupDir, err = k.opts.Place(); err != nil {
			return err
		}
		defer opts.CgroupDir.Close()
	}
	listener, err := listen(address)
	if err != nil {
		return err
	}
	defer listener.Close()
	w, err := dial(address)
	if err != nil {
		return err
	}
	process, err := reexec.Start(Role, opts)
	if err != nil {
		return errors.Join(err, w.file.Close())
	}
	files := []*os.File{listener}
	if opts.CgroupDir != nil {
		files = append(files, opts.CgroupDir)
	}
	err = errors.Join(process.Conn.Send(struct{}{}, files...), process.Conn.Close(), listener.Close())
	if err == nil {
		err = greet(w, table{})
	}
	if err != nil {
		return errors.Join(err, w.file.Close(), process.Stop())
	}
	k.mu.Lock()
	k.outbox, k.process = &outbox{wire: w}, process
	for name, e := range k.kept.all {
		k.post(message{op: opPut, name: name, entry: e})
	}
	k.post(message{op: opWhole})
	k.mu.Unlock()
	k.Sync()
	return nil
}

func listen(address *unix.SockaddrUnix) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	_ = unix.Unlink(address.Name) // If a stale socket remains, bind fails.
	// The socket's file is made with the socket's mode.
	if err = unix.Fchmod(fd, 0o600); err == nil {
		err = unix.Bind(fd, address)
	}
	if err == nil {
		err = unix.Listen(fd, 8)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listen on %s: %w", SocketName, err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), SocketName), nil
}

// watch replaces each keeper that is lost.
func (k *Keeper) watch() {
	pauses := backoff.Backoff{Min: minBackoff, Max: maxBackoff}
	for {
		// Only this goroutine changes k.outbox, so it may read it without the lock.
		if o := k.outbox; o != nil {
			began := time.Now()
			_, _, _, err := o.wire.receive()
			if k.stopped() {
				return
			}
			k.opts.Warn(fmt.Errorf("lost the keeper, and will start another: %w", err))
			k.dismiss()
			if time.Since(began) > maxBackoff {
				pauses.Reset()
			}
		}
		select {
		case <-k.stop:
			return
		case <-time.After(pauses.Duration()):
		}
		if k.replace(); k.stopped() {
			return
		}
		if k.outbox != nil && k.opts.Replaced != nil {
			k.opts.Replaced()
		}
	}
}

func (k *Keeper) stopped() bool {
	select {
	case <-k.stop:
		return true
	default:
		return false
	}
}

// hangUp closes the connection, and returns the keeper's process if it is a child.
func (k *Keeper) hangUp() *reexec.Process {
	k.mu.Lock()
	o, process := k.outbox, k.process
	if k.outbox, k.process = nil, nil; o != nil {
		o.abandon()
	}
	k.mu.Unlock()
	if o != nil {
		_ = o.wire.file.Close()
	}
	return process
}

// dismiss hangs up, and ends the keeper if it is a child.
func (k *Keeper) dismiss() {
	if process := k.hangUp(); process != nil {
		_ = process.Stop()
	}
}

// Buckets returns the names of the buckets that hold anything, sorted.
func (k *Keeper) Buckets() []string {
	if k == nil {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Sorted(maps.Keys(k.kept))
}

// stopWatching waits for watch to return, and then clears the supervisor's copy of the table. watch
// waits at most grace for the keeper to exit. The caller has closed k.stop.
func (k *Keeper) stopWatching(grace time.Duration) {
	k.mu.Lock()
	if k.outbox != nil {
		_ = k.outbox.wire.file.SetReadDeadline(time.Now().Add(grace))
	}
	k.mu.Unlock()
	k.watching.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.kept.clearAll()
}

// Leave disconnects from the keeper, as the supervisor's death would. The keeper keeps running.
func (k *Keeper) Leave() {
	k.Sync()
	close(k.stop)
	k.stopWatching(0)
	if process := k.hangUp(); process != nil {
		go process.Wait() //nolint:errcheck // It only prevents a zombie.
	}
}

// Close discards every entry and ends the keeper. A nil Keeper does nothing.
func (k *Keeper) Close() error {
	if k == nil {
		return nil
	}
	close(k.stop)
	k.mu.Lock()
	k.post(message{op: opQuit})
	k.mu.Unlock()
	k.stopWatching(stallTimeout)
	k.dismiss()
	if err := os.Remove(k.dir + "/" + SocketName); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
