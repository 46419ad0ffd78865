package runsc

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

func isRoot(plan *rootplan.Plan) bool { return plan.Image != nil && plan.Image.Root }

func writeBundle(request *runscmsg.Request) error {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	spec := ociSpec(request, files.Max)
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool { return m.Type == "bind" && !canBind(m.Source) })
	for i, m := range spec.Mounts {
		if m.Type == "bind" {
			spec.Mounts[i].Options = append(m.Options, hostOptions(m.Source)...)
		}
	}
	text, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(runscmsg.StateDir+"/config.json", text, 0o600)
}

// hostOptions returns the options that a mount needs for the kind of filesystem that the host has at source.
func hostOptions(source string) (options []string) {
	var filesystem unix.Statfs_t
	if unix.Statfs(source, &filesystem) != nil {
		return nil
	}
	// Or a program there would start, and crash when the host refuses to map it.
	if filesystem.Flags&unix.ST_NOEXEC != 0 {
		options = append(options, "noexec")
	}
	// A write to a copy-on-write workspace parts a file from its hard links. If gVisor remembered
	// the file after its close, it would take another of those names for it, and truncate the wrong one.
	if filesystem.Type == unix.OVERLAYFS_SUPER_MAGIC && filesystem.Flags&unix.ST_RDONLY == 0 {
		options = append(options, "dcache=0")
	}
	return options
}

// canBind reports whether runsc can mount a path, which it opens to do so. One that it cannot is
// either covered by a later mount, or shows as a part of the directory above.
func canBind(source string) bool {
	info, err := os.Lstat(source)
	return err == nil && (info.IsDir() || info.Mode().IsRegular() && unix.Access(source, unix.R_OK) == nil)
}

// ociSpec depends on nothing but its arguments, since a checkpoint restores only under the spec that it was made with.
func ociSpec(request *runscmsg.Request, maxFiles uint64) *specs.Spec {
	plan, all := &request.Root, capabilities()
	spec := &specs.Spec{
		Version: specs.Version, Hostname: plan.Hostname, Root: &specs.Root{Path: rootfs}, Mounts: ociMounts(request),
		Process: &specs.Process{
			Args: []string{path.Base(request.Program)}, Env: request.Env, Cwd: "/",
			// These are gVisor's, and mean nothing to the host.
			Capabilities: &specs.LinuxCapabilities{Bounding: all, Effective: all, Permitted: all},
			Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Hard: maxFiles, Soft: maxFiles}},
		},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.NetworkNamespace, Path: "/proc/self/ns/net"}}},
	}
	if isRoot(plan) {
		return spec
	}
	// A runsc that is not uid 0 wants a user namespace in the spec. It gets a copy of ours.
	user := plan.Account.User()
	same := func(id int) specs.LinuxIDMapping {
		return specs.LinuxIDMapping{ContainerID: uint32(id), HostID: uint32(id), Size: 1} //nolint:gosec // It is an id.
	}
	spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	spec.Linux.UIDMappings, spec.Linux.GIDMappings = []specs.LinuxIDMapping{same(user.UID)}, []specs.LinuxIDMapping{same(user.GID)}
	others, _ := user.OtherGroups()
	for _, other := range others {
		spec.Linux.GIDMappings = append(spec.Linux.GIDMappings, same(other))
	}
	return spec
}

// ociMounts lists what is more than a part of the root. gVisor caches the root's files, since only it
// changes them. It checks those of a further mount at each use, since the host may have changed them.
func ociMounts(request *runscmsg.Request) []specs.Mount {
	plan := &request.Root
	own := func(kind, target string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: target, Options: append(options, "nosuid")}
	}
	mounts := []specs.Mount{
		own("proc", "/proc"), own("sysfs", "/sys", "ro"), own("tmpfs", "/dev", "mode=755"), own("devpts", "/dev/pts"),
		own("tmpfs", "/dev/shm", "mode=1777", fmt.Sprint("size=", plan.PrivateBytes)),
		own("tmpfs", rootplan.RunDir, "mode=755"),
		// Unless /tmp is listed, gVisor covers an empty one with a tmpfs, which no disk would keep. It skips an unknown type.
		own("unchanged", "/tmp"),
		bind(request.Program, false), bind(rootplan.CertificatesDir, false),
	}
	if isRoot(plan) {
		dockerd := bind(request.Program, false)
		dockerd.Destination = runscmsg.Dockerd
		mounts = append(mounts, dockerd)
	}
	for n, m := range plan.Mounts {
		holds := func(other rootplan.Mount) bool { return strings.HasPrefix(other.Target, m.Target+"/") }
		switch {
		case rootplan.IsAtOrBeneath(m.Target, runscmsg.BinDir) || rootplan.IsAtOrBeneath(m.Target, runscmsg.StateDir):
		case m.Kind == rootplan.Tmpfs && !slices.ContainsFunc(plan.Mounts, holds):
			// One of gVisor's own is faster, and a checkpoint has its files.
			var owner account.User
			if !isRoot(plan) {
				owner = plan.Account.User()
			}
			mounts = append(mounts, own("tmpfs", m.Target, "mode=755", fmt.Sprint("size=", m.Size), fmt.Sprint("uid=", owner.UID), fmt.Sprint("gid=", owner.GID)))
		case m.Kind == rootplan.Grant || m.Kind == rootplan.Tmpfs || m.Kind == rootplan.Protect:
			mounts = append(mounts, bind(m.Target, m.Writable))
		case m.Kind == rootplan.Staged:
			mounts = append(mounts, bind(rootplan.StagingPath(n), true))
		}
	}
	// A mount brings along those beneath it, so a cover stays in place. But it would hide an earlier one of this list.
	slices.SortStableFunc(mounts, func(a, b specs.Mount) int {
		return strings.Count(a.Destination, "/") - strings.Count(b.Destination, "/")
	})
	return mounts
}

// bind shows a path of init's root at the same path inside.
func bind(target string, writable bool) specs.Mount {
	source, access := rootfs+target, "ro"
	if rootplan.IsAtOrBeneath(target, rootplan.RunDir) {
		source = target // It is covered in rootfs.
	}
	if writable {
		access = "rw"
	}
	return specs.Mount{Type: "bind", Source: source, Destination: target, Options: []string{"rbind", "nosuid", access}}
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
