package guest

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The host sees gVisor's memory as a whole, and at the limit can only kill all of it. So the guest kills
// the largest process shortly before that. It has to poll, since gVisor has no notice of its own.
const (
	// A share of the limit is left for the host's page tables. The host's own limit has room for gVisor's heap.
	kernelShare = 16
	// fastestGrowth, in bytes a second, sets how soon the next look is due.
	fastestGrowth           = 2 << 30
	soonestLook, latestLook = 2 * time.Millisecond, time.Second
)

// watchMemory runs for the guest's life, and sleeps while there is no other process.
func (g *guest) watchMemory() {
	for {
		g.spawner.awaitChildren()
		limit := g.memoryBytes.Load()
		if limit == 0 {
			time.Sleep(latestLook)
			continue
		}
		allowed := limit - limit/kernelShare
		files := g.privateFiles()
		used := files + usedMemory(allowed-min(allowed, files))
		if used > allowed {
			g.killLargest(used, files)
		}
		time.Sleep(min(max(time.Duration(float64(allowed-min(allowed, used))/fastestGrowth*float64(time.Second)), soonestLook), latestLook))
	}
}

// privateFiles returns the bytes in the host's tmpfs beneath the root, which gVisor does not count.
func (g *guest) privateFiles() uint64 {
	var root unix.Statfs_t
	if plan := &g.setup.Root; plan.Image != nil && plan.HasDisk() || unix.Statfs("/", &root) != nil {
		return 0
	}
	return (root.Blocks - root.Bfree) * uint64(root.Bsize) //nolint:gosec // It is positive.
}

// usedMemory returns the bytes in use. gVisor's quick count includes the files that it has read, whose pages
// the host takes back when it needs them. Where that count is above enough, a slower one leaves those out.
func usedMemory(enough uint64) uint64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // If it fails, nothing is killed.
	used := (info.Totalram - info.Freeram) * uint64(info.Unit)
	if used <= enough {
		return used
	}
	text, _ := os.ReadFile("/proc/meminfo")
	// In gVisor this figure includes tmpfs.
	if _, rest, ok := strings.Cut(string(text), "\nAnonPages:"); ok {
		figure, _, _ := strings.Cut(rest, "kB")
		if kib, err := strconv.ParseUint(strings.TrimSpace(figure), 10, 54); err == nil {
			return kib << 10
		}
	}
	return used
}

// killLargest kills the process that has the most memory, and waits until that is free.
func (g *guest) killLargest(used, files uint64) {
	var victim int
	var largest, total uint64
	for _, pid := range processes() {
		if fields := strings.Fields(procFile(pid, "statm")); len(fields) > 1 {
			pages, _ := strconv.ParseUint(fields[1], 10, 64)
			if total += pages; pages > largest {
				victim, largest = pid, pages
			}
		}
	}
	// Files in memory have taken it. No kill would free those, and the command that removes them must be able to run.
	if total*uint64(os.Getpagesize()) < used/8 { //nolint:gosec // It is positive.
		time.Sleep(latestLook / 10)
		return
	}
	for _, j := range g.allJobs() {
		if slices.Contains(j.group.processes(), victim) {
			j.mu.Lock()
			j.oomKills++
			j.mu.Unlock()
		}
	}
	_ = unix.Kill(victim, unix.SIGKILL) // It may be gone.
	// gVisor frees pages in the background.
	for waited := time.Duration(0); waited < latestLook; waited += 5 * soonestLook {
		time.Sleep(5 * soonestLook)
		if files+usedMemory(0)+largest*uint64(os.Getpagesize())/2 < used { //nolint:gosec // Likewise.
			return
		}
	}
}
