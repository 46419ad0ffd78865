package seccomp

import (
	"encoding/binary"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A probe is an action that succeeds for root when there is no filter.
type probe struct {
	under stack
	want  unix.Errno
	try   func() error
}

func calling(nr uintptr, values ...any) func() error {
	return func() error { return sys(nr, values...) }
}

// withFile gives the action a file named f.
func withFile(try func(fd int) error) func() error {
	return func() error {
		fd, err := unix.Open("f", unix.O_CREAT|unix.O_RDWR, 0o600)
		if err != nil {
			return err
		}
		return try(fd)
	}
}

func callingOnFile(nr uintptr, values ...any) func() error {
	return withFile(func(int) error { return sys(nr, values...) })
}

// forking uses clone, or clone3 if the flags have CLONE_NEWTIME.
func forking(flags uintptr) func() error {
	return func() error {
		path, err := exec.LookPath("true")
		if err != nil {
			return err
		}
		_, err = syscall.ForkExec(path, []string{path}, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Cloneflags: flags}})
		return err
	}
}

func terminalRequest(request int, value []byte) func() error {
	return func() error {
		fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY, 0)
		if err != nil {
			return err
		}
		return sys(unix.SYS_IOCTL, fd, request, value)
	}
}

// record returns a zeroed kernel structure that starts with the given words.
func record(size int, words ...uint32) []byte {
	b := make([]byte, size)
	for i, w := range words {
		binary.NativeEndian.PutUint32(b[4*i:], w)
	}
	return b
}

func joinOwnNamespace() error {
	fd, err := unix.Open("/proc/self/ns/net", unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	return unix.Setns(fd, unix.CLONE_NEWNET)
}

func reopenByHandle(fd int) error {
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	if err != nil {
		return err
	}
	_, err = unix.OpenByHandleAt(fd, handle, unix.O_RDONLY)
	return err
}

func probes() map[string]probe {
	const cwd, creat = unix.AT_FDCWD, unix.O_CREAT | unix.O_WRONLY
	socket := func(family, typ, protocol int) func() error { return calling(unix.SYS_SOCKET, family, typ, protocol) }
	all := map[string]probe{
		"clone a user namespace":    {asWorkload, unix.EPERM, forking(unix.CLONE_NEWUSER)},
		"clone a network namespace": {asWorkload, unix.EPERM, forking(unix.CLONE_NEWNET)},
		"clone3":                    {asWorkload, unix.ENOSYS, forking(unix.CLONE_NEWTIME)},
		"clone3 as init":            {asInit, 0, forking(unix.CLONE_NEWTIME)},
		"fork":                      {asWorkload, 0, forking(0)},
		"unshare a namespace":       {asWorkload, unix.EPERM, calling(unix.SYS_UNSHARE, unix.CLONE_NEWUTS)},
		"unshare the directory":     {asWorkload, 0, calling(unix.SYS_UNSHARE, unix.CLONE_FS)},
		"setns":                     {asWorkload, unix.EPERM, joinOwnNamespace},
		"mount":                     {asWorkload, unix.EPERM, calling(unix.SYS_MOUNT, "none", ".", "tmpfs")},
		"umount":                    {asWorkload, unix.EPERM, calling(unix.SYS_UMOUNT2, "/proc", unix.MNT_DETACH)},
		"fsopen":                    {asWorkload, unix.EPERM, calling(unix.SYS_FSOPEN, "tmpfs")},
		"open_tree":                 {asWorkload, unix.EPERM, calling(unix.SYS_OPEN_TREE, cwd, ".", unix.OPEN_TREE_CLONE)},
		"chroot":                    {asWorkload, unix.EPERM, calling(unix.SYS_CHROOT, ".")},
		"open_by_handle_at":         {asWorkload, unix.EPERM, withFile(reopenByHandle)},

		"add_key":     {asWorkload, unix.EPERM, calling(unix.SYS_ADD_KEY, "user", "k", "v", 1, unix.KEY_SPEC_THREAD_KEYRING)},
		"keyctl":      {asWorkload, unix.EPERM, calling(unix.SYS_KEYCTL, unix.KEYCTL_GET_KEYRING_ID, unix.KEY_SPEC_THREAD_KEYRING, 1)},
		"bpf":         {asWorkload, unix.EPERM, calling(unix.SYS_BPF, unix.BPF_MAP_CREATE, record(16, unix.BPF_MAP_TYPE_ARRAY, 4, 4, 1), 16)},
		"io_uring":    {asWorkload, unix.EPERM, calling(unix.SYS_IO_URING_SETUP, 1, record(120))},
		"userfaultfd": {asWorkload, unix.EPERM, calling(unix.SYS_USERFAULTFD)},
		"perf":        {asWorkload, unix.EPERM, calling(unix.SYS_PERF_EVENT_OPEN, record(64, unix.PERF_TYPE_SOFTWARE, 64), 0, -1, -1)},

		"TIOCSTI":                 {asWorkload, unix.EPERM, terminalRequest(unix.TIOCSTI, []byte("x"))},
		"TIOCSTI with a high bit": {asWorkload, unix.EPERM, terminalRequest(unix.TIOCSTI|high, []byte("x"))},
		"TIOCSETD":                {asWorkload, unix.EPERM, terminalRequest(unix.TIOCSETD, record(4))},
		"TIOCGWINSZ":              {asWorkload, 0, terminalRequest(unix.TIOCGWINSZ, record(8))},

		"fchmod setuid":    {asWorkload, unix.EPERM, withFile(func(fd int) error { return unix.Fchmod(fd, 0o4700) })},
		"fchmodat setgid":  {asWorkload, unix.EPERM, callingOnFile(unix.SYS_FCHMODAT, cwd, "f", 0o2700)},
		"fchmodat plain":   {asWorkload, 0, callingOnFile(unix.SYS_FCHMODAT, cwd, "f", 0o1777)},
		"fchmodat2 setuid": {asWorkload, unix.EPERM, callingOnFile(unix.SYS_FCHMODAT2, cwd, "f", 0o4700)},
		"openat setuid":    {asWorkload, unix.EPERM, calling(unix.SYS_OPENAT, cwd, "f", creat, 0o4700)},
		"O_TMPFILE setuid": {asWorkload, unix.EPERM, calling(unix.SYS_OPENAT, cwd, ".", unix.O_TMPFILE|unix.O_RDWR, 0o4700)},
		"mknodat setuid":   {asWorkload, unix.EPERM, calling(unix.SYS_MKNODAT, cwd, "f", unix.S_IFREG|0o4700)},
		"mkdirat set-id":   {asWorkload, 0, calling(unix.SYS_MKDIRAT, cwd, "d", 0o6700)},
		"openat2":          {asWorkload, unix.ENOSYS, calling(unix.SYS_OPENAT2, cwd, "f", record(24, creat, 0, 0o4700), 24)},

		"AF_VSOCK":          {asWorkload, unix.EAFNOSUPPORT, socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0)},
		"AF_PACKET":         {asWorkload, unix.EAFNOSUPPORT, socket(unix.AF_PACKET, unix.SOCK_RAW, 0)},
		"SOCK_PACKET":       {asWorkload, unix.EPROTONOSUPPORT, socket(unix.AF_INET, unix.SOCK_PACKET, 0)},
		"SOCK_RAW":          {asWorkload, unix.EPERM, socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP)},
		"MPTCP":             {asWorkload, unix.EPROTONOSUPPORT, socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP)},
		"NETLINK_NETFILTER": {asWorkload, unix.EPROTONOSUPPORT, socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER)},
		"NETLINK_SOCK_DIAG": {asWorkload, 0, socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_SOCK_DIAG)},

		"nested seccomp":  {asWorkload, 0, func() error { return install(asGateway) }},
		"nested Landlock": {asWorkload, 0, restrictWithLandlock},

		"gateway fork":       {asGateway, unix.EPERM, forking(0)},
		"gateway exec":       {asGateway, unix.ENOSYS, func() error { return unix.Exec("/bin/true", []string{"true"}, nil) }},
		"gateway AF_UNIX":    {asGateway, unix.EAFNOSUPPORT, socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)},
		"gateway socketpair": {asGateway, unix.ENOSYS, calling(unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_DGRAM, 0, record(8))},
		"gateway write":      {asGateway, unix.EPERM, func() error { return os.WriteFile("f", nil, 0o600) }},
		"gateway kill":       {asGateway, unix.ENOSYS, func() error { return unix.Kill(os.Getpid(), 0) }},
		"gateway dumpable":   {asGateway, unix.EPERM, calling(unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 1)},
		"gateway new code":   {asGateway, unix.EPERM, calling(unix.SYS_MMAP, 0, 1, unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANON, -1)},
	}
	maps.Copy(all, archProbes())
	return all
}

