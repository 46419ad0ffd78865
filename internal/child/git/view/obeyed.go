package view

import (
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// noteObeyed adds to View.Obeyed the files that the host's git reads or runs because of the
// repository's config or the user's. The guard cannot see those configs.
func (p *preparer) noteObeyed(worktree string, s *source, config hostConfig) {
	add := func(names ...string) {
		for _, name := range names {
			if obeyed.Check(name) == nil && len(p.view.Obeyed) < gitmsg.MaxObeyed && !slices.Contains(p.view.Obeyed, name) {
				p.view.Obeyed = append(p.view.Obeyed, name)
			}
		}
	}
	// onHost returns the path that git would open, with the workspace named by its real path.
	onHost := func(dir, name string) string {
		name = gitdir.Resolve(dir, p.expand(name))
		if rest, ok := strings.CutPrefix(name, p.Source+"/"); ok && p.Source != "" {
			return path.Join(p.Path, rest)
		}
		return name
	}
	top := path.Join(p.Path, worktree)
	for _, setting := range config {
		if obeyed.IsInclude(setting.Key) && setting.Value != "" {
			add(onHost(path.Dir(setting.file), setting.Value))
		}
		add(obeyed.GitPatterns(setting.Setting)...)
		hooks, programs := obeyed.GitTargets(setting.Setting)
		if dir := onHost(top, hooks); hooks != "" && dir != top {
			add(dir)
		}
		for _, program := range programs {
			if program[0] == '/' || program[0] == '~' {
				add(onHost(top, program))
			}
		}
	}
	if s == nil {
		return
	}
	hooks, _ := s.common.List("hooks")
	for _, name := range append(hooks, "../hooks", "../config") {
		name = path.Join("hooks", name)
		if target, err := s.common.Readlink(name); err == nil {
			add(onHost(path.Dir(path.Join(s.common.path, name)), target))
		}
	}
}
