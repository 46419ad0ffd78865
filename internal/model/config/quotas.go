package config

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	mebibyte = 1 << 20
	// The least leaves room for the largest request.
	minBuffers, maxBuffers = 8 * mebibyte, 1 << 40
)

// Quotas bound what one uid may hold at a time. docs/limits.md describes each.
type Quotas struct {
	Sandboxes   int  `yaml:"sandboxes"`
	Commands    int  `yaml:"commands"`
	Calls       int  `yaml:"calls"`
	Connections int  `yaml:"connections"`
	FileCalls   int  `yaml:"file_calls"`
	FileWatches int  `yaml:"file_watches"`
	Descriptors int  `yaml:"descriptors"`
	Buffers     Size `yaml:"buffers"`

	Schedules     int `yaml:"schedules"`
	ScheduledRuns int `yaml:"scheduled_runs"`

	Memory       Size   `yaml:"memory"`
	Pids         uint32 `yaml:"pids"`
	HelperMemory Size   `yaml:"helper_memory"`
	HelperPids   uint32 `yaml:"helper_pids"`
}

// defaultQuotas returns quotas that leave part of a host with ram bytes to everybody
// else.
func defaultQuotas(ram uint64) Quotas {
	tasks := hostTasks()
	return Quotas{
		Sandboxes: 1024, Commands: 1024, Calls: 4096, Connections: 1024, FileCalls: 64, FileWatches: 256,
		Descriptors: descriptorLimit() / 4 * 3, Buffers: 512 * mebibyte, Schedules: 100, ScheduledRuns: 4,
		Memory: Size(ram / 4 * 3 / mebibyte * mebibyte), Pids: tasks / 2,
		HelperMemory: Size(max(ram/8/mebibyte, 512) * mebibyte), HelperPids: tasks / 4,
	}
}

// descriptorLimit returns how many descriptors this process may have. The Go
// runtime has raised the soft limit to the hard one.
func descriptorLimit() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // It fails only for a bad resource or pointer.
	return int(min(limit.Cur, 1<<20))
}

// hostTasks returns how many processes and threads the kernel allows in all.
func hostTasks() uint32 {
	tasks := uint32(spec.MaxPids)
	for _, name := range []string{"pid_max", "threads-max"} {
		text, _ := os.ReadFile("/proc/sys/kernel/" + name)
		n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32)
		if err != nil {
			n = 32768 // the kernel's own default for pid_max
		}
		tasks = min(tasks, uint32(n))
	}
	return tasks
}

func (q Quotas) check(problems *errdefs.Problems) {
	if min(q.Sandboxes, q.Commands, q.Calls, q.Connections, q.FileCalls, q.FileWatches, q.Descriptors, q.Schedules, q.ScheduledRuns) < 1 || min(q.Memory, q.HelperMemory) < 1 || min(q.Pids, q.HelperPids) < 1 {
		problems.Addf("per_caller", "each quota must be at least 1")
	}
	if q.Buffers < minBuffers || q.Buffers > maxBuffers {
		problems.Addf("per_caller.buffers", "it must be from 8MiB to 1TiB")
	}
	spec.Limits{MemoryBytes: uint64(q.Memory), Pids: q.Pids}.Check(problems, "per_caller")
	spec.Limits{MemoryBytes: uint64(q.HelperMemory), Pids: q.HelperPids}.Check(problems, "per_caller (helpers)")
}
