package files

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// errLost marks a call whose helper died, was stopped, or broke the protocol.
var errLost = errors.New("the file helper ended")

func lost(err error) error { return fmt.Errorf("%w: %w", errLost, err) }

// process is a helper's process and its two sockets.
type process struct {
	// child and exited are nil in a guest, which itself ends a helper that has been hung up on.
	child  *reexec.Process
	conn   *ipc.Conn
	data   *os.File
	exited chan struct{}
	// busy is set from a request until the reply after which another may follow.
	busy bool
}

// startProcess starts a helper in home, which then moves itself by writing to each of join.
func startProcess(target Target, home cgroup.Placement, join []*os.File) (*process, error) {
	setup, files := target.Setup, ipc.Files(nil)
	options := reexec.Options{
		Env: []string{"GOMAXPROCS=1"}, Cloneflags: unix.CLONE_NEWPID, CgroupDir: home.Dir, CgroupTasks: home.Tasks,
		Limits: ipc.Limits{Bytes: filesmsg.MaxReplyBytes},
	}
	if target.privileged {
		tree, err := target.addNamespaces(&options)
		if err != nil {
			return nil, err
		}
		defer tree.Close()
		setup.Tree = files.Add(tree)
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	for _, fd := range fds {
		// With room for a whole chunk, neither side is woken for a part of one. A failure only costs speed.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, filesmsg.ChunkBytes)
	}
	// In the poller, so that Close wakes a call. It cannot fail on a new descriptor.
	_ = unix.SetNonblock(fds[0], true)
	data, peer := os.NewFile(uintptr(fds[0]), "data"), os.NewFile(uintptr(fds[1]), "data")
	defer peer.Close()
	child, err := reexec.Start(filesmsg.Role, options)
	if err != nil {
		return nil, errors.Join(err, data.Close())
	}
	setup.Data = files.Add(peer)
	for _, file := range join {
		setup.Cgroups = append(setup.Cgroups, files.Add(file))
	}
	if err := child.Conn.Send(setup, files...); err != nil {
		return nil, errors.Join(fmt.Errorf("set up the file helper: %w", err), child.Stop(), data.Close())
	}
	p := &process{child: child, conn: child.Conn, data: data, exited: make(chan struct{})}
	go func() {
		_, _ = child.Wait() // kill reads the same result.
		close(p.exited)
	}()
	return p, nil
}

// startInGuest starts a helper inside a gVisor sandbox, as who unless that is nil.
func startInGuest(target Target, who *actor) (p *process, err error) {
	setup := target.Setup
	if who != nil {
		setup.User = account.User{UID: who.UID, GID: who.GID, Groups: who.Groups}
	}
	p = &process{}
	if p.conn, p.data, err = target.StartInGuest(); err != nil {
		return nil, err
	}
	p.send(setup)
	return p, nil
}

// isReady reports whether the helper can take another call.
func (p *process) isReady() bool {
	if p.child == nil {
		// An idle helper sends nothing, so any event is its end.
		events, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.conn.Descriptor()), Events: unix.POLLIN}}, 0) //nolint:gosec // A descriptor is a C int.
		return !p.busy && events == 0
	}
	select {
	case <-p.exited:
		return false
	default:
		return !p.busy
	}
}

// hangUp closes the sockets, which ends a call and tells the helper to exit.
func (p *process) hangUp() { _, _ = p.conn.Close(), p.data.Close() }

// kill gives the helper some time to exit, and then kills and reaps it. It reports
// whether the helper had exited by itself, and without error.
func (p *process) kill(grace time.Duration) (exitedCleanly bool) {
	if p.child == nil {
		return true
	}
	select {
	case <-p.exited:
	case <-time.After(grace):
	}
	p.child.Kill()
	status, err := p.child.Wait()
	return err == nil && status.Exited() && status.ExitStatus() == 0
}

// finish carries out the rest of a call, once its request has been sent.
func (p *process) finish(req filesmsg.Request, stream backend.FileStream) error {
	if req.Op == filesmsg.Write && req.Type == filesmsg.Regular || req.Op == filesmsg.WriteMany {
		if err := p.feed(stream.Content); err != nil {
			return err
		}
	}
	var buffer []byte
	return p.await(req, func(r filesmsg.Reply) error {
		switch {
		case r.Bytes > 0 && stream.Data != nil:
			buffer = slices.Grow(buffer[:0], r.Bytes)[:r.Bytes]
			if _, err := io.ReadFull(p.data, buffer); err != nil {
				return lost(err)
			}
			return stream.Data(buffer)
		case stream.Reply == nil, r.Failure != nil && len(r.Infos) == 0:
			return nil
		}
		return stream.Reply(r)
	})
}

// feed sends a file's content. It returns only the errors of next: a helper that has
// stopped listening gives the cause in its reply.
func (p *process) feed(next func() ([]byte, error)) error {
	for {
		data, err := next()
		if errors.Is(err, io.EOF) {
			p.send(filesmsg.Piece{End: true})
			return nil
		}
		if err != nil {
			return err
		}
		for chunk := range slices.Chunk(data, filesmsg.ChunkBytes) {
			p.send(filesmsg.Piece{Bytes: len(chunk)})
			if _, err := p.data.Write(chunk); err != nil {
				return nil // Its reply has the cause.
			}
		}
	}
}

// send sends a message. That fails only if the helper is gone, and then the helper's
// last reply is the better explanation, so send returns no error.
func (p *process) send(message any) {
	p.busy = true
	if p.conn.Send(message) != nil {
		// In case it is not quite gone, and would wait for the message for ever.
		_ = p.conn.SetReadDeadline(time.Now().Add(cleanupTimeout))
	}
}

// await passes each reply to req to each, up to the last.
func (p *process) await(req filesmsg.Request, each func(filesmsg.Reply) error) error {
	for {
		var r filesmsg.Reply
		if _, err := p.conn.Recv(&r); err != nil {
			return lost(err)
		}
		if !r.Valid() {
			return lost(fmt.Errorf("%w: a reply is out of range", ipc.ErrProtocol))
		}
		if err := each(r); err != nil {
			return err
		}
		switch {
		case r.Failure != nil:
			// The helper exits after a failed write, and after a watch.
			p.busy = req.Op.Writes() || req.Op == filesmsg.Watch
			return r.Failure.Explain(req)
		case r.Done:
			p.busy = false
			return nil
		}
	}
}
