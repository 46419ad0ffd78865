package guest

import (
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/guestmsg"
)

// helperGrace is how long a helper that has lost its supervisor has to clean up.
const helperGrace = time.Second

// runHelper runs the supervisor's binary in a role, as package reexec would, and joins its sockets to channels.
// It starts as root, and takes the workload's ids itself. It is outside the commands' limits, so that files can be fetched when they have used every pid.
func (g *guest) runHelper(req *guestmsg.Request, channels [3]*mux.Channel, done func(error)) {
	var ours [2]*os.File
	var theirs [2]uintptr
	var err error
	for i, kind := range []int{unix.SOCK_SEQPACKET, unix.SOCK_STREAM} {
		var ends [2]int
		if ends, err = unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0); err != nil {
			done(os.NewSyscallError("socketpair", err))
			return
		}
		_ = unix.SetNonblock(ends[0], true) // It cannot fail on a new descriptor.
		ours[i], theirs[i] = os.NewFile(uintptr(ends[0]), "helper"), uintptr(ends[1])
		defer ours[i].Close()
	}
	attributes := &syscall.ProcAttr{
		Env:   append([]string{"GOMAXPROCS=1", "GODEBUG=containermaxprocs=0,asyncpreemptoff=1,x509negativeserial=1"}, guestmsg.Env()...),
		Files: []uintptr{theirs[1], theirs[0], theirs[0], theirs[0]}, Sys: &syscall.SysProcAttr{Setsid: true},
	}
	var staged []uintptr
	if req.Role == filesmsg.Role {
		staged = g.openStaged()
		attributes.Files = append(attributes.Files, staged...)
		attributes.Env = append(attributes.Env, fmt.Sprint(filesmsg.StagedVariable, "=", len(staged)))
	}
	exited := make(chan struct{})
	pid, err := g.spawner.fork(guestmsg.Binary, []string{req.Role}, attributes, func(unix.WaitStatus, *unix.Rusage) { close(exited) })
	for _, fd := range append(staged, theirs[:]...) {
		_ = unix.Close(int(fd))
	}
	if done(err); err != nil {
		return
	}
	var joined sync.WaitGroup
	for i, socket := range ours {
		if channels[i] != nil {
			joined.Go(func() {
				channels[i].Join(socket)
				_ = socket.Close()
			})
		}
	}
	joined.Wait()
	select {
	case <-exited:
	case <-time.After(helperGrace):
		_ = unix.Kill(pid, unix.SIGKILL) // It may just have ended.
	}
}
