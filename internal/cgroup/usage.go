package cgroup

import (
	"errors"
	"strings"
	"time"
)

// Usage is what a group of processes has used, as the kernel counts it.
type Usage struct {
	UserCPU, SystemCPU time.Duration
	// PeakMemoryBytes and MemoryBytes count resident memory, with the page
	// cache and kernel memory charged to the group. The peak can pass the limit,
	// which the kernel waives for a process that it has begun to kill.
	PeakMemoryBytes, MemoryBytes uint64
	// PageCacheBytes is the part of MemoryBytes that caches files. Only a sandbox has it.
	PageCacheBytes uint64 `json:",omitempty"`
	// Pids is the present number of processes and threads.
	Pids uint64
	// OOMKills counts processes ended for lack of memory, the group's or the host's.
	OOMKills uint64
}

// timeAndMemory reads a group's Usage, without Pids and OOMKills. The v2 tree has cpu.stat
// even without the cpu controller.
func (g Group) timeAndMemory() (Usage, error) {
	stat, err := read(g.Unified + "/cpu.stat")
	if err != nil {
		return Usage{}, err
	}
	peakFile, currentFile := "/memory.max_usage_in_bytes", "/memory.usage_in_bytes"
	if g.memoryOnV2() {
		peakFile, currentFile = "/memory.peak", "/memory.current"
	}
	user, userErr := parseKey(stat, "user_usec")
	system, systemErr := parseKey(stat, "system_usec")
	current, currentErr := readUint(g.Memory + currentFile)
	peak, peakErr := readUint(g.Memory + peakFile)
	return Usage{
		UserCPU:         time.Duration(user) * time.Microsecond,   //nolint:gosec // Overflows after 292 years.
		SystemCPU:       time.Duration(system) * time.Microsecond, //nolint:gosec // Likewise.
		PeakMemoryBytes: peak,
		MemoryBytes:     current,
	}, errors.Join(userErr, systemErr, currentErr, peakErr)
}

func (g Group) oomKills() (uint64, error) {
	if g.memoryOnV2() {
		return readKey(g.Memory+"/memory.events", "oom_kill")
	}
	return readKey(g.Memory+"/memory.oom_control", "oom_kill")
}

// Usage returns what the command and its descendants have used. Call it before
// Release.
func (l *Leaf) Usage() (Usage, error) {
	u, err := l.group.timeAndMemory()
	if err != nil {
		return Usage{}, err
	}
	if u.OOMKills, err = l.group.oomKills(); err != nil {
		return Usage{}, err
	}
	// A leaf has no pids controller to ask: see PidLimitHits.
	threads, err := read(l.group.Unified + "/cgroup.threads")
	if err != nil {
		return Usage{}, err
	}
	for range strings.FieldsSeq(threads) {
		u.Pids++
	}
	return u, nil
}

// Usage returns what all the sandbox's commands have used, past ones included,
// and nothing of init or the gateway.
func (s *Sandbox) Usage() (Usage, error) {
	u, err := s.work.timeAndMemory()
	if err != nil {
		return Usage{}, err
	}
	if u.Pids, err = readUint(s.work.Pids + "/pids.current"); err != nil {
		return Usage{}, err
	}
	if u.OOMKills, err = s.oomKills(); err != nil {
		return Usage{}, err
	}
	u.PageCacheBytes, err = s.work.pageCache()
	return u, err
}

// pageCache leaves out the files of a tmpfs, which the kernel cannot drop.
func (g Group) pageCache() (uint64, error) {
	stat, err := read(g.Memory + "/memory.stat")
	cacheKey, sharedKey := "total_cache", "total_shmem"
	if g.memoryOnV2() {
		cacheKey, sharedKey = "file", "shmem"
	}
	cache, cacheErr := parseKey(stat, cacheKey)
	shared, sharedErr := parseKey(stat, sharedKey)
	return cache - min(cache, shared), errors.Join(err, cacheErr, sharedErr)
}

func (s *Sandbox) oomKills() (uint64, error) {
	if !s.localOOMKills {
		return s.work.oomKills()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	total := s.pastOOMKills
	for leaf := range s.leaves {
		n, err := leaf.group.oomKills()
		if err != nil {
			return 0, err
		}
		total += n
	}
	return total, nil
}

// PidLimitHits returns how many forks the pid limit has refused so far.
//
// Some kernels count a refusal in the forking process's pids group, and others in the group whose
// limit was reached. Leaves have no pids controller, so in both cases the count is in the sandbox's
// work group, and survives when a leaf is removed.
func (s *Sandbox) PidLimitHits() (uint64, error) {
	return readKey(s.work.Pids+"/pids.events", "max")
}

// Usage returns the time and memory of all the instance's sandboxes, with their
// inits and gateways. The time includes sandboxes that have gone.
func (r *Root) Usage() (Usage, error) { return r.group.timeAndMemory() }

// ReachedPidLimit reports whether the commands have ever had as many processes as the sandbox's own
// limit allows. It also returns true if there is no limit or the peak cannot be read.
func (s *Sandbox) ReachedPidLimit() bool {
	peak, peakErr := readUint(s.work.Pids + "/pids.peak")
	limit, limitErr := readUint(s.work.Pids + "/pids.max")
	return peakErr != nil || limitErr != nil || peak >= limit
}
