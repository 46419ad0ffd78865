package cgroup

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Terminate asks every process of the sandbox's commands to exit, as a shutdown does, and waits
// until none is left. It leaves the sandbox thawed.
func (s *Sandbox) Terminate(ctx context.Context) error {
	// While they are frozen, no process forks, or exits and gives its id to another.
	err := s.Freeze(ctx)
	if err == nil {
		err = filepath.WalkDir(s.work.Unified, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Name() == "cgroup.procs" {
				pids, _ := os.ReadFile(path) // An empty leaf may just have been removed.
				for pid := range strings.FieldsSeq(string(pids)) {
					terminate(pid)
				}
			}
			return nil
		})
	}
	if err = errors.Join(err, s.Thaw(context.WithoutCancel(ctx))); err != nil {
		return err
	}
	return await(ctx, s.work.Unified, "populated", 0)
}

// terminate sends SIGTERM to a process. A shell on a terminal ignores that, so such a process gets SIGHUP too.
func terminate(process string) {
	pid, err := strconv.Atoi(process)
	if err != nil || pid <= 0 {
		return
	}
	_ = unix.Kill(pid, unix.SIGTERM) // One that this misses is killed later.
	stat, _ := os.ReadFile("/proc/" + process + "/stat")
	const terminalField = 4 // counted from the state, which follows the name
	if fields := strings.Fields(string(stat[strings.LastIndex(string(stat), ")")+1:])); len(fields) > terminalField && fields[terminalField] != "0" {
		_ = unix.Kill(pid, unix.SIGHUP)
	}
}
