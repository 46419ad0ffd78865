package runsc

import (
	"encoding/json"
	"os"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

func writeBundle(kernel runscmsg.Kernel) error {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	text, err := json.Marshal(ociSpec(kernel, files.Max))
	if err != nil {
		return err
	}
	return os.WriteFile(runscmsg.StateDir+"/config.json", text, 0o644) //nolint:gosec // It has no secret, and runsc is another user.
}

// ociSpec depends on nothing but its arguments, since a checkpoint restores only under the spec that it was made with.
func ociSpec(kernel runscmsg.Kernel, maxFiles uint64) *specs.Spec {
	all := capabilities()
	spec := &specs.Spec{
		Version: specs.Version, Root: &specs.Root{Path: bootRoot}, Mounts: ociMounts(kernel),
		Process: &specs.Process{
			Args: []string{guestmsg.Role}, Env: guestmsg.Env(), Cwd: "/",
			// These are gVisor's, and mean nothing to the host.
			Capabilities: &specs.LinuxCapabilities{Bounding: all, Effective: all, Permitted: all},
			Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Hard: maxFiles, Soft: maxFiles}},
		},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.NetworkNamespace, Path: "/proc/self/ns/net"}}},
	}
	if kernel.Root {
		return spec
	}
	// A runsc that is not uid 0 wants a user namespace in the spec. It gets a copy of ours.
	same := func(id int) specs.LinuxIDMapping {
		return specs.LinuxIDMapping{ContainerID: uint32(id), HostID: uint32(id), Size: 1} //nolint:gosec // It is an id.
	}
	spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	spec.Linux.UIDMappings, spec.Linux.GIDMappings = []specs.LinuxIDMapping{same(kernel.User.UID)}, []specs.LinuxIDMapping{same(kernel.User.GID)}
	others, _ := kernel.User.OtherGroups()
	for _, other := range others {
		spec.Linux.GIDMappings = append(spec.Linux.GIDMappings, same(other))
	}
	return spec
}

// ociMounts lists the mounts that the guest takes along into the sandbox's root, and the views.
func ociMounts(kernel runscmsg.Kernel) []specs.Mount {
	own := func(kind, target string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: target, Options: append(options, "nosuid")}
	}
	bind := func(source, target string, options ...string) specs.Mount {
		return specs.Mount{Type: "bind", Source: source, Destination: target, Options: append(options, "rbind", "nosuid")}
	}
	mounts := []specs.Mount{
		own("proc", "/proc"), own("sysfs", "/sys", "ro"), own("tmpfs", "/dev", "mode=755"), own("devpts", "/dev/pts"),
		own("tmpfs", rootplan.RunDir, "mode=755"), bind(guestmsg.Binary, guestmsg.Binary, "ro"),
	}
	for view := range kernel.Views {
		options := []string{"rw", "rslave"}
		// A write to a copy-on-write workspace parts a file from its hard links. If gVisor remembered
		// the file after its close, it would take another of those names for it, and truncate the wrong one.
		if view == 0 && kernel.CopyOnWrite {
			options = append(options, "dcache=0")
		}
		mounts = append(mounts, bind(runscmsg.ViewDir(view), runscmsg.ViewDir(view), options...))
	}
	return mounts
}

func capabilities() (names []string) {
	for name := range strings.FieldsSeq(`CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
		NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
		SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
		WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE`) {
		names = append(names, "CAP_"+name)
	}
	return names
}
