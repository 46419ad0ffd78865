package profile

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/spec"
)

// HomeVolume is the home's name in Applied.Volumes. The others are for all of a project's agents.
const HomeVolume = "home"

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
	dir := a.spec.GetWorkspace().GetSource()
	search := sync.OnceValue(func() map[string]bool { return fileNames(dir) })
	go search()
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
	a.Program, a.agent = own[i].Binary, &Agent{Name: own[i].Name, Project: a.agent.Project}
	a.placeLastingDirs()
	a.workspaceFiles = search()
	for _, p := range c.toolchainsOf(dir, a.workspaceFiles) {
		if !slices.ContainsFunc(profiles, func(named *Profile) bool { return named.Name == p.Name || named.Toolchain == p.Toolchain }) {
			a.detected[p.Name], profiles = true, append(profiles, p)
		}
	}
	return profiles, nil
}

// isAgent reports whether p is the profile whose program `supctl agent` runs.
func (a *applier) isAgent(p *Profile) bool { return a.agent != nil && a.agent.Name == p.Name }

// placeLastingDirs chooses the home, and sends the tools' caches to one directory. A home that the
// user has named is theirs to provide.
func (a *applier) placeLastingDirs() {
	a.Volumes = map[string]string{"cache": CacheDir}
	if a.setEnv("HOME", homeDir); a.spec.Env["HOME"] == homeDir {
		a.Volumes[HomeVolume] = homeDir
	}
	// Go's build cache, pip, uv, Yarn 1 and Deno follow the first.
	for name, dir := range map[string]string{
		"XDG_CACHE_HOME": "", "GOMODCACHE": "go-mod", "npm_config_cache": "npm", "YARN_GLOBAL_FOLDER": "yarn-berry", "BUN_INSTALL_CACHE_DIR": "bun",
	} {
		a.setEnv(name, path.Join(CacheDir, dir))
	}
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

// passCertificates gives the sandbox copies of the certificates that the user's variables name, such as a company's.
func (a *applier) passCertificates() {
	for _, name := range []string{"NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"} {
		if _, isSet := a.spec.Env[name]; isSet || a.env.Get(name) == "" {
			continue
		}
		// The sandbox has the host's own bundle already.
		if a.env.Get(name) == cacerts.Bundle() && !a.hasImage() {
			a.spec.Env[name] = cacerts.Bundle()
			continue
		}
		// A file that cannot be used does nothing for the user's tools outside either.
		if certificates, err := a.env.Certificates(a.env.Get(name)); err == nil {
			file := fmt.Sprintf("%s/ca-%.8x.pem", toolchain.Dir, sha256.Sum256(certificates))
			a.spec.Env[name], a.files[file] = file, string(certificates)
		}
	}
}

// passEnv passes on those of the user's variables that are set and match a pattern.
func (a *applier) passEnv(patterns []string) {
	for name, value := range a.env.All() {
		// A pattern was not meant for a credential that happens to fit it.
		if value != "" && (slices.Contains(patterns, name) || matchesPattern(patterns, name) && !redact.IsSecretName(name)) {
			a.setEnv(name, value)
		}
	}
}

// userPath returns the PATH inside: the user's entries that the sandbox can see, and then the usual
// ones. The profiles' programs come before all but the leading entries in the workspace, such as an
// active virtual environment.
func (a *applier) userPath() string {
	var dirs []string
	for _, dir := range filepath.SplitList(a.env.Get("PATH")) {
		if a.isVisible(dir) {
			dirs = append(dirs, filepath.Clean(dir))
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