func restrictWithLandlock() error {
	attr := uint64(unix.LANDLOCK_ACCESS_FS_MAKE_FIFO) // the first field of struct landlock_ruleset_attr
	fd, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr), 0)
	if errno != 0 {
		return errno
	}
	return sys(unix.SYS_LANDLOCK_RESTRICT_SELF, int(fd))
}

func TestKernelEnforcesTheFilters(t *testing.T) {
	for name, p := range probes() {
		t.Run(name, func(t *testing.T) {
			control := output(t, child(t, unfiltered, "probe", name))
			if control != "" && !optionalInKernel(name) {
				t.Fatalf("fails with %s even without a filter", control)
			}
			want := unix.ErrnoName(p.want)
			if p.want == 0 {
				want = control
			}
			if got := output(t, child(t, p.under, "probe", name)); got != want {
				t.Errorf("got errno %q, want %q", got, want)
			}
			if control != "" {
				t.Logf("this machine does not offer it anyway: %s", control)
			}
		})
	}
}

// optionalInKernel reports whether a probe needs a feature that a supported
// kernel, or the filesystem of the test's directory, may lack or have turned off.
func optionalInKernel(probe string) bool {
	switch probe {
	case "AF_VSOCK", "MPTCP", "bpf", "fchmodat2 setuid", "io_uring", "nested Landlock",
		"O_TMPFILE setuid", "open_by_handle_at", "perf", "userfaultfd":
		return true
	}
	return false
}

func TestKernelDropsSetIDBitsFromMkdir(t *testing.T) {
	cmd := child(t, asWorkload, "probe", "mkdirat set-id")
	if errno := output(t, cmd); errno != "" {
		t.Fatalf("mkdirat: %s", errno)
	}
	info, err := os.Stat(filepath.Join(cmd.Dir, "d"))
	if err != nil {
		t.Fatal(err)
	}
	if info.Mode()&(os.ModeSetuid|os.ModeSetgid) != 0 {
		t.Errorf("the directory has mode %v", info.Mode())
	}
}
