package sandbox

import (
	"context"
)

// What each thing counts towards per_caller.descriptors. These are upper
// estimates, and an end-to-end test holds them against the real numbers.
const (
	sandboxDescriptors = 14
	// A guard has its connection, its fanotify group and a disk.
	guardDescriptors   = 3
	commandDescriptors = 4
	// HelperDescriptors is the cost of a call that has a helper process.
	HelperDescriptors = 16
	// A launch has more open than its sandbox keeps, and most of all for paths.
	launchDescriptors = 16
	pathDescriptors   = 2
)

// TakeDescriptors counts n descriptors that are about to be opened for uid.
func (m *Manager) TakeDescriptors(uid uint32, n int) (release func(), err error) {
	return m.descriptors.TakeN(uid, n, m.Config().PerCaller.Descriptors, "descriptors")
}

// countDescriptors makes each command count its descriptors too.
func (m *Manager) countDescriptors() {
	m.commands.Also = func(uid uint32) (func(), error) { return m.TakeDescriptors(uid, commandDescriptors) }
}

// descriptorCost is what the sandbox counts for as long as it lives.
func (s *Sandbox) descriptorCost() int {
	if len(s.spec.Grants())+len(s.spec.Hide)+len(s.spec.Routes) == 0 {
		return sandboxDescriptors
	}
	return sandboxDescriptors + guardDescriptors
}

// takeDescriptors counts those of the sandbox until its undo, and those of the
// launch until release.
func (b *builder) takeDescriptors() (release func(), err error) {
	kept, err := b.manager.TakeDescriptors(b.owner.UID, b.descriptorCost())
	if err != nil {
		return nil, err
	}
	b.undo.push("count the descriptors out", func(context.Context) error { kept(); return nil })
	paths := len(b.spec.Mounts) + len(b.spec.Layout.Skills)
	return b.manager.TakeDescriptors(b.owner.UID, launchDescriptors+pathDescriptors*paths)
}
