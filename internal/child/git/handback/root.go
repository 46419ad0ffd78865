package handback

import (
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Job is a task with the descriptors that came with it.
type Job struct {
	gitmsg.Task
	Files ipc.Files
	// Dirs and Bases are those of the gitmsg.Request.
	Dirs, Bases gitdir.Dir
}

// Noticef formats a notice about the job's repository.
func (j Job) Noticef(format string, args ...any) string {
	return gitmsg.OneLine("in " + j.Host.Worktree + ", " + fmt.Sprintf(format, args...))
}

// places are one repository's paths in the helper's root. Git sees only the objects and the refs
// of the host's repository. It sees neither the config nor the hooks, which a workload may have
// planted along with the whole repository.
type places struct {
	// scratch is the repository in which git runs, and objects the host's object directory.
	scratch, objects string
	// sandboxObjects shows git the sandbox's loose objects and packs, but not its
	// alternates or commit graph.
	sandboxObjects string
	// madeObjects holds the trees and commits that an export makes itself.
	madeObjects string
}

func placesOf(task gitmsg.Task) places {
	// A helper with several tasks has none for a clone, so the number is unique.
	number, _, _ := strings.Cut(task.Dir, "/")
	scratch := "/repositories/" + number
	return places{scratch: scratch, objects: "/objects/" + number + "/own", sandboxObjects: scratch + "/sandbox", madeObjects: scratch + "/made"}
}

func (p places) alternate(alternate ipc.FD) string {
	return fmt.Sprint(path.Dir(p.objects), "/", alternate)
}

// EnterRoot moves the process into a root with the host's system directories and the
// mounts of jobs. It is a step of the helper's confinement, and reads no repository.
func EnterRoot(user account.User, jobs []Job) error {
	plan := rootplan.Plan{
		Account:  rootplan.Account{Name: "cordon", UID: user.UID, Groups: []rootplan.Group{{Name: "cordon", GID: user.GID}}, Home: "/home/cordon"},
		Hostname: "cordon", Resolver: "127.0.0.1", PrivateBytes: maxIndexBytes * 2,
	}
	var files ipc.Files
	for _, job := range jobs {
		at := placesOf(job.Task)
		plan.Mounts = append(plan.Mounts, rootplan.Mount{Kind: rootplan.Private, Target: at.scratch, Writable: true})
		trees := map[string]ipc.FD{gitmsg.DirsPath: job.DirsMount, at.objects: job.Host.Objects, at.scratch + "/refs": job.Host.Refs}
		for _, alternate := range job.Host.Alternates {
			trees[at.alternate(alternate)] = alternate
		}
		for target, fd := range trees {
			tree := job.Files.Get(fd)
			if tree == nil {
				continue
			}
			// The kernel keeps git from following links, even ones made while it runs.
			inert := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSYMFOLLOW | unix.MOUNT_ATTR_NOEXEC}
			if err := unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &inert); err != nil {
				return os.NewSyscallError("mount_setattr", err)
			}
			plan.Mounts = append(plan.Mounts, rootplan.Mount{Kind: rootplan.Grant, Target: target, Tree: files.Add(tree)})
		}
	}
	return rootfs.BuildForHelper(plan, files)
}
