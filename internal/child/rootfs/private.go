package rootfs

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

// Without an image, the layers hold only the private directories. Each has a name of its own at
// the top of the overlay, and is bound to its place. No workload ever sees that top.

// homeName is the home's name there, so that a snapshot serves a user whose home has another path.
const homeName = "home"

// flatName returns the name, at the top of the overlay, of the private directory at target.
func flatName(target string) string {
	return strings.NewReplacer("%", "%25", "/", "%2F").Replace(target)
}

// makePrivateDirs makes in dir, for each of the plan's mounts of the given kinds, a directory of the workload's.
func makePrivateDirs(dir string, plan rootplan.Plan, kinds ...rootplan.Kind) (err error) {
	for _, m := range plan.Mounts {
		for _, kind := range kinds {
			if name := dir + "/" + flatName(m.Target); m.Kind == kind {
				err = errors.Join(err, os.Mkdir(name, 0o755), os.Chown(name, plan.Account.UID, plan.Account.Groups[0].GID))
			}
		}
	}
	return err
}

// bindStaged makes the directories in dir hold the files of the plan's Staged mounts, in the root at root.
func bindStaged(dir, root string, plan rootplan.Plan) error {
	for i, m := range plan.Mounts {
		if m.Kind != rootplan.Staged {
			continue
		}
		source, store := dir+"/"+flatName(m.Target), root+rootplan.StagingPath(i)
		if err := errors.Join(ensureDir(source), os.MkdirAll(store, 0o700)); err != nil {
			return err
		}
		if err := bind(source, store, 0); err != nil {
			return err
		}
	}
	return nil
}

// mountPrivate puts the home, /tmp and /var/tmp on a plan's layers. It returns a detached mount
// for each Private directory, at its index in Plan.Mounts.
func mountPrivate(plan rootplan.Plan, files ipc.Files) (trees []*os.File, err error) {
	const dir, merged = rootplan.RunDir + "/layers", "merged"
	// As a mount, the directory takes the layers' mounts with it when it is detached.
	if err := errors.Join(os.Mkdir(dir, 0o700), bind(dir, dir, 0)); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.Chdir("/"), unix.Unmount(dir, unix.MNT_DETACH)) }()
	layers, err := newStack(dir, plan, files)
	if err != nil {
		return nil, err
	}
	home, top := plan.Account, merged
	home.Home = "/" + homeName
	places := map[string]string{homeName: plan.Account.Home}
	for _, shared := range []string{"/tmp", "/var/tmp"} {
		places[flatName(shared)], err = shared, errors.Join(err, os.Mkdir(skeletonDir+"/"+flatName(shared), sharedMode))
	}
	err = errors.Join(err, makeHome(skeletonDir, home), makePrivateDirs(skeletonDir, plan, rootplan.Private, rootplan.Staged), os.Mkdir(merged, 0o700))
	// An overlay slows work on many files by a third or more, so a disk with nothing beneath it is used as it is.
	if err == nil && len(plan.Layers)+len(plan.Snapshots) > 0 {
		err = layers.mount(merged, unix.MS_NOSUID|unix.MS_NODEV)
	} else if err == nil {
		top = layers.top + rootplan.UpperDir
		if err = copyDirs(skeletonDir, top); err == nil {
			err = addHomeFiles(top+"/"+homeName, plan)
		}
	}
	for name, place := range places {
		if err == nil {
			err = bind(top+"/"+name, place, 0)
		}
	}
	if err == nil {
		err = bindStaged(top, "", plan)
	}
	trees = make([]*os.File, len(plan.Mounts))
	for i, m := range plan.Mounts {
		if m.Kind == rootplan.Private && err == nil {
			trees[i], err = mounts.Clone(unix.AT_FDCWD, top+"/"+flatName(m.Target), 0)
		}
	}
	return trees, err
}

// copyDirs makes in to, empty, each directory of from that it lacks.
func copyDirs(from, to string) error {
	entries, err := os.ReadDir(from)
	for _, entry := range entries {
		// It gets its name last, so that a crash cannot leave it root's.
		name, fresh := to+"/"+entry.Name(), to+"/new"
		var stat unix.Stat_t
		if unix.Lstat(name, &stat) != nil && err == nil {
			err = errors.Join(unix.Lstat(from+"/"+entry.Name(), &stat), ensureDir(fresh),
				os.Chown(fresh, int(stat.Uid), int(stat.Gid)), unix.Chmod(fresh, stat.Mode&^unix.S_IFMT), os.Rename(fresh, name))
		}
	}
	return err
}
