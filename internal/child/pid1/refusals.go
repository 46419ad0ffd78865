package pid1

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// noteRefused notes the name of a forbidden call for the command of the thread that made it.
func (js *jobs) noteRefused(tid int, name string) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.jobOf(tid); j != nil && !slices.Contains(j.refused, name) {
		j.refused = append(j.refused, name)
	}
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
