package netns

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

// A Thread is one disposable OS thread that does all the work in some namespaces. Each
// step would otherwise start a thread of its own, which costs more than most steps do.
// Until it ends, only the goroutine that runs it may use its namespaces.
type Thread struct {
	included []*Namespace
	busy     *Namespace // the namespace of the innermost running Do
}

// WithThread runs fn on a new Thread. Between its steps the thread is in no particular
// namespace, so fn must open sockets only through a Namespace.
func WithThread(fn func(*Thread) error) error {
	return osthread.Do(func() error {
		t := &Thread{}
		defer func() {
			for _, n := range t.included {
				n.thread = nil
			}
		}()
		return fn(t)
	})
}

// Include makes all work in n run on this thread, until the thread ends.
func (t *Thread) Include(n *Namespace) { n.thread, t.included = t, append(t.included, n) }

// New creates an empty namespace, and includes it.
func (t *Thread) New() (*Namespace, error) {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, fmt.Errorf("create network namespace: %w", os.NewSyscallError("unshare", err))
	}
	// Not os.Open, which would try to poll it.
	fd, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the new network namespace: %w", err)
	}
	n := &Namespace{file: os.NewFile(uintptr(fd), "netns")}
	t.Include(n)
	return n, nil
}

// do runs fn in n, and returns to the namespace of the step that called it, if any.
func (t *Thread) do(n *Namespace, fn func() error) error {
	if err := n.enter(); err != nil {
		return err
	}
	caller := t.busy
	t.busy = n
	err := fn()
	if t.busy = caller; caller != nil {
		err = errors.Join(err, caller.enter())
	}
	return err
}

// withOwnThread makes a namespace on a Thread that does nothing else.
func withOwnThread(create func(*Thread) (*Namespace, error)) (n *Namespace, err error) {
	err = WithThread(func(t *Thread) error {
		n, err = create(t)
		return err
	})
	return n, err
}
