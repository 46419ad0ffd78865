package pid1

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/notify"
	"github.com/cordon/cordon/internal/child/setid"
	"github.com/cordon/cordon/internal/model/refusal"
)

// errNoListener says that the kernel refuses the guard's filter.
var errNoListener = errors.New("the kernel cannot send system calls to a guard")

// serveCalls answers the system calls that the filters send to the sandbox's one listener, for as
// long as init lives. Its thread must be able to trace the workload.
func (s *server) serveCalls() {
	if s.listener < 0 {
		return
	}
	listener, listed := notify.Listener(s.listener), refusal.Calls()
	listener.WakeSynchronously()
	var call notify.Call
	for {
		var err error
		if call, err = listener.Receive(); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			fmt.Fprintln(os.Stderr, "receive a system call:", err)
			os.Exit(1)
		}
		if name := listed.Match(int(call.Number), call.Args); name != "" {
			s.answerListed(listener, &call, name)
		} else if call.Number == unix.SYS_SETGROUPS {
			s.answerSetgroups(listener, &call)
		} else if !s.guard.Listens() {
			listener.Fail(&call, unix.EPERM)
		} else if !s.guard.Answer(listener, &call) {
			listener.Continue(&call)
		}
	}
}

// answerListed answers one of refusal.Calls. None may be passed on to the kernel.
func (s *server) answerListed(listener notify.Listener, call *notify.Call, name string) {
	err := setid.ErrRefused
	if s.spawner.userns.contains(s.proc, int(call.TID)) {
		err = s.setIDs.Make(listener, call)
	}
	// To the workload a guarded directory is read-only. The guard sets the bits on directories alone.
	mayBeGuarded := errors.Is(err, unix.EROFS) || errors.Is(err, setid.ErrRestricted)
	if err == nil || mayBeGuarded && s.guard.Listens() && s.guard.Answer(listener, call) {
		return
	}
	errno, isErrno := errors.AsType[unix.Errno](err)
	if !isErrno {
		// Before the answer, or the command could end first.
		s.jobs.noteRefused(int(call.TID), name)
		errno = unix.EPERM
	}
	listener.Fail(call, errno)
}

func (s *server) answerSetgroups(listener notify.Listener, call *notify.Call) {
	if s.spawner.userns.contains(s.proc, int(call.TID)) {
		s.groups.Answer(listener, call)
		return
	}
	// In a user namespace that the workload has made, the owner's groups have no ids, so no list can keep them.
	listener.Return(call, 0)
}
