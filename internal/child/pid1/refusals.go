package pid1

import (
	"os"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The structs of linux/seccomp.h.
type (
	notification struct {
		id     uint64
		tid, _ uint32
		number int32
		_      uint32
		_      uint64
		args   [6]uint64
	}
	response struct {
		id    uint64
		_     int64
		errno int32
		_     uint32
	}
)

// refuseOne fails a call that waits at init's own listener, which gets only forbidden
// ones. It does not block once the listener has polled as ready.
func (js *jobs) refuseOne() {
	var n notification
	// Either request fails only if the call has been interrupted, or this one has.
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(js.listener), unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&n))); errno != 0 {
		return
	}
	js.noteForbidden(int(n.tid), int(n.number), n.args)
	r := response{id: n.id, errno: -int32(unix.EPERM)}
	for errno := unix.EINTR; errno == unix.EINTR; {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(js.listener), unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&r)))
	}
}

// noteForbidden reports whether a thread's call is forbidden, and if so notes its name
// for the thread's command. The call must still be waiting, or the command could end first.
func (js *jobs) noteForbidden(tid, number int, args [6]uint64) bool {
	name := js.forbidden.Match(number, args)
	if name == "" {
		return false
	}
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.jobOf(tid); j != nil && !slices.Contains(j.refused, name) {
		j.refused = append(j.refused, name)
	}
	return true
}

// jobOf returns the running command that a thread descends from, or nil. The caller holds mu.
func (js *jobs) jobOf(tid int) *job {
	if session, err := unix.Getsid(tid); err == nil && js.byPID[session] != nil {
		return js.byPID[session]
	}
	// A process can leave its command's session, but not its cgroup.
	if group := cgroupOf(tid); group != "" {
		for pid, j := range js.byPID {
			if cgroupOf(pid) == group {
				return j
			}
		}
	}
	return nil
}

// cgroupOf returns "" for a thread that has gone.
func cgroupOf(tid int) string {
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(tid) + "/cgroup")
	return string(text)
}
