package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/user"
	"path"
	"slices"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// gitEnvironment returns the variables by which the caller's git finds its config.
// The home directory is the account's unless they name one.
func gitEnvironment(owner caller.Identity) gitview.Env {
	env := gitview.Env{}
	maps.Copy(env, owner.Env)
	if env["HOME"] == "" {
		if account, err := user.LookupId(fmt.Sprint(owner.UID)); err == nil {
			env["HOME"] = account.HomeDir
		}
	}
	return env
}

// needsSettings reports whether the caller has git settings, and the sandbox a
// directory of the host's in which a repository may need them.
func (p *gitPlanner) needsSettings() (needed bool) {
	if p.workspace.source == nil && !slices.ContainsFunc(p.grants, func(g openGrant) bool { return g.Writable && g.info.IsDir() }) {
		return false
	}
	err := p.owner.WithOpener(p.cfg.SharedRoots, func(opener *caller.Opener) error {
		needed = slices.ContainsFunc(p.env.UserFiles(), func(name string) bool {
			file, _, err := opener.Open(name)
			return err == nil && file.Close() == nil
		})
		return nil
	})
	return needed || err != nil
}

// ReadFile serves the helper, which decides what of a file the sandbox may see.
func (p *gitPlanner) ReadFile(name string) (content []byte, resolved string, err error) {
	sharedRoots := p.cfg.SharedRoots
	if name == gitview.SystemConfig {
		// A sandbox can read it in any case.
		sharedRoots = nil
	}
	err = p.owner.WithOpener(sharedRoots, func(opener *caller.Opener) (err error) {
		content, resolved, err = opener.ReadFile(name, gitview.MaxFileBytes)
		return err
	})
	return content, resolved, err
}

// planSettings takes over the directory that the helper has filled, and shows it
// with the host's LFS objects in it.
func (p *gitPlanner) planSettings(settings *os.File, view gitview.View) error {
	if err := rootfs.Seal(settings); err != nil {
		return errors.Join(err, settings.Close())
	}
	p.plan(rootfs.Mount{Kind: rootfs.Grant, Target: gitview.SettingsPath, Field: gitField}, settings)
	for _, m := range view.LFS {
		if err := p.planLFS(m); err != nil {
			return err
		}
	}
	p.root.Account.HomeFiles, p.root.Env = map[string]string{gitview.GlobalConfigFile: gitview.GlobalConfig()}, map[string]string{}
	if !p.findsGlobalConfig() {
		p.root.Env[gitview.SystemVariable] = gitview.SystemValue
	}
	if view.Overrides {
		p.root.Env[gitview.OverrideVariable] = gitview.OverrideValue
	}
	return nil
}

func (p *gitPlanner) planLFS(m gitview.LFSMount) error {
	dir, target := p.opened[m.Handle], gitview.LFSPath(m.Number)
	if m.Writable {
		target = path.Dir(target)
	}
	tree, err := p.grantTree(openGrant{Grant: spec.Grant{Mount: spec.Mount{Source: dir.Named, Writable: m.Writable}, Field: gitField}, source: dir.file})
	if err == nil {
		p.plan(rootfs.Mount{Kind: rootfs.Grant, Target: target, Writable: m.Writable, Field: gitField}, tree)
	}
	return err
}

// findsGlobalConfig reports whether git will read the file in the sandbox's home. A
// profile may move the home, and a mount may cover it.
func (p *gitPlanner) findsGlobalConfig() bool {
	file := path.Join(p.root.Account.Home, gitview.GlobalConfigFile)
	return !slices.ContainsFunc([]string{"HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"}, func(name string) bool { return p.spec.Env[name] != "" }) &&
		!slices.ContainsFunc(p.planned, func(m plannedMount) bool { return spec.Within(m.Target, file) })
}
