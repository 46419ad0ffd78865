package unattended

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// hostPaths returns, by field, each host path that a run opens. sp is normalized.
func hostPaths(sp *spec.Spec, job Job) map[string]string {
	paths := map[string]string{}
	for _, g := range sp.Grants() {
		paths[g.Field+".source"] = g.Source
	}
	if sp.Image != nil {
		paths[spec.ImageField+".source"] = sp.Image.Source
	}
	if socket, ok := sp.BrokerSocket(); ok {
		paths[spec.BrokerField] = path.Dir(socket)
	}
	for field, r := range sp.Credentials() {
		paths[field+".secret.file"], paths[field+".ca_file"] = r.Secret.File, r.CAFile
	}
	for name, file := range job.EnvFromFiles {
		paths[fmt.Sprintf("env_from_files[%q]", name)] = path.Clean(file)
	}
	maps.DeleteFunc(paths, func(_, name string) bool { return name == "" })
	return paths
}

// visitPaths opens each of the job's host paths as a launch would. visit has who's rights.
func (r *Runner) visitPaths(who caller.Identity, sp *spec.Spec, job Job, visit func(*os.File, fs.FileInfo) error) error {
	paths := hostPaths(sp, job)
	for _, field := range slices.Sorted(maps.Keys(paths)) {
		if err := r.manager.WithPath(who, sp, field, func(opener *caller.Opener) error {
			file, info, err := opener.Open(paths[field])
			if err != nil {
				return err
			}
			defer file.Close()
			if field == spec.WorkspaceField+".source" {
				if err := plan.RefuseHome(who, sp, file); err != nil {
					return err
				}
			}
			return visit(file, info)
		}); err != nil {
			return err
		}
	}
	return nil
}

// pins records where each host path led when the schedule was added. Whoever can write a
// directory on such a path could otherwise redirect later runs.
type pins map[string]schedule.Pin

func ownerOf(info fs.FileInfo) uint32 { return info.Sys().(*syscall.Stat_t).Uid }

// add records the real path and the owner of an open file, under the path that it was opened by.
func (p pins) add(file *os.File, info fs.FileInfo) error {
	realPath, err := caller.RealPath(file)
	if err != nil {
		return err
	}
	if !utf8.ValidString(realPath) {
		return fmt.Errorf("%s leads to %q, which is not UTF-8", file.Name(), realPath)
	}
	pin := schedule.Pin{RealPath: realPath, UID: ownerOf(info)}
	// A link that stays within its directory, such as "current", may be pointed elsewhere in it later.
	if link, err := os.Lstat(file.Name()); err == nil && link.Mode().Type() == fs.ModeSymlink {
		if dir, err := filepath.EvalSymlinks(path.Dir(file.Name())); err == nil && spec.Within(dir, realPath) {
			pin.LinkWithin = dir
		}
	}
	p[file.Name()] = pin
	return nil
}

// check refuses a file that was opened by a pinned path, and is somewhere else or somebody else's.
func (p pins) check(file *os.File, info fs.FileInfo) error {
	pin, pinned := p[file.Name()]
	if !pinned {
		return nil
	}
	const remedy = "when the schedule was added; if that is as it should be, add the schedule again"
	realPath, err := caller.RealPath(file)
	// The kernel adds this suffix if the file has just been replaced, as a rotated key is.
	if strings.TrimSuffix(realPath, " (deleted)") == pin.RealPath && isUnlinked(file) {
		realPath = pin.RealPath
	}
	switch {
	case err != nil:
		return err
	case realPath != pin.RealPath && (pin.LinkWithin == "" || !spec.Within(pin.LinkWithin, path.Dir(realPath))):
		return fmt.Errorf("%s: %w: it leads to %q, and led to %q %s", file.Name(), caller.ErrForbidden, realPath, pin.RealPath, remedy)
	case ownerOf(info) != pin.UID:
		return fmt.Errorf("%s: %w: it belongs to uid %d, and belonged to uid %d %s", file.Name(), caller.ErrForbidden, ownerOf(info), pin.UID, remedy)
	}
	return nil
}

func isUnlinked(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Sys().(*syscall.Stat_t).Nlink == 0
}
