// Package setgroups lets root in a sandbox change a thread's groups, but never drop those that the
// sandbox's owner has on the host. Dropping one would open the host's files that are closed to that
// group. The package runs in init, on a thread that may trace the sandbox's processes.
//
// Only a thread can change its own groups, and a seccomp listener cannot change a call's arguments. So
// each call takes two rounds, and in each the thread is stopped with ptrace on its way out of the kernel:
//
//  1. The call is made to restart, with the owner's groups added to its list.
//  2. The restarted call runs. Another thread may have changed the list, so the resulting
//     groups are read from the kernel before the thread goes on. If one is missing, it is killed.
package setgroups

import (
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/notify"
	"github.com/cordon/cordon/internal/model/account"
)

const (
	// MaxGroups bounds a call's list, which is copied to the caller's stack.
	MaxGroups = 256
	// maxRestarts bounds the calls that are between their rounds. Only a thread that is killed stays there.
	maxRestarts = 4096
	// errRestart is the kernel's ERESTARTNOINTR.
	errRestart = unix.Errno(513)
	// redZone is how much a function may use beneath its stack pointer.
	redZone  = 128
	gidBytes = 4
)

// Handler answers one call at a time.
type Handler struct {
	// proc is /proc. From a mount namespace of its own, a workload could put something else at that name.
	proc int
	// kept are the owner's groups as the sandbox numbers them, and keptOnHost as the host does.
	kept       []uint32
	keptOnHost []int
	restarts   map[int]*restart
}

// restart is what the first round has changed, for the second to put back.
type restart struct {
	registers unix.PtraceRegs
	signals   uint64
	// list is the address of the longer list, and stack what was there before.
	list  uint64
	stack []byte
}

// New returns a Handler for a sandbox in which owner is root. proc is a descriptor of /proc.
func New(owner account.User, proc int) *Handler {
	return &Handler{proc: proc, kept: owner.GroupsInside(), keptOnHost: owner.Groups, restarts: map[int]*restart{}}
}

// Answer answers a setgroups call. Where the groups cannot be changed safely, as for a thread that a debugger
// traces already, the call succeeds and does nothing: apt, su and most daemons give up if it fails.
func (h *Handler) Answer(listener notify.Listener, call *notify.Call) {
	tid := int(call.TID)
	r := h.restarts[tid]
	delete(h.restarts, tid)
	var err error
	if r != nil && r.list == call.Args[1] {
		err = h.finish(listener, call, r)
	} else {
		err = h.begin(listener, call)
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		listener.Fail(call, errno)
	} else if err != nil {
		listener.Return(call, 0)
	}
}

var errCannotChange = errors.New("the groups cannot be changed")

// begin is the first round. It returns nil if it has answered the call.
func (h *Handler) begin(listener notify.Listener, call *notify.Call) error {
	tid, count := int(call.TID), uint32(call.Args[0]) //nolint:gosec // The kernel truncates it too.
	if capabilities, _ := strconv.ParseUint(h.status(tid, "CapEff"), 16, 64); capabilities&(1<<unix.CAP_SETGID) == 0 {
		return unix.EPERM
	}
	if count > MaxGroups {
		return unix.EINVAL
	}
	asked := make([]uint32, count)
	if transfer(unix.ProcessVMReadv, tid, call.Args[1], bytesOf(asked)) != nil {
		return unix.EFAULT
	}
	if h.kept == nil || !h.seize(listener, call) {
		return errCannotChange
	}
	listener.Fail(call, errRestart)
	defer unix.PtraceDetach(tid) //nolint:errcheck // It fails only if the thread has been killed.
	r := &restart{}
	if !h.awaitStop(tid, &r.registers) {
		return nil
	}
	groups := slices.Compact(slices.Sorted(slices.Values(append(asked, h.kept...))))
	r.stack = make([]byte, len(groups)*gidBytes)
	r.list = (stackPointer(&r.registers) - redZone - uint64(len(r.stack))) &^ (gidBytes - 1)
	// If the stack has no room, the kernel fails the second round with EFAULT.
	if transfer(unix.ProcessVMReadv, tid, r.list, r.stack) != nil || transfer(unix.ProcessVMWritev, tid, r.list, bytesOf(groups)) != nil {
		r.list, r.stack = 1, nil
	}
	changed, all := r.registers, ^uint64(0)
	setArguments(&changed, uint64(len(groups)), r.list)
	// A signal handler would write over the list.
	signalMask(unix.PTRACE_GETSIGMASK, tid, &r.signals)
	signalMask(unix.PTRACE_SETSIGMASK, tid, &all)
	_ = unix.PtraceSetRegs(tid, &changed)
	if len(h.restarts) >= maxRestarts {
		clear(h.restarts)
	}
	h.restarts[tid] = r
	return nil
}

