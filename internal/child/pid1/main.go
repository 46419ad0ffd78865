// Package pid1 is a sandbox's init. Init starts
// as root, builds the root filesystem, gives up every privilege, and
// from then on starts commands and reaps orphans. It remembers how each command
// ended until a supervisor says that it has stored the result.
//
// Its effective uid is the workload's, so that it can start commands without a
// capability. Its real and saved uid are reserved, so that the workload can
// neither signal it, trace it nor change its limits. Where commands are root,
// that uid owns their user namespace, which lets a child of init enter it.
//
// Beyond the standard library and x/sys, the package imports only packages
// with equally few dependencies, which lets init take over before the rest of the
// binary is initialised.
package pid1

import (
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard"
	"github.com/cordon/cordon/internal/child/notify"
	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/child/setgroups"
	"github.com/cordon/cordon/internal/child/setid"
	"github.com/cordon/cordon/internal/child/teller"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(initmsg.Role, run) }

// server is init once it has given up root.
type server struct {
	conn    *ipc.Conn
	spawner spawner
	// probe is the pid of the exited child whose credentials the supervisor checks (see spawner.probe), or 0.
	probe int
	jobs  *jobs
	// guard is nil if the sandbox has none.
	guard *guard.Guard
	// teller is nil unless the spec asks for refusals to be explained.
	teller *teller.Teller
	// listener is the seccomp listener, or -1 if the kernel gives none.
	listener int
	// proc is /proc, opened before any workload could move it.
	proc   int
	setIDs *setid.Handler
	groups *setgroups.Handler
}

// run sets the sandbox up and then serves the supervisor. When init exits, the kernel kills the
// sandbox.
func run(conn *ipc.Conn) error {
	if os.Getpid() != 1 {
		return errors.New("not started by a supervisor")
	}
	s := &server{conn: conn}
	if err := s.setUp(); err != nil {
		reply := initmsg.SetupReply{Error: initmsg.Shorten(err.Error()), NoListener: errors.Is(err, errNoListener)}
		reply.Errno, _ = errors.AsType[unix.Errno](err)
		if target, ok := errors.AsType[*rootplan.TargetError](err); ok {
			reply = initmsg.SetupReply{Error: initmsg.Shorten(target.Problem), Field: target.Field}
		}
		// Send the error, and then wait to be killed. The supervisor is using init's namespaces,
		// so if init exited, the supervisor would fail on those before it read this error.
		if err := conn.Send(reply); err != nil {
			return err
		}
		_, err := conn.Recv(&struct{}{})
		return err
	}
	if err := conn.Send(initmsg.SetupReply{ProbePID: uint32(s.probe)}); err != nil {
		return err
	}
	return s.serve()
}

// serve handles requests from one supervisor after another. The connection ends only when neither
// a supervisor nor the keeper holds its other end.
func (s *server) serve() error {
	jobs := s.jobs
	for {
		// The supervisor inspects the probe before its first request, so nothing is reaped until then.
		if s.probe == 0 {
			if err := jobs.awaitRequest(s.conn); err != nil {
				return err
			}
		}
		var req initmsg.Request
		files, err := s.conn.Recv(&req)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if s.probe != 0 {
			s.probe = 0
			jobs.reap()
		}
		if req.Kind == initmsg.RequestRecall {
			jobs.recall(req.ID, req.IDs)
			continue
		}
		jobs.forget(req.IDs)
		switch req.Kind {
		case initmsg.RequestStart:
			s.guard.Reconcile()
			jobs.start(s.spawner, req.ID, &req.Program, files)
		case initmsg.RequestSignal:
			jobs.signal(req.ID, unix.Signal(req.Number), s.spawner.userns)
		case initmsg.RequestTell:
			s.teller.Tell(req.Refusal(), files)
		case initmsg.RequestDiscard:
			for _, f := range files {
				go discard(f)
			}
		}
	}
}

// receiveSetup reads a Setup. It polls first, on this thread: the runtime would wait on another
// thread, and waking this one from there is slower.
func (s *server) receiveSetup() (setup initmsg.Setup, files ipc.Files, err error) {
	if err := poll([]unix.PollFd{pollFor(s.conn.Descriptor())}, nil); err != nil {
		return setup, nil, err
	}
	files, err = s.conn.Recv(&setup)
	return setup, files, err
}

