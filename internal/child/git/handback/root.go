package handback

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Paths in the helper's root. Git sees only the objects and the refs of the host's
// repository. It sees neither the config nor the hooks, which a workload may have
// planted along with the whole repository.
const (
	scratchPath     = "/repository"
	hostObjectsPath = "/objects"
)

func alternatePath(alternate ipc.FD) string { return fmt.Sprint("/alternates/", alternate) }

// EnterRoot moves the process into a root with the host's system directories and the
// mounts of request.Task. It is a step of the helper's confinement, and reads no repository.
func EnterRoot(request gitmsg.Request, files ipc.Files) error {
	plan := rootplan.Plan{
		Account:  rootplan.Account{Name: "cordon", UID: request.User.UID, Groups: []rootplan.Group{{Name: "cordon", GID: request.User.GID}}, Home: "/home/cordon"},
		Hostname: "cordon", Resolver: "127.0.0.1", PrivateBytes: maxIndexBytes * 2,
		Mounts: []rootplan.Mount{{Kind: rootplan.Private, Target: scratchPath, Writable: true}},
	}
	host := request.Task.Host
	trees := map[string]ipc.FD{gitmsg.DirsPath: request.Task.DirsMount, hostObjectsPath: host.Objects, scratchPath + "/refs": host.Refs}
	for _, alternate := range host.Alternates {
		if alternate != 0 {
			trees[alternatePath(alternate)] = alternate
		}
	}
	for target, tree := range trees {
		// The kernel keeps git from following links, even ones made while it runs.
		inert := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSYMFOLLOW | unix.MOUNT_ATTR_NOEXEC}
		if err := unix.MountSetattr(int(files.Get(tree).Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &inert); err != nil {
			return os.NewSyscallError("mount_setattr", err)
		}
		plan.Mounts = append(plan.Mounts, rootplan.Mount{Kind: rootplan.Grant, Target: target, Tree: tree})
	}
	return rootfs.Build(plan, files)
}