// finish is the second round. It returns nil if it has answered the call.
func (h *Handler) finish(listener notify.Listener, call *notify.Call, r *restart) error {
	tid := int(call.TID)
	if !h.seize(listener, call) {
		return errCannotChange
	}
	listener.Continue(call)
	var registers unix.PtraceRegs
	if !h.awaitStop(tid, &registers) {
		return nil
	}
	if now := h.Of(tid); slices.ContainsFunc(h.keptOnHost, func(gid int) bool { return !slices.Contains(now, gid) }) {
		// This sends SIGKILL. The thread stays attached, so that it cannot run even if that fails.
		_, _, _ = unix.Syscall(unix.SYS_PTRACE, unix.PTRACE_KILL, uintptr(tid), 0)
		return nil
	}
	// These fail only if the thread has been killed.
	restoreArguments(&registers, &r.registers)
	signalMask(unix.PTRACE_SETSIGMASK, tid, &r.signals)
	_, _, _ = transfer(unix.ProcessVMWritev, tid, r.list, r.stack), unix.PtraceSetRegs(tid, &registers), unix.PtraceDetach(tid)
	return nil
}

// seize attaches to a call's thread, which will then stop before it runs any code of its own.
func (h *Handler) seize(listener notify.Listener, call *notify.Call) bool {
	tid := int(call.TID)
	if unix.PtraceSeize(tid) != nil || unix.PtraceInterrupt(tid) != nil {
		return false
	}
	// The interruption wakes the thread. Older kernels lose an answer that comes before it sleeps again.
	for !strings.HasPrefix(h.status(tid, "State"), "D") {
		if !listener.IsWaiting(call) {
			break
		}
		time.Sleep(20 * time.Microsecond)
	}
	// If the caller has died, its id may be another thread's by now.
	if !listener.IsWaiting(call) {
		_, _ = h.awaitStop(tid, &unix.PtraceRegs{}), unix.PtraceDetach(tid)
		return false
	}
	return true
}

// awaitStop waits for a seized thread to stop, and reads its registers. It returns false if the thread has
// been killed. Init's reaper may take the report of the stop, so it polls.
func (h *Handler) awaitStop(tid int, registers *unix.PtraceRegs) bool {
	for unix.PtraceGetRegs(tid, registers) != nil {
		if unix.PtraceInterrupt(tid) != nil || strings.HasPrefix(h.status(tid, "State"), "Z") {
			return false
		}
		time.Sleep(20 * time.Microsecond)
	}
	return true
}

func signalMask(request, tid int, mask *uint64) {
	_, _, _ = unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), unsafe.Sizeof(*mask), uintptr(unsafe.Pointer(mask)), 0, 0) // It fails only if the thread has been killed.
}

// transfer copies all of data to or from a thread's memory.
func transfer(move func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), tid int, address uint64, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	n, err := move(tid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(address), Len: len(data)}}, 0)
	if err == nil && n < len(data) {
		return unix.EFAULT
	}
	return err
}

func bytesOf(gids []uint32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(gids))), len(gids)*gidBytes)
}

// Of returns the host's ids of a thread's groups, or nil if the thread has gone.
func (h *Handler) Of(tid int) (gids []int) {
	for word := range strings.FieldsSeq(h.status(tid, "Groups")) {
		gid, _ := strconv.Atoi(word) // The kernel wrote it.
		gids = append(gids, gid)
	}
	return gids
}

// status returns the value on one line of a thread's status file, or "" if the thread has gone.
func (h *Handler) status(tid int, key string) string {
	fd, err := unix.Openat(h.proc, strconv.Itoa(tid)+"/status", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	file := os.NewFile(uintptr(fd), "status")
	defer file.Close()
	text, _ := io.ReadAll(file)
	_, line, _ := strings.Cut(string(text), "\n"+key+":\t")
	line, _, _ = strings.Cut(line, "\n")
	return line
}
