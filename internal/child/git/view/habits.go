package view

import (
	"slices"
	"strconv"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/spec"
)

// inheritedFile, in a repository's settings, has what applies there from outside its own config. The
// sandbox's config includes it first, so that the workload's own settings come later, as they would on the host.
const inheritedFile = "inherited"

// shown returns those of the host's settings that the sandbox's git is given.
func (p *preparer) shown(settings []gitconfig.Setting) []gitconfig.Setting {
	return carried.Inward(settings, p.Mode == spec.GitSync)
}

// inherited returns the shown settings that apply in a repository from other files than its own config.
func (p *preparer) inherited(r *repository) []gitconfig.Setting {
	var settings []gitconfig.Setting
	for _, s := range r.config {
		isOwn := r.source != nil && (s.file == r.common.path+"/config" || s.file == r.own.path+"/config.worktree")
		// Whether a checkout is sparse is for its own config to say.
		if !isOwn && !carried.IsSparse(s.Key) {
			settings = append(settings, s.Setting)
		}
	}
	return p.shown(settings)
}

// writeInherited writes a repository's inheritedFile, if its settings differ from global, which every repository has.
func (p *preparer) writeInherited(r *repository, global []gitconfig.Setting) error {
	if r.source == nil || r.uncovered {
		return nil
	}
	settings := p.inherited(r)
	own, usual := carried.ByKey(settings), carried.ByKey(global)
	settings = append(slices.DeleteFunc(settings, func(s gitconfig.Setting) bool { return slices.Equal(own[s.Key], usual[s.Key]) }), r.hooks...)
	if len(settings) == 0 {
		return nil
	}
	p.view.Settings = true
	return p.settings.Put(strconv.Itoa(r.number)+"/"+inheritedFile, carried.Render(settings))
}

// lacksIdentity reports whether the user has no name and no address in the repository with that number.
func (p *preparer) lacksIdentity(number string) bool {
	for _, r := range p.repositories {
		for _, s := range r.config {
			if carried.IsIdentity(s.Key) && strconv.Itoa(r.number) == number {
				return false
			}
		}
	}
	return true
}
