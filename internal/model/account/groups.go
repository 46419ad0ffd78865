package account

import "slices"

// Where a user is root in a sandbox, its primary group is gid 0 there, and its other groups are
// FirstGroup and those that follow. No distribution gives out these ids.
const (
	FirstGroup = 65000
	// MaxOtherGroups keeps the map of gids within the kernel's limit of a page.
	MaxOtherGroups = 128
)

// OtherGroups returns the host's ids of the groups that a sandbox sees from FirstGroup on. It returns
// false if they are too many, and the sandbox then sees none.
func (u User) OtherGroups() (gids []int, ok bool) {
	gids = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(u.Groups))), func(gid int) bool { return gid == u.GID })
	if len(gids) > MaxOtherGroups {
		return nil, false
	}
	return gids, true
}

// GroupsInside returns all of u's groups as a sandbox numbers them, or nil if they are too many.
func (u User) GroupsInside() []uint32 {
	others, ok := u.OtherGroups()
	if !ok {
		return nil
	}
	gids := []uint32{0}
	for n := range others {
		gids = append(gids, FirstGroup+uint32(n)) //nolint:gosec // It is small.
	}
	return gids
}

// GroupOnHost converts a gid of the sandbox's, and returns false unless it is one of u's groups.
func (u User) GroupOnHost(inside int) (gid int, ok bool) {
	if others, _ := u.OtherGroups(); inside >= FirstGroup && inside < FirstGroup+len(others) {
		return others[inside-FirstGroup], true
	}
	return u.GID, inside == 0
}
