package cgroup

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Limits bounds a group of processes. A zero field means no limit.
type Limits struct {
	// MemoryBytes bounds memory and swap together. The kernel rounds it down to
	// whole pages.
	MemoryBytes uint64
	// Pids bounds processes and threads together, up to MaxPids.
	Pids uint32
	// CPUs bounds CPU time per unit of wall time, from MinCPUs to MaxCPUs.
	CPUs float64
}

// The range of limits that the kernel can enforce.
const (
	MaxPids = 1 << 22
	MinCPUs = 0.01
	MaxCPUs = 1 << 20
)

// cpuPeriod is the kernel's default accounting period, in microseconds.
const cpuPeriod = 100_000

// noMemoryLimit is the value from which a memory limit counts as unlimited. v1 shows no limit as
// the largest page-aligned int64, whatever the page size.
const noMemoryLimit = 1 << 62

// check refuses limits that this host would not enforce in full.
func (f features) check(l Limits) error {
	switch {
	case l.MemoryBytes >= noMemoryLimit:
		return fmt.Errorf("memory limit of %d bytes is too large", l.MemoryBytes)
	case l.Pids > MaxPids:
		return fmt.Errorf("pid limit of %d is above the kernel's maximum, %d", l.Pids, MaxPids)
	case l.CPUs != 0 && (math.IsNaN(l.CPUs) || l.CPUs < MinCPUs || l.CPUs > MaxCPUs):
		return fmt.Errorf("CPU limit of %v is outside %v to %d", l.CPUs, MinCPUs, MaxCPUs)
	case l.CPUs != 0 && !f.cpuQuota:
		return fmt.Errorf("%w: a CPU limit needs a kernel built with CONFIG_CFS_BANDWIDTH", ErrUnsupported)
	case l.MemoryBytes == 0 || f.swapAccounting:
		return nil
	}
	// Read each time, because swap can be turned on while the supervisor runs.
	swaps, err := read("/proc/swaps")
	if err != nil && !gone(err) {
		return err
	}
	return checkUnaccountedSwap(swaps)
}

// checkUnaccountedSwap refuses if /proc/swaps has a line after its heading.
func checkUnaccountedSwap(swaps string) error {
	if strings.Contains(swaps, "\n") {
		return fmt.Errorf("%w: swap is on but not accounted, so a memory limit would not hold; "+
			"boot with swapaccount=1, or turn swap off", ErrUnsupported)
	}
	return nil
}

func (g Group) swapLimitFile() string {
	if g.memoryOnV2() {
		return g.Memory + "/memory.swap.max"
	}
	return g.Memory + "/memory.memsw.limit_in_bytes"
}

// apply sets limits on a group. The limits must have passed check.
func (f features) apply(g Group, l Limits) error {
	var v2 cgroup2.Resources
	var errs []error
	if l.MemoryBytes != 0 {
		limit := int64(l.MemoryBytes) //nolint:gosec // check bounds it.
		// v2 bounds swap apart from memory, and v1 bounds their sum.
		var swap, sum *int64
		if f.swapAccounting {
			swap, sum = new(int64), &limit
		}
		if g.memoryOnV2() {
			v2.Memory = &cgroup2.Memory{Max: &limit, Swap: swap}
		} else {
			errs = append(errs, applyV1(cgroup1.NewMemory("/"), g.Memory,
				&specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &limit, Swap: sum}}))
		}
	}
	if limit := int64(l.Pids); limit != 0 {
		if g.Pids == g.Unified {
			v2.Pids = &cgroup2.Pids{Max: limit}
		} else {
			errs = append(errs, applyV1(cgroup1.NewPids("/"), g.Pids,
				&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: &limit}}))
		}
	}
	if quota := int64(math.Round(l.CPUs * cpuPeriod)); quota != 0 {
		period := uint64(cpuPeriod)
		if g.cpuOnV2() {
			v2.CPU = &cgroup2.CPU{Max: cgroup2.NewCPUMax(&quota, &period)}
		} else {
			err := applyV1(cgroup1.NewCpu("/"), g.CPU,
				&specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: &quota, Period: &period}})
			if errors.Is(err, unix.EINVAL) {
				err = fmt.Errorf("%w: cgroup v1 refuses a limit of %v CPUs, above the supervisor's own: %w", ErrUnsupported, l.CPUs, err)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(append(errs, manager(g.Unified).Update(&v2))...)
}

// manager returns the library's handle on the v2 group in dir.
func manager(dir string) *cgroup2.Manager {
	m, _ := cgroup2.Load("/", cgroup2.WithMountpoint(dir)) // It fails only for a malformed group path.
	return m
}

type v1Controller interface {
	Path(group string) string
	Create(group string, resources *specs.LinuxResources) error
}

// applyV1 writes resources to dir. The library assumes that each hierarchy is
// mounted whole under its controller's name, so it is given a relative path from there.
func applyV1(c v1Controller, dir string, resources *specs.LinuxResources) error {
	group, err := filepath.Rel(c.Path(""), dir)
	if err != nil {
		return err
	}
	return c.Create(group, resources)
}

// limits reads back what the kernel enforces on g itself.
func (f features) limits(g Group) (Limits, error) {
	memory, memoryErr := f.memoryLimit(g)
	pids, pidsErr := readLimit(g.Pids + "/pids.max")
	cpus, cpuErr := f.cpuLimit(g)
	if err := errors.Join(memoryErr, pidsErr, cpuErr); err != nil {
		return Limits{}, err
	}
	var l Limits
	l.CPUs = cpus
	// A limit of zero, set behind the supervisor's back or by rounding, must
	// not read as no limit.
	if memory < noMemoryLimit {
		l.MemoryBytes = max(memory, 1)
	}
	if pids <= MaxPids {
		l.Pids = uint32(max(pids, 1))
	}
	return l, nil
}

func (f features) memoryLimit(g Group) (uint64, error) {
	if !g.memoryOnV2() {
		if f.swapAccounting {
			return readLimit(g.swapLimitFile())
		}
		return readLimit(g.Memory + "/memory.limit_in_bytes")
	}
	memory, err := readLimit(g.Memory + "/memory.max")
	if err != nil || !f.swapAccounting {
		return memory, err
	}
	swap, err := readLimit(g.swapLimitFile())
	return memory + swap, err
}

func (f features) cpuLimit(g Group) (float64, error) {
	if !f.cpuQuota {
		return 0, nil
	}
	var quota, period string
	var err error
	if g.cpuOnV2() {
		quota, err = read(g.CPU + "/cpu.max")
		quota, period, _ = strings.Cut(quota, " ")
	} else if quota, err = read(g.CPU + "/cpu.cfs_quota_us"); err == nil {
		period, err = read(g.CPU + "/cpu.cfs_period_us")
	}
	if err != nil || quota == "max" || quota == "-1" {
		return 0, err
	}
	q, quotaErr := strconv.ParseFloat(quota, 64)
	p, periodErr := strconv.ParseFloat(period, 64)
	return q / p, pathError("parse the CPU limit of", g.CPU, errors.Join(quotaErr, periodErr))
}

// readLimit reads a number, or "max" as math.MaxInt64 so that two can be added.
func readLimit(path string) (uint64, error) {
	text, err := read(path)
	if err != nil || text == "max" {
		return math.MaxInt64, err
	}
	n, err := strconv.ParseUint(text, 10, 63)
	return n, pathError("parse", path, err)
}
