package twoway

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxRetries is how many refs are sent one by one after sending them together has failed.
const maxRetries = 32

// wants returns the objects that a change names.
func (c *change) wants() (all []objects.Object) {
	if gitmsg.IsID(c.to) && c.to != c.from {
		if all = []objects.Object{{ID: c.to}}; c.name == "HEAD" || strings.HasPrefix(c.name, branches) {
			all[0].Kind = "commit"
		}
	}
	for _, entry := range c.log {
		all = append(all, objects.Object{ID: entry.ID})
	}
	return all
}

// checkoutWants returns the objects that an update's index and operation name.
func (u *update) checkoutWants() (all []objects.Object) {
	if u.index != nil {
		all = u.index.wants
	}
	if u.operation != nil {
		all = slices.Concat(all, u.operation.wants)
	}
	return all
}

// sendPlanned gives the host the objects for a plan, and takes out of the plan whatever cannot have its objects.
func (p *pair) sendPlanned(pl *plan) {
	var all []objects.Object
	var have []string
	for _, c := range pl.out.refs {
		all, have = append(all, c.wants()...), append(have, c.from)
	}
	if pl.split == "" {
		all = append(all, pl.out.checkoutWants()...)
	}
	together := p.send(all, have...)
	if together == nil {
		return
	}
	for i, name := range slices.Sorted(maps.Keys(pl.out.refs)) {
		c, err := pl.out.refs[name], together
		if i < maxRetries {
			if err = p.send(c.wants(), c.from); err != nil && len(c.log) > 0 {
				c.log = nil
				err = p.send(c.wants(), c.from)
			}
		}
		if err != nil {
			pl.refuse(name, "its objects are refused (%v)", err)
		}
	}
	if pl.checkTogether(); pl.split == "" {
		if err := p.send(pl.out.checkoutWants()); err != nil {
			pl.split = fmt.Sprintf("what it has staged is refused (%v)", err)
		}
	}
}

// send gives the host objects, with all that they reach. have are values of the host's refs, which shorten the search.
func (p *pair) send(wants []objects.Object, have ...string) error {
	if len(wants) == 0 {
		return nil
	}
	ids := make([]string, len(wants))
	for i, object := range wants {
		ids[i] = object.ID
	}
	_, head := p.host.refs.Resolve("HEAD")
	have = slices.DeleteFunc(append(have, head), func(value string) bool { return !gitmsg.IsID(value) })
	if err := p.link.SendObjects(ids, have); err != nil {
		return err
	}
	found, err := objects.LookUp(p.link, ids)
	if err != nil {
		return err
	}
	for i, object := range wants {
		if found[i].ID != object.ID || object.Kind != "" && found[i].Kind != object.Kind {
			return fmt.Errorf("%s is missing, or is of the wrong type", object.ID)
		}
	}
	return nil
}
