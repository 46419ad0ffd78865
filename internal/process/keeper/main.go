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
		// Off the main thread, to which each message would have to be handed over.
		ended := make(chan error)
		go func() { ended <- run(starter) }()
		return <-ended
	})
}

// run serves one supervisor after another, until one leaves nothing to keep. The
// first comes ready connected, so a keeper never waits for one that has died.
func run(starter *ipc.Conn) error {
	files, err := starter.Recv(&struct{}{})
	if err != nil {
		return err
	}
	if len(files) == 0 {
		return errors.New("not started by a supervisor")
	}
	// The second is its cgroup, if it has one of its own.
	listener, cgroup := files[0], append(files, nil)[1]
	defer listener.Close()
	// For ps, which would show "exe". Failing costs nothing else.
	_ = os.WriteFile("/proc/self/comm", []byte(Role), 0)

	// A workload can hold up one close for each thread of its own, so the pid
	// limits bound these. At the runtime's limit, the keeper would crash.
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
		if !isRoot(fd) {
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

// isRoot backs up the mode of the socket, which anybody who may connect could
// otherwise use to take every sandbox's secrets.
func isRoot(socket int) bool {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid()
}

// serve returns when the supervisor has gone, with whether kept is worth keeping.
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
