package profile

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/spec"
)

// Agent describes a run of `supctl agent`, which has more of the user's environment than one
// that only names profiles.
type Agent struct {
	// Name is the profile whose program is run.
	Name string
	// Project is the project's directory. The workspace may be a worktree of it.
	Project string
}

// chooseForAgent returns the agent's profile, the named ones, and the toolchains that the workspace uses.
func (a *applier) chooseForAgent(c *Catalog, names []string) ([]*Profile, error) {
	names = slices.DeleteFunc(slices.Concat([]string{a.agent.Name}, names), func(name string) bool { return name == Auto })
	if a.agent.Name == Auto {
		return nil, fmt.Errorf("name an agent's profile in place of %s; `supctl profile ls` lists them", Auto)
	}
	profiles, err := c.Expand(names...)
	if err != nil {
		return nil, err
	}
	// A profile that only adjusts another has the program of the one that it includes.
	own, _ := c.Expand(a.agent.Name)
	i := slices.IndexFunc(own, func(p *Profile) bool { return p.Binary != "" })
	if i < 0 {
		return nil, fmt.Errorf("the profile %s has no program to run; add it to an agent with --profile %[1]s", a.agent.Name)
	}
	a.Program = own[i].Binary
	for _, p := range c.toolchainsOf(a.spec.GetWorkspace().GetSource()) {
		if !slices.ContainsFunc(profiles, func(named *Profile) bool { return named.Name == p.Name || named.Toolchain == p.Toolchain }) {
			a.detected[p.Name], profiles = true, append(profiles, p)
		}
	}
	return profiles, nil
}

// passUserSettings passes on the variables that say how the user likes programs to behave. It comes
// after the mounts, which decide what the PATH can keep.
func (a *applier) passUserSettings() {
	names := []string{"TZ", "NO_COLOR", "FORCE_COLOR", "CLICOLOR"}
	if !a.hasImage() {
		names = append(names, "LANG", "LANGUAGE", "LC_*", "EDITOR", "VISUAL", "PAGER", "LESS")
		for _, name := range []string{"SHELL", "VIRTUAL_ENV", "JAVA_HOME"} {
			if value := a.env.Get(name); a.isVisible(value) {
				a.setEnv(name, value)
			}
		}
	}
	a.passEnv(names)
}

// passEnv passes on those of the user's variables that are set and match a pattern.
func (a *applier) passEnv(patterns []string) {
	for name, value := range a.env.All() {
		if value != "" && slices.ContainsFunc(patterns, func(pattern string) bool { ok, _ := path.Match(pattern, name); return ok }) {
			a.setEnv(name, value)
		}
	}
}

// userPath returns the PATH inside: the user's entries that the sandbox can see, and then the usual
// ones. The profiles' programs come before all but the leading entries in the workspace, such as an
// active virtual environment.
func (a *applier) userPath() string {
	var dirs []string
	if !a.hasImage() {
		for _, dir := range filepath.SplitList(a.env.Get("PATH")) {
			if a.isVisible(dir) {
				dirs = append(dirs, filepath.Clean(dir))
			}
		}
	}
	outside := slices.IndexFunc(dirs, func(dir string) bool { return !spec.Within(a.workspacePath(), dir) })
	if outside < 0 {
		outside = len(dirs)
	}
	var unique []string
	for _, dir := range slices.Concat(dirs[:outside], []string{binDir}, dirs[outside:], filepath.SplitList(spec.DefaultPath),
		[]string{homeDir + "/.local/bin", homeDir + "/go/bin"}) {
		if !slices.Contains(unique, dir) {
			unique = append(unique, dir)
		}
	}
	return strings.Join(unique, ":")
}

// isVisible reports whether the sandbox has a host path at the same place.
func (a *applier) isVisible(name string) bool {
	if !filepath.IsAbs(name) {
		return false
	}
	name = filepath.Clean(name)
	if source := a.spec.GetWorkspace().GetSource(); a.workspacePath() == source && spec.Within(source, name) {
		return true
	}
	if _, err := os.Stat(name); err != nil {
		return false
	}
	for _, m := range a.spec.GetMounts() {
		if (m.GetTarget() == "" || m.GetTarget() == m.GetSource()) && spec.Within(m.GetSource(), name) {
			return true
		}
	}
	return a.install.Shows(name) || a.spec.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL
}
