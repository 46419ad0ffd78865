package config

import (
	"os"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/spec"
)

const mebibyte = 1 << 20

// Quotas bound what one uid may hold at a time. docs/limits.md describes each.
type Quotas struct {
	Sandboxes   int `yaml:"sandboxes"`
	Commands    int `yaml:"commands"`
	Calls       int `yaml:"calls"`
	Connections int `yaml:"connections"`
	FileCalls   int `yaml:"file_calls"`

	Memory       Size   `yaml:"memory"`
	Pids         uint32 `yaml:"pids"`
	HelperMemory Size   `yaml:"helper_memory"`
	HelperPids   uint32 `yaml:"helper_pids"`
}

// defaultQuotas leave part of a host with ram bytes to everybody else.
func defaultQuotas(ram uint64) Quotas {
	tasks := hostTasks()
	return Quotas{
		Sandboxes: 1024, Commands: 1024, Calls: 4096, Connections: 1024, FileCalls: 64,
		Memory: Size(ram / 4 * 3 / mebibyte * mebibyte), Pids: tasks / 2,
		HelperMemory: Size(max(ram/8/mebibyte, 512) * mebibyte), HelperPids: tasks / 4,
	}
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
	if min(q.Sandboxes, q.Commands, q.Calls, q.Connections, q.FileCalls) < 1 || min(q.Memory, q.HelperMemory) < 1 || min(q.Pids, q.HelperPids) < 1 {
		problems.Addf("per_caller", "each quota must be at least 1")
	}
	spec.Limits{MemoryBytes: uint64(q.Memory), Pids: q.Pids}.Check(problems, "per_caller")
	spec.Limits{MemoryBytes: uint64(q.HelperMemory), Pids: q.HelperPids}.Check(problems, "per_caller (helpers)")
}
