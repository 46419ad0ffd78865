package netns

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

// A Visit is one disposable thread that does all the work in some namespaces. Each
// step would otherwise start a thread of its own, which costs more than most do.
// Until it ends, its namespaces are for the goroutine that runs it alone.
type Visit struct {
	guests []*Namespace
	busy   *Namespace // where the innermost Do is running
}

// WithVisit runs fn on a new Visit. Between its steps the thread is in no
// particular namespace, so fn must open no socket but through them.
func WithVisit(fn func(*Visit) error) error {
	return osthread.Do(func() error {
		v := &Visit{}
		defer func() {
			for _, n := range v.guests {
				n.visit = nil
			}
		}()
		return fn(v)
	})
}

// Include has the visit do the work in n.
func (v *Visit) Include(n *Namespace) { n.visit, v.guests = v, append(v.guests, n) }

// New creates an empty namespace, and includes it.
func (v *Visit) New() (*Namespace, error) {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, fmt.Errorf("create network namespace: %w", os.NewSyscallError("unshare", err))
	}
	// Not os.Open, which would try to poll it.
	fd, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the new network namespace: %w", err)
	}
	n := &Namespace{file: os.NewFile(uintptr(fd), "netns")}
	v.Include(n)
	return n, nil
}

// do runs fn in n, and returns to the namespace of the step that called it, if any.
func (v *Visit) do(n *Namespace, fn func() error) error {
	if err := n.enter(); err != nil {
		return err
	}
	caller := v.busy
	v.busy = n
	err := fn()
	if v.busy = caller; caller != nil {
		err = errors.Join(err, caller.enter())
	}
	return err
}

// onItsOwn makes a namespace on a visit for that alone.
func onItsOwn(create func(*Visit) (*Namespace, error)) (n *Namespace, err error) {
	err = WithVisit(func(v *Visit) error {
		n, err = create(v)
		return err
	})
	return n, err
}
