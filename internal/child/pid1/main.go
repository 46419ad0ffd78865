package pid1

import (
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard"
	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(role, run) }

// server is init once it has given up root.
type server struct {
	conn    *ipc.Conn
	spawner spawner
	witness int
	jobs    *jobs
	// guard is nil if the sandbox has none.
	guard *guard.Guard
}

// run is init's whole life. When it returns, the kernel kills the sandbox.
func run(conn *ipc.Conn) error {
	if os.Getpid() != 1 {
		return errors.New("not started by a supervisor")
	}
	s := &server{conn: conn}
	if err := s.setUp(); err != nil {
		reply := setupReply{Error: shorten(err.Error()), NoListener: errors.Is(err, guard.ErrNoListener)}
		reply.Errno, _ = errors.AsType[unix.Errno](err)
		if target, ok := errors.AsType[*rootplan.TargetError](err); ok {
			reply = setupReply{Error: shorten(target.Problem), Field: target.Field}
		}
		// Staying until it is killed keeps its namespaces there for the steps
		// that the supervisor is running meanwhile, so this error is the first.
		if err := conn.Send(reply); err != nil {
			return err
		}
		_, err := conn.Recv(&struct{}{})
		return err
	}
	if err := conn.Send(setupReply{Witness: uint32(s.witness)}); err != nil {
		return err
	}
	return s.serve()
}

// serve answers one supervisor after another. The connection ends only when
// none of them has it kept.
func (s *server) serve() error {
	jobs := s.jobs
	for {
		// The witness is not to be reaped before the first request.
		if s.witness == 0 {
			if err := jobs.awaitRequest(s.conn); err != nil {
				return err
			}
		}
		var req request
		files, err := s.conn.Recv(&req)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if s.witness != 0 {
			s.witness = 0
			jobs.reap()
		}
		if req.Kind == askRecall {
			jobs.recall(req.ID, req.IDs)
			continue
		}
		jobs.forget(req.IDs)
		switch req.Kind {
		case askStart:
			s.guard.Settle()
			jobs.start(s.spawner, req.ID, &req.Program, files)
		case askSignal:
			jobs.signal(req.ID, unix.Signal(req.Number))
		case askDiscard:
			for _, f := range files {
				go discard(f)
			}
		}
	}
}

// receiveSetup waits on this thread. The runtime would wait on another, and hand over.
func (s *server) receiveSetup() (setup Setup, files []*os.File, err error) {
	if err := poll([]unix.PollFd{pollFor(s.conn.Descriptor())}, nil); err != nil {
		return setup, nil, err
	}
	files, err = s.conn.Recv(&setup)
	return setup, files, err
}

func (s *server) setUp() error {
	if err := errors.Join(harden.AllowOOMKill(), stopIgnoringSignals(), travelLight()); err != nil {
		return err
	}
	setup, files, err := s.receiveSetup()
	build := rootfs.Build
	if err == nil && setup.Ahead {
		if build, err = s.prepare(setup.Root); err == nil {
			setup, files, err = s.receiveSetup()
		}
	}
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	var forGuard []*os.File
	if setup.Guard != nil {
		forGuard, files = files[:guard.Files(setup.Guard)], files[guard.Files(setup.Guard):]
	}
	var userns *userNamespace
	if setup.UserNamespace {
		if userns, err = keepUserNamespace(files[0], setup.Identity.RealUID); err != nil {
			return err
		}
		files = files[1:]
	}
	if err := build(setup.Root, files); err != nil {
		return err
	}
	if setup.Broker {
		if err := listen(files[len(files)-1], setup.Identity); err != nil {
			return fmt.Errorf("listen on %s: %w", BrokerSocket, err)
		}
	}
	if setup.Guard != nil {
		if s.guard, err = guard.Prepare(*setup.Guard, setup.Identity, forGuard); err != nil {
			return err
		}
	}
	unix.Umask(0o022)
	if s.spawner, err = newSpawner(setup.Identity.UID, setup.CommandFilter); err != nil {
		return err
	}
	if s.jobs, err = newJobs(s.guard.Settle); err != nil {
		return err
	}
	setName(role)
	if err := s.confine(&setup); err != nil || userns == nil {
		return err
	}
	s.spawner.userns = userns
	s.witness, err = s.spawner.witness()
	return err
}

// confine gives up root and installs the filters. Forbidden calls go to the guard's
// listener if there is to be one, and otherwise to init's own.
func (s *server) confine(setup *Setup) (err error) {
	if s.guard.Listens() {
		err = harden.Drop(setup.Identity, setup.Filter)
	} else {
		s.jobs.listener, err = harden.DropAndListen(setup.Identity, setup.Filter)
	}
	if err != nil || s.guard == nil {
		return err
	}
	s.guard.Forbids = s.jobs.noteForbidden
	return s.guard.Start(setup.GuardFilter)
}

// prepare does what it can before the sandbox is known, and returns the rest of rootfs.Build.
func (s *server) prepare(plan rootplan.Plan) (func(rootplan.Plan, ipc.Files) error, error) {
	base, err := rootfs.NewBase(plan.Hostname, plan.Resolver)
	if err != nil {
		return nil, err
	}
	if err := harden.EmptyBoundingSet(); err != nil {
		return nil, err
	}
	setName(SpareName)
	return base.Finish, s.conn.Send(setupReply{})
}

// setName is for ps, which would show "exe". Failing costs nothing else.
func setName(name string) {
	text := []byte(name + "\x00")
	_, _, _ = unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_NAME, uintptr(unsafe.Pointer(&text[0])), 0)
}

func listen(socket *os.File, owner harden.Identity) error {
	fd := int(socket.Fd())
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: BrokerSocket}); err != nil {
		return err
	}
	return errors.Join(os.Chmod(BrokerSocket, 0o600), os.Chown(BrokerSocket, owner.UID, owner.GID), unix.Listen(fd, unix.SOMAXCONN))
}

// discard keeps a background job from blocking, or dying of SIGPIPE, on the
// output of a command that has ended.
func discard(f *os.File) {
	defer f.Close()
	_, _ = io.Copy(io.Discard, f)
}
