package mcpserver

import (
	"context"
	"fmt"
	"slices"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// heldPaths returns the paths in the sandbox at which the guard holds a change, or none if the sandbox cannot be asked.
//
// The guard shows each held change by a mount, so these are the mounts that have been added since the launch. Those
// of tmpfs cover secrets instead. A diff would list the same paths, but would also count as the user's review of them.
func (s *server) heldPaths(ctx context.Context) (paths []string) {
	report, _ := s.Sandbox.Isolation(ctx)
	for _, m := range report.GetMechanisms().GetMounts() {
		same := func(old *cordonv1.MountInfo) bool {
			return old.GetTarget() == m.GetTarget() && old.GetFilesystem() == m.GetFilesystem()
		}
		if !m.GetWritable() && m.GetFilesystem() != "tmpfs" && !slices.ContainsFunc(s.launchMounts, same) {
			paths = append(paths, m.GetTarget())
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// describeHeld tells the model that its changes to paths have not reached the host.
func (s *server) describeHeld(paths []string) string {
	return fmt.Sprintf("Held for review, since the user's own tools would obey it: %s. The sandbox sees the change, and the user's files do not have it. "+
		"Tell the user, who can find it with `%s changes`, and then use diff and apply.", listOf(paths, oneLine), s.Supctl)
}
