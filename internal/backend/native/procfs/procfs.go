// Package procfs reads what the kernel says about a process's confinement.
// It runs in the supervisor, and needs CAP_SYS_PTRACE to look at a sandbox.
package procfs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/cordon/cordon/internal/model/trustmsg"
)

// Status is the part of a process's status file that bears on its privileges.
type Status struct {
	// UID and GID are the effective ids.
	UID, GID uint32
	Groups   []uint32
	// Capabilities is the union of the five sets.
	Capabilities uint64
	NoNewPrivs   bool
	// SeccompFilters counts inherited filters too.
	SeccompFilters uint64
}

// ReadStatus reads the status of the process whose /proc directory is dir.
func ReadStatus(dir string) (Status, error) {
	text, err := os.ReadFile(dir + "/status")
	if err != nil {
		return Status{}, err
	}
	fields := map[string][]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.Fields(value)
	}
	var errs []error
	number := func(key string, index, base int) uint64 {
		if index >= len(fields[key]) {
			errs = append(errs, fmt.Errorf("%s/status has no %s", dir, key))
			return 0
		}
		n, err := strconv.ParseUint(fields[key][index], base, 64)
		errs = append(errs, err)
		return n
	}
	status := Status{
		UID:            uint32(number("Uid", 1, 10)),
		GID:            uint32(number("Gid", 1, 10)),
		NoNewPrivs:     number("NoNewPrivs", 0, 10) == 1,
		SeccompFilters: number("Seccomp_filters", 0, 10),
	}
	for i := range fields["Groups"] {
		status.Groups = append(status.Groups, uint32(number("Groups", i, 10)))
	}
	for _, set := range []string{"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"} {
		status.Capabilities |= number(set, 0, 16)
	}
	return status, errors.Join(errs...)
}

// UserNamespace describes a process that is in a user namespace of its own.
type UserNamespace struct {
	Status
	// UIDMap and GIDMap are the numbers in uid_map and gid_map, with one space between them.
	UIDMap, GIDMap string
	SetGroups      bool
}

// ReadUserNamespace reads the status and the id maps of the process whose /proc directory is dir.
func ReadUserNamespace(dir string) (UserNamespace, error) {
	status, err := ReadStatus(dir)
	read := func(name string) string {
		text, readErr := os.ReadFile(dir + "/" + name)
		err = errors.Join(err, readErr)
		return strings.Join(strings.Fields(string(text)), " ")
	}
	ns := UserNamespace{Status: status, UIDMap: read("uid_map"), GIDMap: read("gid_map"), SetGroups: read("setgroups") != "deny"}
	return ns, err
}

// OwnNamespaces returns the kinds of namespace, of those asked about, that the
// process in dir does not share with this one.
func OwnNamespaces(dir string, kinds []string) ([]string, error) {
	var own []string
	for _, kind := range kinds {
		theirs, theirsErr := os.Stat(dir + "/ns/" + kind)
		ours, oursErr := os.Stat("/proc/self/ns/" + kind)
		if err := errors.Join(theirsErr, oursErr); err != nil {
			return nil, err
		}
		if !os.SameFile(theirs, ours) {
			own = append(own, kind)
		}
	}
	return own, nil
}

// Mount is one entry of a process's mount table.
type Mount struct {
	Target     string
	Filesystem string
	Writable   bool
	// Trust says that the mount is a read-only part of trustmsg.Dir.
	Trust bool
}

// ReadMounts returns the mounts that the process in dir sees.
func ReadMounts(dir string) ([]Mount, error) {
	file, err := os.Open(dir + "/mountinfo")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	entries, err := mountinfo.GetMountsFromReader(file, nil)
	if err != nil {
		return nil, err
	}
	mounts := make([]Mount, len(entries))
	for i, e := range entries {
		mounts[i] = Mount{Target: e.Mountpoint, Filesystem: e.FSType, Writable: slices.Contains(strings.Split(e.Options, ","), "rw")}
		mounts[i].Trust = e.FSType == "tmpfs" && e.Source == trustmsg.MountSource && !mounts[i].Writable
	}
	return mounts, nil
}
