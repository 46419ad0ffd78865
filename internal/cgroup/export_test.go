package cgroup

import (
	"errors"
	"fmt"
)

// Open creates the group of a supervisor instance, and kills and removes
// whatever an earlier supervisor of that instance left in it. It fails if that
// supervisor is still running.
func Open(instance string) (*Root, error) {
	r, err := Reopen(instance, Group{})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(r.RemoveKeeper(), r.Sweep(func(string) bool { return false })); err != nil {
		return nil, errors.Join(fmt.Errorf("remove the sandboxes of an earlier supervisor: %w", err), r.Close())
	}
	return r, nil
}

// Reopen is ReopenIn beneath this process's own group.
func Reopen(instance string, earlier Group) (*Root, error) { return ReopenIn("", instance, earlier) }

// NewSandbox is NewUnclaimed, Claim and Limit. It leaves nothing if it fails.
func (r *Root) NewSandbox(owner Owner, id string, limits Limits, initUID int) (*Sandbox, error) {
	unclaimed, err := r.NewUnclaimed(id)
	if err != nil {
		return nil, err
	}
	s := unclaimed.Claim(owner, initUID)
	if err := s.Limit(limits); err != nil {
		return nil, errors.Join(err, s.work.remove(), s.ownerWork.prune(), s.group.remove())
	}
	return s, nil
}
