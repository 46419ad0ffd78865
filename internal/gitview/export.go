package gitview

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/gitview/gitdir"
	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/rootfs"
	"github.com/cordon/cordon/internal/spec"
)

// Places in the root of an export's helper. Git sees no more of the host's
// repository than its objects and its refs: neither its config nor its hooks,
// which a workload may have planted along with the whole repository.
const (
	scratchPath     = "/repository"
	hostObjectsPath = "/objects"
	alternatesPath  = "/alternates/"
)

// MaxListedRefs is how many refs an Arrival names.
const MaxListedRefs = 256

// Destination is the host's side of an export. All but Own and Common are
// detached mounts, which the export uses up.
type Destination struct {
	// Own and Common are the git directories. Only the helper reads them.
	Own, Common *os.File
	// Objects and Refs are writable. Reftable is too, and nil if there is none.
	Objects, Refs, Reftable *os.File
	Alternates              []*os.File
}

// Arrival is what an export did.
type Arrival struct {
	// Commits is how many the host's repository has gained.
	Commits int
	// Refs are the first of those that the host has of the sandbox, the one that
	// is checked out there first. Unlisted counts the rest.
	Refs     []Ref
	Unlisted int
	// Continues says that the first is checked out in the sandbox, and descends
	// from the host's HEAD.
	Continues bool
	// Problem says why some refs were left behind, if any were.
	Problem string
}

// Ref is a ref in the host's repository.
type Ref struct{ Name, ID string }

type exportTask struct {
	Git        string
	Root       rootfs.Plan
	Number     int
	Prefix     string
	Alternates []string
}

// FindGit returns the git that exports run: the first on the PATH that lies in
// one of the host's system directories, which are all that a helper sees.
func FindGit() (string, error) {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/bin") {
		git, err := filepath.EvalSymlinks(filepath.Join(dir, "git"))
		if err == nil && slices.ContainsFunc([]string{"/usr", "/bin", "/opt", "/nix/store", "/gnu/store"}, func(system string) bool { return spec.Within(system, git) }) {
			return git, nil
		}
	}
	return "", errors.New("the supervisor finds no git in the host's system directories")
}

// Changed returns the numbers of the repositories, of count in store, whose refs
// are not known to be the ones that they began with.
func Changed(ctx context.Context, h Helper, store Store, count int) ([]int, error) {
	r, err := run(ctx, job{Helper: h, Changed: count}, []*os.File{store.Dirs, store.Bases}, nil)
	if len(r.Changed) > count || slices.ContainsFunc(r.Changed, func(n int) bool { return n < 0 || n >= count }) {
		return nil, ipc.ErrProtocol
	}
	return r.Changed, err
}

// Export checks the new objects of repository number in store, adds them to the
// host's, and points refs beneath prefix at them.
func Export(ctx context.Context, h Helper, store Store, number int, prefix string, to Destination) (*Arrival, error) {
	git, err := FindGit()
	if err != nil {
		return nil, err
	}
	dirs, err := rootfs.Tree(store.Dirs, false)
	if err != nil {
		return nil, err
	}
	defer dirs.Close()
	task := &exportTask{Git: git, Number: number, Prefix: prefix, Root: rootfs.Plan{
		Account:  rootfs.Account{Name: "cordon", UID: h.User.UID, Groups: []rootfs.Group{{Name: "cordon", GID: h.User.GID}}, Home: "/home/cordon"},
		Hostname: "cordon", Resolver: "127.0.0.1", PrivateBytes: 256 << 20,
		Mounts: []rootfs.Mount{{Kind: rootfs.Private, Target: scratchPath, Writable: true}},
	}}
	trees := map[string]*os.File{DirsPath: dirs, hostObjectsPath: to.Objects, scratchPath + "/refs": to.Refs, scratchPath + "/reftable": to.Reftable}
	for i, tree := range to.Alternates {
		task.Alternates = append(task.Alternates, alternatesPath+strconv.Itoa(i))
		trees[task.Alternates[i]] = tree
	}
	files := []*os.File{store.Dirs, store.Bases, to.Own, to.Common}
	for target, tree := range trees {
		if tree == nil {
			continue
		}
		// The kernel keeps git from following links, even ones made while it runs.
		inert := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSYMFOLLOW | unix.MOUNT_ATTR_NOEXEC}
		if err := unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &inert); err != nil {
			return nil, os.NewSyscallError("mount_setattr", err)
		}
		task.Root.Mounts, files = append(task.Root.Mounts, rootfs.Mount{Kind: rootfs.Grant, Target: target}), append(files, tree)
	}
	r, err := run(ctx, job{Helper: h, Export: task}, files, nil)
	if err != nil {
		return nil, err
	}
	a := r.Arrival
	if a == nil || min(a.Commits, a.Unlisted) < 0 || len(a.Refs) > MaxListedRefs ||
		slices.ContainsFunc(a.Refs, func(ref Ref) bool { return !strings.HasPrefix(ref.Name, prefix) || !gitdir.IsID(ref.ID) }) {
		return nil, fmt.Errorf("%w: the git helper's answer is out of bounds", ipc.ErrProtocol)
	}
	a.Problem = clip(a.Problem)
	return a, nil
}

func (t *exportTask) enterRoot(trees []*os.File) error {
	// A helper that was started by hand would otherwise take the host's root away.
	if os.Getpid() != 1 {
		return errors.New("not in namespaces of its own")
	}
	return rootfs.Build(t.Root, trees)
}
