package sandbox

import "github.com/cordon/cordon/internal/sandbox/volume"

// volumes returns the sandbox as a user of its volumes.
func (s *Sandbox) volumes() volume.Sandbox {
	return volume.Sandbox{Store: s.manager.Volumes, ID: s.id, Owner: s.owner.UID, Spec: &s.spec, Notice: s.noticef}
}
