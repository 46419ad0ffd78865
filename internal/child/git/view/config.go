package view

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/spec"
)

// carriedKeys are the host's settings without which git would misread the
// worktree. None names a program, a path or a place.
func carriedKeys() []string {
	return []string{
		"core.autocrlf", "core.checkstat", "core.eol", "core.filemode", "core.ignorecase", "core.precomposeunicode",
		"core.safecrlf", "core.sparsecheckout", "core.sparsecheckoutcone", "core.symlinks", "core.trustctime", "index.sparse",
	}
}

// carriedValues are all that those keys can mean.
func carriedValues() []string {
	return []string{"", "true", "false", "yes", "no", "on", "off", "1", "0", "input", "warn", "lf", "crlf", "native", "default", "minimal"}
}

// author is who commits in a private git directory, unless the workload says otherwise.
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
		// Or every file would look changed, and be read whole by each git status.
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
	// There is no remote. A checkout leaves the pointer of an LFS object that the host
	// has not fetched, where it would otherwise leave no file.
	config["lfs.storage"], config["lfs.skipdownloaderrors"] = scratchLFS, "true"
	if p.Mode == spec.GitPrivate {
		config["lfs.storage"] = "lfs"
		maps.Copy(config, author())
		// Upkeep would be killed at teardown, and could move objects during an export.
		config["gc.auto"], config["maintenance.auto"] = "0", "false"
	}
	return config.Render()
}
