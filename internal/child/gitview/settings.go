package gitview

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/gitview/gitdir"
	"github.com/cordon/cordon/internal/model/spec"
)

// SettingsPath is where a sandbox sees what it gets of the host's git settings:
//
//	config        the global config
//	system        the same after the system's, for a sandbox whose home is elsewhere
//	uncovered     includes, by git directory, for the repositories that the sandbox sees as they are
//	patterns/N    copies of the user's ignore and attributes files
//	filter        the program that stands in for filters
//	N/            for repository N: its config, its LFS objects, and its filtered files
const SettingsPath = rootfs.RunDir + "/git/settings"

// SettingsBytes bounds that directory, which is in memory.
const SettingsBytes = 4 * maxSavedBytes

// GlobalConfigFile is the file in the sandbox's home that is to hold GlobalConfig.
// That leaves ~/.gitconfig to the workload.
const GlobalConfigFile = ".config/git/config"

// GlobalConfig returns a config that includes the generated one.
func GlobalConfig() string { return include(SettingsPath + "/config") }

// SystemVariable, set to SystemValue, brings in that config where git would not find the file.
const (
	SystemVariable = "GIT_CONFIG_SYSTEM"
	SystemValue    = SettingsPath + "/system"
)

// OverrideVariable, set to OverrideValue, replaces those of an uncovered repository's
// own settings that cannot work in the sandbox.
const (
	OverrideVariable = "GIT_CONFIG_PARAMETERS"
	OverrideValue    = "'include.path=" + SettingsPath + "/uncovered'"
)

func settingsOf(n int) string { return SettingsPath + "/" + strconv.Itoa(n) }

func include(name string) string { return render(gitdir.Config{"include.path": name}) }

// repository is a worktree whose git is to behave as the host's does.
type repository struct {
	// source is nil for the stand-in for all repositories that are not known at launch.
	*source
	number   int
	worktree string
	// uncovered says that the sandbox sees the host's own git directory.
	uncovered bool
	config    hostConfig
	lfs       lfsStore
}

// addRepository reads a repository's config. The covered ones come first, so that
// their numbers are those of their git directories.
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
	var uncovered strings.Builder
	for _, r := range p.repositories {
		text, err := p.settingsFor(r)
		if err != nil {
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
			condition := "gitdir:" + gitdir.EscapeGlob(p.granted(r.own.path))
			uncovered.WriteString(render(gitdir.Config{"includeif." + condition + ".path": settingsOf(r.number) + "/config"}))
		}
	}
	global := p.safeDirectories()
	if p.Mode == spec.GitPrivate {
		// A submodule that is cloned inside has no generated config.
		global += render(author())
	}
	if p.view.Settings = p.view.Settings || global != ""; !p.view.Settings {
		return nil
	}
	global += include(settingsOf(rest.number)+"/config") + include(SettingsPath+"/uncovered")
	return errors.Join(
		p.settings.Put("config", global), p.settings.Put("system", include(SystemConfig)+GlobalConfig()),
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
	return render(config), nil
}

// sharePatterns sets key to the place where the sandbox finds the user's ignore or
// attributes file, and returns that file's text.
func (p *preparer) sharePatterns(r *repository, key, usualName string, config gitdir.Config) (text string, err error) {
	s, isSet := r.config.last(key)
	name := p.Env.xdg(usualName)
	if isSet {
		// It replaces the usual file even if it leads nowhere.
		config[key], name = "", p.Env.expand(s.Value)
	}
	if name == "" {
		return "", nil
	}
	if !path.IsAbs(name) && r.source == nil {
		config[key] = name
		return "", nil
	}
	file := p.file(resolve(path.Join(p.Path, r.worktree), name), !isSet)
	inGitDir := slices.ContainsFunc(p.entries, func(entry string) bool { return spec.Within(path.Join(p.Path, entry), file.path) })
	switch inside := p.granted(file.path); {
	case inside != "" && !inGitDir && (isSet || file.text != ""):
		// No copy is made, which would show a file that the spec hides.
		config[key] = inside
	case file.text == "":
	case !isPatternFile(file, s.trusted || !isSet):
		p.notice("git's %s leads to %s, which does not apply in the sandbox, since a workload could have chosen that path; "+
			"put \"ignore\" or \"attributes\" in the file's name, or grant it with --mount %[2]s", key, file.path)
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

// copyPatterns returns the path of a file's copy, which has no comments.
func (p *preparer) copyPatterns(file *hostFile) (_ string, err error) {
	if !slices.Contains(p.copies, file) {
		lines := slices.DeleteFunc(slices.Collect(strings.Lines(file.text)), func(line string) bool { return line[0] == '#' })
		err = p.settings.Put(fmt.Sprint("patterns/", len(p.copies)), strings.Join(lines, ""))
		p.copies = append(p.copies, file)
	}
	return fmt.Sprint(SettingsPath, "/patterns/", slices.Index(p.copies, file)), err
}

// safeDirectories returns the user's safe.directory settings that bear on the
// sandbox, in its paths. As in git, a repository has no say in them.
func (p *preparer) safeDirectories() string {
	var safe []string
	for _, s := range p.readConfig(".", nil, false) {
		if s.Key != "safe.directory" {
			continue
		}
		name, beneath := strings.CutSuffix(p.Env.expand(s.Value), "/*")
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
			if inside := p.granted(name); inside != "" {
				safe = append(safe, inside+"/*")
			}
		case p.granted(name) != "":
			safe = append(safe, p.granted(name))
		}
	}
	var text strings.Builder
	for _, name := range slices.Compact(slices.Sorted(slices.Values(safe))) {
		text.WriteString(render(gitdir.Config{"safe.directory": name}))
	}
	return text.String()
}
