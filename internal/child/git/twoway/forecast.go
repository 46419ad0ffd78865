package twoway

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/child/git/twoway/settings"
	"github.com/cordon/cordon/internal/child/git/twoway/shallow"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// forecast lists what a round would do to the host. It plans as a round does, but writes nothing to the host, and does not save the state.
func forecast(link *handback.Link, clones []gitmsg.Clone) (changes []gitmsg.Change) {
	p, err := openPair(link)
	if err == nil {
		err = errors.Join(p.host.read(), p.sandbox.read())
	}
	if err == nil {
		branch, _ := p.host.refs.Resolve("HEAD")
		p.elsewhere, _ = p.worktrees.Elsewhere(branch) // It has the branches that could be read.
		pl := p.planRefs()
		if pl.checkTogether(); pl.split != "" {
			pl.dropCheckouts()
		}
		p.planLogs(pl)
		changes, err = p.forecastRest(pl)
		// Should the list be cut, it loses new refs before anything else.
		refs := p.forecastRefs(pl)
		n := len(slices.DeleteFunc(slices.Clone(refs), func(c gitmsg.Change) bool { return c.How == "new" }))
		if len(refs)+len(changes) <= gitmsg.MaxListedRefs {
			n = len(refs)
		}
		changes = slices.Insert(refs, n, changes...)
	}
	for _, clone := range clones {
		changes = append(changes, gitmsg.Change{Kind: "submodule", Name: strings.TrimPrefix(clone.Dir, "modules/"), How: "new"})
	}
	if err != nil {
		changes = slices.Insert(changes, 0, gitmsg.Change{Kind: "other", How: "changed", Detail: "not all could be read: " + err.Error()})
	}
	if more := len(changes) - gitmsg.MaxListedRefs; more > 0 {
		changes = append(changes[:gitmsg.MaxListedRefs], gitmsg.Change{Kind: "other", How: "changed", Detail: fmt.Sprint(more, " more are not listed")})
	}
	for i, c := range changes {
		changes[i].Name, changes[i].Detail = fmt.Sprintf("%.200s", c.Name), fmt.Sprintf("%.200s", c.Detail)
	}
	return changes
}

// forecastRefs lists a plan's changes to the host's refs, and what it refuses.
func (p *pair) forecastRefs(pl *plan) []gitmsg.Change {
	moves.Forget(p.state)
	after := maps.Clone(p.host.refs)
	var others []gitmsg.Change
	for _, name := range slices.Sorted(maps.Keys(pl.refused)) {
		others = append(others, gitmsg.Change{Kind: moves.KindOf(name), Name: gitdir.ShortName(name), How: "refused", Detail: pl.refused[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(pl.out.refs)) {
		c := pl.out.refs[name]
		c.record(p.state)
		if after[name] = c.to; moves.KindOf(name) == "ref" && strings.HasPrefix(name, "refs/") {
			others = append(others, gitmsg.Change{Kind: "ref", Name: name, How: moves.How(c.from, c.to)})
		}
	}
	return append(moves.Repository{Link: p.link, Launch: p.host.refs, Now: after}.Changes(p.state), others...)
}

// forecastRest lists what a round would change on the host, other than refs.
func (p *pair) forecastRest(pl *plan) (changes []gitmsg.Change, err error) {
	add := func(kind, name, how, detail string) {
		changes = append(changes, gitmsg.Change{Kind: kind, Name: name, How: how, Detail: detail})
	}
	theirs, hostErr := p.host.readStash()
	mine, sandboxErr := p.sandbox.readStash()
	if merged := p.mergeStashes(theirs, mine); !sameStashes(merged, theirs) {
		changes = append(changes, gitmsg.Change{Kind: "stash", How: "changed", Gained: uint32(len(without(merged, theirs))), Lost: uint32(len(without(theirs, merged)))})
	}
	if pl.split == "" {
		var index gitdir.Index
		ip := &indexPlan{}
		index, err = p.sandbox.Index()
		if err = errors.Join(err, p.readBaseIndex(ip, nil), p.planOperation(pl)); err == nil && len(index.Since(ip.base)) > 0 {
			add("index", "", "changed", "")
		}
		if o := pl.out.operation; o != nil {
			add("operation", "", moves.How(o.from.digest(), o.to.digest()), "an unfinished merge, rebase or the like")
		}
	}
	_, out, configErr := p.planConfig()
	for _, key := range slices.Sorted(maps.Keys(out)) {
		add("setting", key, moves.How(p.host.Config[key], out[key]), strings.Join(settings.Split(out[key]), ", "))
	}
	if len(p.state.Of(hiddenKind)) == 0 {
		for _, name := range p.changedPatterns() {
			add("file", name, "changed", "")
		}
	}
	ends, shallowErr := shallow.Ends(p.sandbox.Common, &p.watch)
	if !slices.Equal(ends, slices.Sorted(maps.Keys(p.state.Of(shallow.Kind)))) {
		add("file", shallow.File, "changed", "")
	}
	for _, name := range p.worktrees.Unshared() {
		add("worktree", name, "new", "if it lies in the workspace")
	}
	return changes, errors.Join(err, hostErr, sandboxErr, configErr, shallowErr)
}
