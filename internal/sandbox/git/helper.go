package git

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const maxReplyBytes = 1 << 20

var errBadReply = fmt.Errorf("%w: the git helper's answer is out of bounds", ipc.ErrProtocol)

// helper holds what every request to the git helper for one sandbox needs.
type helper struct {
	host *Host
	// dirs and bases are sent as gitmsg.Request.Dirs and Bases. Both may be nil.
	dirs, bases *os.File
}

// beginHelper starts a helper in the cgroup that place provides. One that is to get tasks needs namespaces of its own.
func beginHelper(place reexec.Placer, forTasks bool) *reexec.Begun {
	options := reexec.Options{Env: []string{"GOMAXPROCS=1"}, Limits: ipc.Limits{Bytes: maxReplyBytes}}
	if forTasks {
		options.Cloneflags = unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	}
	return reexec.Helper{Role: gitmsg.Role, Options: options, Place: place}.Begin()
}

// openWorkFiles opens dirs/ and bases/ in a sandbox's directory.
func (h *Host) openWorkFiles(dir string) (dirs, bases *os.File, err error) {
	err = h.Disks.With(dir, func(files string) (err error) {
		if dirs, err = os.Open(files + "/dirs"); err != nil {
			return err
		}
		if bases, err = os.Open(files + "/bases"); err != nil {
			_ = dirs.Close()
		}
		return err
	})
	return dirs, bases, err
}

// exchange sends a message to a helper, and passes each reply that is no error to handle.
func exchange(ctx context.Context, child *reexec.Begun, message any, files ipc.Files, handle func(*gitmsg.Reply, reexec.Send) (done bool, err error)) error {
	return reexec.Exchange(ctx, child, message, files, func(reply *gitmsg.Reply, send reexec.Send) (bool, error) {
		if reply.Error != "" {
			return true, errors.New(gitmsg.OneLine(reply.Error))
		}
		return handle(reply, send)
	})
}

// ask sends a message to a helper, and returns its one reply.
func ask(ctx context.Context, child *reexec.Begun, message any) (answer gitmsg.Reply, err error) {
	err = exchange(ctx, child, message, nil, func(reply *gitmsg.Reply, _ reexec.Send) (bool, error) {
		answer = *reply
		return true, nil
	})
	return answer, err
}

// converse is exchange for a helper's first message.
func (h helper) converse(ctx context.Context, child *reexec.Begun, request gitmsg.Request, files ipc.Files, handle func(*gitmsg.Reply, reexec.Send) (done bool, err error)) error {
	request.Filter, request.CommandFilter = h.host.Filter, h.host.CommandFilter
	request.Dirs, request.Bases = files.Add(h.dirs), files.Add(h.bases)
	return exchange(ctx, child, request, files, handle)
}

// call sends a helper its request, and returns the answer. open answers the helper's requests for paths.
func (h helper) call(ctx context.Context, child *reexec.Begun, request gitmsg.Request, files ipc.Files, open func(gitmsg.Open, reexec.Send) error) (last gitmsg.Reply, err error) {
	err = h.converse(ctx, child, request, files, func(reply *gitmsg.Reply, send reexec.Send) (bool, error) {
		switch {
		case reply.Open.Path == "":
			last = *reply
			return true, nil
		case open == nil:
			return true, errBadReply
		}
		return false, open(reply.Open, send)
	})
	return last, err
}

// findGit returns the git that tasks run: the first on the PATH that lies in one of the
// host's system directories, which are all that the helper sees.
func findGit() (string, error) {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/bin") {
		git, err := filepath.EvalSymlinks(filepath.Join(dir, "git"))
		if err == nil && slices.ContainsFunc([]string{"/usr", "/bin", "/opt", "/nix/store", "/gnu/store"}, func(system string) bool { return spec.Within(system, git) }) {
			return git, nil
		}
	}
	return "", errors.New("the supervisor finds no git in the host's system directories")
}

// mount returns a detached mount of a host directory, as uid is to see it.
func (h *Host) mount(dir *os.File, writable bool, uid int) (*os.File, error) {
	tree, err := detached.Tree(dir, writable)
	if err != nil || uid != account.WorkloadID {
		return tree, err
	}
	// Without the mapping, a read-only mount still shows what any user may read.
	if err := h.MapRoot(tree); err != nil && writable {
		return nil, errors.Join(fmt.Errorf("%s cannot be id-mapped: %w", dir.Name(), err), tree.Close())
	}
	return tree, nil
}

// mountGitDirs returns a detached mount of dirs/name in a sandbox's directory.
func (h *Host) mountGitDirs(dir, name string, writable bool) (*os.File, error) {
	return h.Disks.Tree(dir, "dirs/"+name, func(source *os.File) (*os.File, error) { return detached.Tree(source, writable) })
}
