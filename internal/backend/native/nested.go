package native

import (
	"cmp"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// allowNesting gives a nested sandbox its filters, in place of the ordinary ones.
func (i *instance) allowNesting(setup *initmsg.Setup) {
	if !i.sandbox.Spec.Nested {
		return
	}
	filters := &i.backend.filters
	setup.Filter, setup.CommandFilter, setup.LeafOwner = filters.nestedInit, filters.nestedCommand, i.leafOwner()
	if i.FirstID != 0 {
		setup.Filter, setup.CommandFilter = filters.nestedRootInit, filters.nestedRootCommand
	}
}

// leafOwner returns the uid that may put processes in the commands' cgroups. For a nested sandbox
// that is init's real uid. Its workload can mount its own cgroup writable, and if it owned that,
// the caller could move any process of any sandbox there.
func (i *instance) leafOwner() int {
	if i.sandbox.Spec.Nested && !i.isEnclosure() {
		return cmp.Or(i.FirstID, account.InitID)
	}
	return i.Root.Account.UID
}
