package keeper

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// Role is the name of the keeper's process.
const Role = "cordon-keeper"

func init() {
	reexec.Main(Role, func(starter *ipc.Conn) error {
		// Run on another goroutine: this one is locked to the main thread, so each message would
		// cost a thread switch.
		ended := make(chan error)
		go func() { ended <- run(starter) }()
		return <-ended
	})
}

// run serves one supervisor after another, until one leaves nothing to keep. The first supervisor
// connects before it starts the keeper, so the first accept cannot hang if that supervisor has
// died.
func run(starter *ipc.Conn) error {
	files, err := starter.Recv(&struct{}{})
	if err != nil {
		return err
	}
	if len(files) == 0 {
		return errors.New("not started by a supervisor")
	}
	// The optional second file is the keeper's cgroup.
	listener, cgroup := files[0], append(files, nil)[1]
	defer listener.Close()
	// Set the name that ps shows, which would otherwise be "exe". A failure is harmless.
	_ = os.WriteFile("/proc/self/comm", []byte(Role), 0)

	// Lift the runtime's thread limit, at which the keeper would crash. Each blocked close takes a
	// thread, but a workload can block only one for each thread of its own, so the pid limits bound
	// their number.
	debug.SetMaxThreads(math.MaxInt32)

	kept := table{}
	for whole := false; ; {
		fd, _, err := unix.Accept4(int(listener.Fd()), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return os.NewSyscallError("accept", err)
		}
		supervisor := newWire(fd)
		supervisor.wipe = true
		if !peerIsSameUser(fd) {
			_ = supervisor.file.Close()
			continue
		}
		hangUp := watchPeer(fd, cgroup)
		if whole, err = serve(supervisor, kept, whole); err != nil || !whole || len(kept) == 0 {
			return err
		}
		hangUp()
		_ = supervisor.file.Close()
	}
}

// peerIsSameUser reports whether the socket's peer has this process's effective uid. It is a second
// check after the socket's file mode, since whoever connects gets every sandbox's secrets.
func peerIsSameUser(socket int) bool {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid()
}

// serve sends kept to one supervisor, and applies that supervisor's changes until it disconnects.
// whole says that kept is a complete copy of a supervisor's table. serve returns the new value of
// whole, or false if the keeper is to exit.
func serve(supervisor *wire, kept table, whole bool) (bool, error) {
	if supervisor.introduce(kept) != nil {
		return whole, nil //nolint:nilerr // It died before it had changed anything.
	}
	for {
		switch op, err := supervisor.apply(kept); {
		case errors.Is(err, io.EOF):
			return whole, nil
		case err != nil, op == opQuit:
			return false, err
		case op == opWhole:
			whole = true
		default:
			return false, fmt.Errorf("unknown operation %q", op)
		}
	}
}
