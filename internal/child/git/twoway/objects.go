package twoway

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxRetries is how many refs are sent one by one after sending them together has failed.
const maxRetries = 32

// wanted is an object that the host must have before something may name it. kind is its type, or "" for any.
type wanted struct{ id, kind string }

// wants returns the objects that a change names.
func (c *change) wants() (all []wanted) {
	if gitmsg.IsID(c.to) && c.to != c.from {
		if all = []wanted{{id: c.to}}; c.name == "HEAD" || strings.HasPrefix(c.name, branches) {
			all[0].kind = "commit"
		}
	}
	for _, entry := range c.log {
		all = append(all, wanted{id: entry.ID})
	}
	return all
}

// checkoutWants returns the objects that an update's index and operation name.
func (u *update) checkoutWants() (all []wanted) {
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
	var all []wanted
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
func (p *pair) send(objects []wanted, have ...string) error {
	if len(objects) == 0 {
		return nil
	}
	ids := make([]string, len(objects))
	for i, object := range objects {
		ids[i] = object.id
	}
	_, head := p.host.refs.Resolve("HEAD")
	have = slices.DeleteFunc(append(have, head), func(value string) bool { return !gitmsg.IsID(value) })
	if err := p.link.SendObjects(ids, have); err != nil {
		return err
	}
	found, err := p.lookUp(ids)
	if err != nil {
		return err
	}
	for i, object := range objects {
		if found[i].id != object.id || object.kind != "" && found[i].kind != object.kind {
			return fmt.Errorf("%s is missing, or is of the wrong type", object.id)
		}
	}
	return nil
}

// lookUp returns the host's object for each name, or a zero value if it has none.
func (p *pair) lookUp(names []string) ([]wanted, error) {
	answers, err := p.link.Git(strings.Join(names, "\n")+"\n", nil, lookUpArguments()...)
	return parseObjects(answers, len(names)), err
}

func lookUpArguments() []string {
	return []string{"cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype)"}
}

func parseObjects(answers string, count int) []wanted {
	found := make([]wanted, count)
	for i, line := range strings.SplitN(answers, "\n", count) {
		if id, kind, _ := strings.Cut(line, " "); gitmsg.IsID(id) && kind != "missing" {
			found[i] = wanted{id, kind}
		}
	}
	return found
}
