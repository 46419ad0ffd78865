package view

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// include returns a config that includes the file at name.
func include(name string) string { return gitdir.Config{"include.path": name}.Render() }

// repository is a worktree whose git is to behave as the host's does.
type repository struct {
	// source is nil for the default entry, which serves every repository that is not known at launch.
	*source
	number   int
	worktree string
	// uncovered says that the sandbox sees the host's own git directory.
	uncovered bool
	config    hostConfig
	lfs       lfsStore
	// hooks has the setting that leads the sandbox's git to the repository's hooks, if one is needed.
	hooks []gitconfig.Setting
}

// addRepository reads a repository's config, and gives the repository the next number. The covered
// repositories must come first, so that their numbers match those of their git directories.
func (p *preparer) addRepository(worktree string, s *source, uncovered bool) *repository {
	r := &repository{source: s, number: len(p.repositories), worktree: worktree, uncovered: uncovered, config: p.readConfig(worktree, s, uncovered)}
	p.noteObeyed(worktree, s, r.config)
	if s != nil && uncovered && !s.pointer {
		p.view.Nested = append(p.view.Nested, path.Join(worktree, ".git"))
	}
	if s != nil && r.config.usesLFS() {
		r.lfs = p.findLFS(r)
	}
	p.repositories = append(p.repositories, r)
	return r
}

// writeSettings fills the settings directory, unless there is nothing to put in it.
func (p *preparer) writeSettings() error {
	rest := p.addRepository(".", nil, false)
	inherited := p.inherited(rest)
	var uncovered strings.Builder
	for _, r := range p.repositories {
		text, err := p.settingsFor(r)
		if err == nil && p.Mode == spec.GitSync && r.source != nil && !r.uncovered {
			r.hooks, err = p.shareHooks(r)
		}
		if err = errors.Join(err, p.writeInherited(r, inherited)); err != nil {
			return err
		}
		if text == "" {
			continue
		}
		p.view.Settings = true
		if err := p.settings.Put(strconv.Itoa(r.number)+"/config", text); err != nil {
			return err
		}
		if r.uncovered {
			condition := "gitdir:" + gitdir.EscapeGlob(p.InSandbox(r.own.path))
			uncovered.WriteString(gitdir.Config{"includeif." + condition + ".path": gitmsg.SettingsOf(r.number) + "/config"}.Render())
		}
	}
	global := p.safeDirectories()
	if p.Mode.Commits() {
		// A submodule that is cloned inside has no generated config.
		global += author().Render()
	}
	global += carried.Render(inherited)
	if p.view.Settings = p.view.Settings || global != ""; !p.view.Settings {
		return nil
	}
	global += include(gitmsg.SettingsOf(rest.number)+"/config") + include(gitmsg.SettingsPath+"/uncovered")
	return errors.Join(
		p.settings.Put("config", global), p.settings.Put("system", include(gitconfig.SystemFile)+include(gitmsg.SettingsPath+"/config")),
		p.settings.Put("uncovered", uncovered.String()), p.settings.Put("filter", filterProgram),
	)
}

// settingsFor generates the config of one repository, and writes the files that it names.
func (p *preparer) settingsFor(r *repository) (string, error) {
	config := gitdir.Config{}
	_, ignoreErr := p.sharePatterns(r, "core.excludesfile", "ignore", config)
	attributes, attributesErr := p.sharePatterns(r, "core.attributesfile", "attributes", config)
	if err := errors.Join(ignoreErr, attributesErr, p.shareLFS(r, config), p.replaceFilters(r, attributes, config)); err != nil {
		return "", err
	}
	for key, value := range config {
		if s, _ := r.config.last(key); r.uncovered && s.local && s.Value != value {
			p.view.Overrides = true
		}
	}
	return config.Render(), nil
}

// sharePatterns sets key to the place where the sandbox finds the user's ignore or
// attributes file, and returns that file's text.
func (p *preparer) sharePatterns(r *repository, key, usualName string, config gitdir.Config) (text string, err error) {
	s, isSet := r.config.last(key)
	name := p.Env.XDGFile(usualName)
	if isSet {
		// The setting replaces the default file even if it names no file.
		config[key], name = "", p.expand(s.Value)
	}
	if name == "" {
		return "", nil
	}
	if !path.IsAbs(name) && r.source == nil {
		config[key] = name
		return "", nil
	}
	file := p.file(gitdir.Resolve(path.Join(p.Path, r.worktree), name), !isSet)
	inGitDir := slices.ContainsFunc(p.entries, func(entry string) bool { return spec.Within(path.Join(p.Path, entry), file.path) })
	switch inside := p.InSandbox(file.path); {
	case inside != "" && !inGitDir && (isSet || file.text != ""):
		// Git reads the original, since a copy could reveal a file that the spec hides.
		config[key] = inside
	case file.text == "":
	case !isPatternFile(file, s.trusted || !isSet):
		p.notice("git's %s leads to %s, which does not apply in the sandbox, since a workload could have chosen that path; "+
			"put \"ignore\" or \"attributes\" in the file's name, or add --mount %[2]s", key, file.path)
		return "", nil
	default:
		config[key], err = p.copyPatterns(file)
	}
	return file.text, err
}

// isPatternFile reports whether a file may be shown as an ignore or attributes file.
// A workload may have written the setting or a link on the way, so the file's real
// name must say what it is, or be the one that the user gave.
func isPatternFile(file *hostFile, namedByUser bool) bool {
	name := strings.ToLower(path.Base(file.path))
	return namedByUser && strings.TrimPrefix(path.Base(file.name), ".") == strings.TrimPrefix(path.Base(file.path), ".") ||
		slices.ContainsFunc([]string{"ignore", "exclude", "attributes"}, func(word string) bool { return strings.Contains(name, word) })
}

// copyPatterns copies a file to the settings, without its comments, and returns the copy's path in the sandbox.
func (p *preparer) copyPatterns(file *hostFile) (_ string, err error) {
	if !slices.Contains(p.copies, file) {
		lines := slices.DeleteFunc(slices.Collect(strings.Lines(file.text)), func(line string) bool { return line[0] == '#' })
		err = p.settings.Put(fmt.Sprint("patterns/", len(p.copies)), strings.Join(lines, ""))
		p.copies = append(p.copies, file)
	}
	return fmt.Sprint(gitmsg.SettingsPath, "/patterns/", slices.Index(p.copies, file)), err
}

// safeDirectories returns a config with the user's safe.directory settings, translated to
// the sandbox's paths. As in git, a repository's own config cannot add any.
func (p *preparer) safeDirectories() string {
	var safe []string
	for _, s := range p.readConfig(".", nil, false) {
		if s.Key != "safe.directory" {
			continue
		}
		name, beneath := strings.CutSuffix(p.expand(s.Value), "/*")
		switch {
		case s.Value == "":
			safe = nil
		case s.Value == "*":
			safe = append(safe, "*")
		case !path.IsAbs(name):
		case beneath:
			for _, g := range p.Grants {
				if g.Source != name && spec.Within(name, g.Source) {
					safe = append(safe, g.Target, g.Target+"/*")
				}
			}
			if inside := p.InSandbox(name); inside != "" {
				safe = append(safe, inside+"/*")
			}
		case p.InSandbox(name) != "":
			safe = append(safe, p.InSandbox(name))
		}
	}
	var text strings.Builder
	for _, name := range slices.Compact(slices.Sorted(slices.Values(safe))) {
		text.WriteString(gitdir.Config{"safe.directory": name}.Render())
	}
	return text.String()
}
