package plan

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

// PlaceWorkspace moves a workspace that was given no target to its real host path, so
// that a path which is recorded on one side works on the other. It returns that path, or
// "" if the workspace stays where it is. move changes the spec; the grants then follow,
// and a home that would lie in the workspace moves out of it.
func (r Request) PlaceWorkspace(grants Grants, account *rootplan.Account, move func(target string) error) string {
	workspace, ok := grants.Workspace()
	if !ok || !r.Spec.Workspace.AtHostPath {
		return ""
	}
	err := r.checkSearchable(workspace.RealPath, account.UID)
	if err == nil {
		err = move(workspace.RealPath)
	}
	if err != nil {
		r.Notice("the workspace is at %s, and not at its host path %q: %v", spec.DefaultWorkspace, workspace.RealPath, err)
		return ""
	}
	for i, g := range r.Spec.Grants() {
		grants[i].Grant = g
	}
	if spec.Within(workspace.RealPath, account.Home) {
		account.Home = otherHome
	}
	return workspace.RealPath
}

// checkSearchable fails if the sandbox shows a host directory above hostPath that
// is closed to the workload. Any caller but root has opened it with the workload's ids.
func (r Request) checkSearchable(hostPath string, workloadUID int) error {
	if !r.Owner.IsRoot() || r.Spec.Image != nil {
		return nil
	}
	for dir := path.Dir(hostPath); dir != "/"; dir = path.Dir(dir) {
		if !r.Spec.FullFilesystem && !spec.InSystemDirs(dir) {
			continue
		}
		info, err := os.Stat(dir)
		if err != nil {
			return err
		}
		if info.Mode()&0o001 == 0 && int(info.Sys().(*syscall.Stat_t).Uid) != workloadUID {
			return fmt.Errorf("the workload's user may not enter %q", dir)
		}
	}
	return nil
}

// DroppedShown is how many files a DroppedNotice names.
const DroppedShown = 3

// DroppedNotice names the files that go with a private workspace. It is empty if there are none.
func DroppedNotice(target string, names []string) advice.Message {
	if len(names) == 0 {
		return advice.Message{}
	}
	slices.Sort(names)
	var quoted []string
	for _, name := range names[:min(len(names), DroppedShown)] {
		quoted = append(quoted, fmt.Sprintf("%.80q", name))
	}
	list := strings.Join(quoted, ", ")
	if len(names) > DroppedShown {
		list += " and more"
	}
	return advice.Sprintf("the files left in %s were dropped with the sandbox (%s); to keep them, work in a host directory with %w", target, list, advice.Field("workspace.source", ""))
}
