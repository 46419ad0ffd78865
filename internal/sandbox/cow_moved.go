package sandbox

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/changes"
)

// This file keeps the old names that adoption uses. They stand for two calls:
// changes.Store.Adopt and changes.Store.Lost.

// MaxKeptChangeSets is changes.MaxKeptSets.
const MaxKeptChangeSets = changes.MaxKeptSets

type cowParts struct{ set *changeSet }

type changeStore struct {
	*changes.Store
	mu sync.Mutex
	// byID has the sets that were found at the start.
	byID map[string]*changeSet
}

type changeSet struct {
	changes.Record
	live adopter
}

type adopter struct{ store *changes.Store }

func (a adopter) Store(s *Sandbox) { a.store.Adopt(s.id, changeWriter{s}) }

func (c *changeStore) index() {
	c.byID = map[string]*changeSet{}
	for _, info := range c.List(caller.Identity{Admin: true}) {
		c.byID[info.ID] = &changeSet{info.Record, adopter{c.Store}}
	}
}

func (c *changeStore) match(_ caller.Identity, id string) (sets []*changeSet) {
	if set := c.byID[id]; set != nil {
		sets = append(sets, set)
	}
	return sets
}

func (c *changeStore) heldBy(id string) (sets []*changeSet) {
	for _, set := range c.byID {
		if set.Held && strings.HasPrefix(set.ID, id) {
			sets = append(sets, set)
		}
	}
	return sets
}

func (m *Manager) tidyLostHeld(set *changeSet) {
	id, _, _ := strings.Cut(set.ID, "-")
	// Lost covers all the sets of a sandbox, so only the first of them calls it.
	if !slices.ContainsFunc(m.changes.heldBy(id), func(other *changeSet) bool { return other.ID < set.ID }) {
		m.changes.Lost(id, m.lives.Go)
	}
}

func heldNotice(set *changeSet, _ []string) string {
	return fmt.Sprintf("held back from %s, since the host would obey them: changes to some files; review with `supctl diff %[2]s --patch`, then `supctl apply %[2]s` or `supctl discard %[2]s`",
		set.Workspace, set.ID)
}

func keptChanges(what, id string) string {
	return fmt.Sprintf("%s kept: review with `supctl diff %[2]s`, then `supctl apply %[2]s` or `supctl discard %[2]s`", what, id)
}