// setUp builds the root, prepares the guard and gives up root.
func (s *server) setUp() error {
	if err := errors.Join(harden.AllowOOMKill(), stopIgnoringSignals(), excludeMemoryFromForks()); err != nil {
		return err
	}
	setup, files, err := s.receiveSetup()
	build := builderOf(rootfs.Build)
	if err == nil && (setup.Spare || setup.Boot != nil) {
		if build, err = s.prepare(&setup, files); err == nil {
			setup, files, err = s.receiveSetup()
		}
	}
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	user := setup.Root.Account.User()
	user.RealUID = setup.RealUID
	var userns *userNamespace
	if setup.UserNamespace != 0 {
		if userns, err = keepUserNamespace(files.Get(setup.UserNamespace), user, initmsg.CapabilitiesOfRoot(&setup.Root)); err != nil {
			return err
		}
	}
	if err := build(&setup, files); err != nil {
		return err
	}
	if setup.BrokerListener != 0 {
		if err := listen(files.Get(setup.BrokerListener), user); err != nil {
			return fmt.Errorf("listen on %s: %w", initmsg.BrokerSocket, err)
		}
	}
	if setup.Guard != nil {
		if s.guard, err = guard.Prepare(*setup.Guard, user, files); err != nil {
			return err
		}
	}
	runtime := s.spawner.runtime
	if s.spawner, err = newSpawner(user.UID, setup.CommandFilter); err != nil {
		return err
	}
	s.spawner.leafOwner, s.spawner.runtime = setup.LeafOwner, runtime
	if s.jobs, err = newJobs(s.guard.Reconcile); err != nil {
		return err
	}
	s.spawner.userns = userns
	if s.proc, err = unix.Open("/proc", unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
		s.groups = setgroups.New(user, s.proc)
		s.setIDs, err = setid.New(actor{userns, s.proc}, s.groups, setup.Root.OwnFilesystems())
	}
	if err != nil {
		return fmt.Errorf("find the sandbox's own filesystems: %w", err)
	}
	setName(initmsg.Role)
	if err := s.confine(&setup, user); err != nil || userns == nil {
		return err
	}
	s.probe, err = s.spawner.probe()
	return err
}

// confine gives up root and installs the filters. The listener belongs to the guard's
// filter if there is to be one, and otherwise to init's own.
func (s *server) confine(setup *initmsg.Setup, user account.User) error {
	confinement := harden.Confinement{User: user, Umask: 0o022, Filter: setup.Filter, OOMKillAllowed: true}
	// In the user namespace a setuid program can give only the sandbox's own ids. Init itself runs no program.
	confinement.AllowSetuid = s.spawner.userns != nil
	if s.guard.Listens() {
		confinement.AfterFilter = func() error { return s.installGuardFilter(setup.GuardFilter) }
	} else if s.listener = -1; !setup.Root.Runtime {
		confinement.Listener = &s.listener
	}
	// Init's real uid is not the workload's, so it needs a capability to reach a process's memory or stderr.
	var tracers harden.Tracers
	if _, err := tracers.Go(s.serveCalls); err != nil {
		return err
	}
	if setup.Tells {
		s.teller = teller.New()
		if _, err := tracers.Go(s.teller.Serve); err != nil {
			return err
		}
	}
	if err := harden.Confine(confinement); err != nil {
		return err
	}
	if err := tracers.Release(); err != nil || s.guard == nil {
		return err
	}
	return s.guard.Start()
}

// installGuardFilter puts the calling thread, and so every command, under the guard's filter.
func (s *server) installGuardFilter(filter []byte) error {
	program, err := harden.Fprog(filter)
	if err != nil {
		return err
	}
	listener, err := notify.Install(program)
	if err != nil {
		return fmt.Errorf("%w: %w", errNoListener, err)
	}
	s.listener = int(listener)
	return nil
}

// A builder builds or finishes the root of a set-up.
type builder func(*initmsg.Setup, ipc.Files) error

func builderOf(build func(rootplan.Plan, ipc.Files) error) builder {
	return func(setup *initmsg.Setup, files ipc.Files) error { return build(setup.Root, files) }
}

// prepare does the part of the set-up that a spare init can do before its sandbox is known. It
// returns the function that finishes the root.
func (s *server) prepare(setup *initmsg.Setup, files ipc.Files) (builder, error) {
	if setup.Boot != nil {
		return s.boot(setup, files)
	}
	base, err := rootfs.NewBase(setup.Root)
	if err != nil {
		return nil, err
	}
	if err := harden.EmptyBoundingSet(); err != nil {
		return nil, err
	}
	setName(initmsg.SpareName)
	return builderOf(base.Finish), s.conn.Send(initmsg.SetupReply{})
}

// setName sets the name that ps shows, which would otherwise be "exe". A failure is harmless.
func setName(name string) {
	text := []byte(name + "\x00")
	_, _, _ = unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_NAME, uintptr(unsafe.Pointer(&text[0])), 0)
}

// listen binds the broker's socket in the sandbox, for owner alone.
func listen(socket *os.File, owner account.User) error {
	fd := int(socket.Fd())
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: initmsg.BrokerSocket}); err != nil {
		return err
	}
	return errors.Join(os.Chmod(initmsg.BrokerSocket, 0o600), os.Chown(initmsg.BrokerSocket, owner.UID, owner.GID), unix.Listen(fd, unix.SOMAXCONN))
}

// discard reads the output of a command that has ended, so that its background jobs neither block
// nor die of SIGPIPE.
func discard(f *os.File) {
	defer f.Close()
	_, _ = io.Copy(io.Discard, f)
}
