package sandbox

import "github.com/cordon/cordon/internal/sandbox/volume"

// Volumes returns the store of volumes.
func (m *Manager) Volumes() *volume.Store { return m.volumes }

// volumes returns the sandbox as a user of its volumes.
func (s *Sandbox) volumes() volume.Sandbox {
	return volume.Sandbox{Store: s.manager.volumes, ID: s.id, Owner: s.owner.UID, Spec: &s.spec, Notice: s.noticef}
}
