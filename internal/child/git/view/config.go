package view

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/spec"
)

// carriedKeys returns the host's settings that are copied into the sandbox's config, because
// git would misread the worktree without them. None names a program, a path or a URL.
func carriedKeys() []string {
	return []string{
		"core.autocrlf", "core.checkstat", "core.eol", "core.filemode", "core.ignorecase", "core.precomposeunicode",
		"core.safecrlf", "core.sparsecheckout", "core.sparsecheckoutcone", "core.symlinks", "core.trustctime", "index.sparse",
	}
}

// carriedValues returns the only values with which one of carriedKeys is copied.
func carriedValues() []string {
	return []string{"", "true", "false", "yes", "no", "on", "off", "1", "0", "input", "warn", "lf", "crlf", "native", "default", "minimal"}
}

// author returns the default author of the sandbox's commits.
func author() gitdir.Config {
	return gitdir.Config{"user.name": "Cordon sandbox", "user.email": "sandbox@cordon.invalid"}
}

// config generates the sandbox's config. incomplete says that a submodule is shadowed.
func (p *preparer) config(s *source, taken *snapshot, incomplete bool) string {
	config := s.Format()
	config["core.bare"] = "false"
	for _, key := range carriedKeys() {
		if value, ok := s.Config[key]; ok && slices.Contains(carriedValues(), strings.ToLower(value)) {
			config[key] = strings.ToLower(value)
		}
	}
	maps.Copy(config, taken.config)
	if p.Remapped {
		// Otherwise every file would look changed, and each git status would read it whole.
		config["core.checkstat"] = "minimal"
	}
	for name := range s.Config.Subsections("submodule", "url") {
		config["submodule."+name+".active"] = "true"
	}
	for name := range s.Config.Subsections("submodule", "active") {
		config["submodule."+name+".active"] = fmt.Sprint(s.Config.Bool("submodule." + name + ".active"))
	}
	if incomplete {
		// Git gives up on the whole worktree if it cannot look into one submodule.
		config["diff.ignoresubmodules"] = "dirty"
	}
	// The sandbox may not reach the remote. With skipdownloaderrors, a checkout of an LFS object that
	// the host has not fetched leaves a pointer file instead of no file.
	config["lfs.storage"], config["lfs.skipdownloaderrors"] = scratchLFS, "true"
	if p.Mode == spec.GitPrivate {
		maps.Copy(config, author())
	}
	if p.Mode.Commits() {
		config["lfs.storage"] = "lfs"
		// Background maintenance would be killed at teardown, and could move objects during an export.
		config["gc.auto"], config["maintenance.auto"] = "0", "false"
	}
	shown := slices.DeleteFunc(slices.Clone(taken.shown), func(s gitconfig.Setting) bool { return config[s.Key] != "" })
	return config.Render() + carried.Render(shown)
}
