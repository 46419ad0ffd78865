package doctor

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/user"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/osthread"
)

const unconfined = "in a container, use no seccomp or AppArmor profile"

// Host tries the kernel's features one at a time, so that a failure names the one
// that is missing. It needs root, but no supervisor.
func Host() []Check {
	return try([]feature{
		{"kernel", checkKernel, "use Linux 6.1 or newer"},
		{"reserved ids", checkReservedIDs, "give that account another id"},
		{"capabilities", checkCapabilities, "start the supervisor as root, and add these to its container or its unit's CapabilityBoundingSet"},
		{"namespaces", tryNamespaces, "the supervisor needs CAP_SYS_ADMIN, and the sysctls user.max_*_namespaces above 0; " + unconfined},
		{"user namespaces", tryUserNamespace, "only " + rootUser.Text + ", and workloads that write root's files, need them; set the sysctl user.max_user_namespaces above 0"},
		{"clone3", tryClone3, unconfined},
		{"seccomp", trySeccomp, "use a kernel with CONFIG_SECCOMP_FILTER"},
		{"overlayfs", tryOverlay, "run `modprobe overlay` on the host; the supervisor also needs CAP_SYS_ADMIN"},
		{"veth", tryVeth, needsModules("veth")},
		{"nftables", tryRule("a table, a chain and a rule"), needsModules("nf_tables")},
		{"tproxy", tryRule("a rule that diverts connections", tproxyRule()...), needsModules("nft_tproxy")},
		{"reject", tryRule("a rule that refuses at once", rejectRule()...), needsModules("nft_reject_inet")},
		{"packet log", tryRule("a rule that reports packets", logRule()...), needsModules("nft_limit nft_log nfnetlink_log")},
		{"CA bundle", checkBundle, certificatesRemedy},
	})
}

func needsModules(names string) string {
	return "run `modprobe -a " + names + "` on the host; the supervisor also needs CAP_NET_ADMIN"
}

// Kernel returns the kernel's release.
func Kernel() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

func checkKernel() (string, error) {
	var major, minor int
	if _, err := fmt.Sscanf(Kernel(), "%d.%d", &major, &minor); err != nil || major < 6 || major == 6 && minor < 1 {
		return "", fmt.Errorf("this is Linux %s", Kernel())
	}
	return "Linux " + Kernel(), nil
}

func checkReservedIDs() (string, error) {
	for _, id := range []int{account.InitID, account.WorkloadID} {
		if u, err := user.LookupId(fmt.Sprint(id)); err == nil {
			return "", fmt.Errorf("the account %q has uid %d, which sandboxes use", u.Username, id)
		}
	}
	return fmt.Sprintf("no account has uid %d or %d", account.InitID, account.WorkloadID), nil
}

// checkCapabilities lists missing capabilities. Trial launches would not find them all: a supervisor that
// lacks one may fail only at some feature's first use, or hang.
func checkCapabilities() (string, error) {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return "", os.NewSyscallError("capget", err)
	}
	needed := map[string]uint{
		"CAP_CHOWN": unix.CAP_CHOWN, "CAP_DAC_OVERRIDE": unix.CAP_DAC_OVERRIDE, "CAP_FOWNER": unix.CAP_FOWNER, "CAP_KILL": unix.CAP_KILL,
		"CAP_NET_ADMIN": unix.CAP_NET_ADMIN, "CAP_NET_BIND_SERVICE": unix.CAP_NET_BIND_SERVICE,
		"CAP_SETFCAP": unix.CAP_SETFCAP, "CAP_SETGID": unix.CAP_SETGID, "CAP_SETPCAP": unix.CAP_SETPCAP, "CAP_SETUID": unix.CAP_SETUID,
		"CAP_SYS_ADMIN": unix.CAP_SYS_ADMIN, "CAP_SYS_CHROOT": unix.CAP_SYS_CHROOT, "CAP_SYS_PTRACE": unix.CAP_SYS_PTRACE,
	}
	var missing []string
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		if sets[0].Effective&(1<<needed[name]) == 0 {
			missing = append(missing, name)
		}
	}
	if len(missing) > 0 {
		return "", fmt.Errorf("the supervisor lacks %s", strings.Join(missing, ", "))
	}
	if !netns.CanOpenRaw() {
		return fmt.Sprintf("the supervisor has the %d that it needs, but without CAP_NET_RAW a closed port of an allowed host seems open", len(needed)), nil
	}
	return fmt.Sprintf("the supervisor has all %d that it uses", len(needed)+1), nil
}

func tryNamespaces() (string, error) {
	return "made one each for mounts, the network, IPC, the host name and pids", osthread.Do(func() error {
		for _, kind := range []struct {
			name string
			flag int
		}{
			{"mnt", unix.CLONE_NEWNS}, {"net", unix.CLONE_NEWNET}, {"ipc", unix.CLONE_NEWIPC},
			{"uts", unix.CLONE_NEWUTS}, {"pid", unix.CLONE_NEWPID},
		} {
			if err := unix.Unshare(kind.flag); err != nil {
				return fmt.Errorf("make a %s namespace: %w", kind.name, err)
			}
		}
		return nil
	})
}

func tryUserNamespace() (string, error) {
	namespace, err := idmap.RootAs(account.WorkloadID)
	if err != nil {
		return "", err
	}
	return "made one, and mapped its ids", namespace.Close()
}

// tryClone3 calls clone3 with no arguments. The kernel answers EINVAL, and a filter something else.
func tryClone3() (string, error) {
	if _, _, errno := unix.Syscall(unix.SYS_CLONE3, 0, 0, 0); !errors.Is(errno, unix.EINVAL) {
		return "", fmt.Errorf("a filter keeps clone3 from the supervisor: %w", errno)
	}
	return "reaches the kernel", nil
}

func trySeccomp() (string, error) {
	action := uint32(unix.SECCOMP_RET_KILL_PROCESS)
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_GET_ACTION_AVAIL, 0, uintptr(unsafe.Pointer(&action))); errno != 0 {
		return "", os.NewSyscallError("seccomp", errno)
	}
	return "filters are available", nil
}

func tryOverlay() (string, error) {
	fd, err := unix.Fsopen("overlay", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return "", os.NewSyscallError("fsopen overlay", err)
	}
	return "the file system can be opened", unix.Close(fd)
}
