package guard

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/earlier"
	"github.com/cordon/cordon/internal/child/guard/trees"
)

// takeOver holds the files that earlier sandboxes in the workspace have left waiting.
func (g *Guard) takeOver() {
	sets := earlier.Open(g.view, g.config.Earlier)
	defer earlier.Close(sets)
	for _, tree := range g.config.Trees {
		if t := g.trees.Of(tree.Target); tree.Workspace && len(sets) > 0 {
			earlier.TakeOver(t, sets, func(f *earlier.File) error { return g.take(t, f) }, g.changeSets[t.Number].Sync)
		}
	}
}

// take holds one such file, unless the workload could not have written it, or may not see it.
func (g *Guard) take(t *trees.Tree, f *earlier.File) error {
	c := g.newCall()
	defer c.finish()
	g.setUmask(0o022)
	var p *place
	var err error
	for _, name := range t.Descent(f.Path) {
		// The directories that had only stubs in them went with those.
		if p != nil && p.tree == t && p.fileType() == 0 && f.Content != nil {
			err = g.makeDirectory(p, 0o777)
		}
		if err == nil {
			p, err = c.placeAt(name, forFile)
		}
	}
	switch {
	case err != nil:
		return err
	case p.tree != t, p.gitRole() != trees.NoRole, f.HasSecrets != (p.override != nil), f.IsDir() != p.isDir(), g.hasKey(p, f.Content):
		return unix.EPERM
	case f.IsDir() && !g.looksEmpty(p.path):
		return unix.ENOTEMPTY
	case f.IsDir():
		return g.erase(p)
	case f.Content == nil:
		err = g.holdDeletion(p)
	default:
		err = g.holdNew(p, f.Content.CopyTo)
	}
	if e := g.overrides[p.path]; err == nil && e != nil {
		e.origin, e.tracking = f.Origin, f.Tracking
		return e.changes.PutRecord(e.relative(), f.Record)
	}
	return errors.Join(err, unix.ESTALE)
}
