package sandbox

import "github.com/cordon/cordon/internal/procfs"

// mountsChanged is the one part of the read-back that every command pays for.
// Unlike the rest, a mount can be lost without root: by an editor on the host
// replacing a hidden file. The sandbox must be held.
func (s *Sandbox) mountsChanged() bool {
	if len(s.spec.Grants()) == 0 {
		return false
	}
	now, err := procfs.ReadMounts(s.init.Proc("."))
	return err != nil || len(mountDifferences(s.mounts, now)) > 0
}
