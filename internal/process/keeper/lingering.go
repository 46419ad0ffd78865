package keeper

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A process that splices between a pipe and an idle socket holds the pipe's lock for as long as it
// waits, and not even SIGKILL ends a wait for that lock. So one workload could keep a dying
// supervisor, with its locks and sockets, from ever exiting. Freezing the workload interrupts the
// splice, which the kernel repeats after the thaw.

const (
	idlePollInterval = 2 * time.Second
	exitGrace        = 250 * time.Millisecond
	// The sandboxes are frozen for at most maxFreezes times maxFrozen.
	maxFreezes = 3
	maxFrozen  = time.Second
)

// watchPeer watches the supervisor at the other end of socket until hangUp is called. If the
// supervisor gets stuck while exiting, watchPeer briefly freezes the sandboxes to release it.
// cgroup is the keeper's own; if it is nil, nothing is watched.
func watchPeer(socket int, cgroup *os.File) (hangUp func()) {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	var stat *os.File
	if err == nil && cgroup != nil {
		// The open file refers to this process even if its pid is reused.
		stat, _ = os.Open(fmt.Sprintf("/proc/%d/stat", peer.Pid))
	}
	if stat == nil {
		return func() {}
	}
	hungUp := make(chan struct{})
	go func() {
		defer stat.Close()
		for connected := true; !isExiting(stat); {
			if !connected {
				return
			}
			select {
			case <-hungUp:
				connected = false
			case <-time.After(idlePollInterval):
			}
		}
		for range maxFreezes {
			if awaitExit(stat, exitGrace) {
				return
			}
			freezeSiblings(cgroup, "1")
			awaitExit(stat, maxFrozen)
			freezeSiblings(cgroup, "0")
		}
	}()
	return func() { close(hungUp) }
}

func awaitExit(stat *os.File, timeout time.Duration) (exited bool) {
	for deadline := time.Now().Add(timeout); isExiting(stat); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// isExiting reports whether a process has begun to exit and still has a live thread. stat is its
// /proc/PID/stat.
func isExiting(stat *os.File) bool {
	// Indexes of the fields that follow the command name, and the flag PF_EXITING. See
	// proc_pid_stat(5).
	const state, flags, threads, pending, exiting = 0, 6, 17, 28, 4
	var buffer [2048]byte
	n, _ := stat.ReadAt(buffer[:], 0) // A process that has gone reads as empty.
	text := string(buffer[:n])
	fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
	if len(fields) <= pending || fields[state] == "Z" && fields[threads] == "1" {
		return false
	}
	has := func(field int, bit uint64) bool {
		bits, _ := strconv.ParseUint(fields[field], 10, 64)
		return bits&bit != 0
	}
	return has(flags, exiting) || has(pending, 1<<(unix.SIGKILL-1))
}

// freezeSiblings freezes ("1") or thaws ("0") the siblings of the keeper's cgroup. A paused sandbox
// stays paused, since its own group is further down.
func freezeSiblings(cgroup *os.File, frozen string) {
	parent := fmt.Sprintf("/proc/self/fd/%d/../", cgroup.Fd())
	own, _ := cgroup.Stat()
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.IsDir() && !os.SameFile(info, own) {
			_ = os.WriteFile(parent+entry.Name()+"/cgroup.freeze", []byte(frozen), 0) // It may have gone.
		}
	}
}
