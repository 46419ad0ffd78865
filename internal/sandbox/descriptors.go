package sandbox

import (
	"context"
)

// What each thing counts towards per_caller.descriptors. These are upper
// estimates, and an end-to-end test holds them against the real numbers.
const (
	sandboxDescriptors = 14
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

// takeDescriptors counts those of the sandbox until its undo, and those of the
// launch until release.
func (b *builder) takeDescriptors() (release func(), err error) {
	kept, err := b.manager.TakeDescriptors(b.owner.UID, sandboxDescriptors)
	if err != nil {
		return nil, err
	}
	b.undo.push("count the descriptors out", func(context.Context) error { kept(); return nil })
	paths := len(b.spec.Mounts) + len(b.spec.Layout.Skills)
	return b.manager.TakeDescriptors(b.owner.UID, launchDescriptors+pathDescriptors*paths)
}
