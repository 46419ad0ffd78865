package pid1

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/notify"
)

// refuseOne fails a call that waits at init's own listener, which gets only forbidden
// calls. It does not block once the listener has polled as ready.
func (js *jobs) refuseOne() {
	listener := notify.Listener(js.listener)
	// After an interruption, the next poll tells whether a call still waits.
	if call, err := listener.Receive(); err == nil {
		js.noteForbidden(int(call.TID), int(call.Number), call.Args)
		listener.Fail(&call, unix.EPERM)
	}
}

// noteForbidden reports whether a thread's call is forbidden, and if so notes its name
// for the thread's command. Call it before answering the system call, or the command could end first.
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

// cgroupOf returns the text of a thread's cgroup file in /proc, or "" if the thread has gone.
func cgroupOf(tid int) string {
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(tid) + "/cgroup")
	return string(text)
}
