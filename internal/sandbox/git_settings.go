package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/user"
	"slices"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/gitview"
	"github.com/cordon/cordon/internal/rootfs"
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
		tree, err := p.manager.gitTree(p.opened[m.Handle].file, false, p.root.Account.UID)
		if err != nil {
			return err
		}
		p.plan(rootfs.Mount{Kind: rootfs.Grant, Target: gitview.LFSPath(m.Number), Field: gitField}, tree)
	}
	p.root.Account.HomeFiles = map[string]string{gitview.GlobalConfigFile: gitview.GlobalConfig()}
	if view.Overrides {
		p.root.Env = map[string]string{gitview.OverrideVariable: gitview.OverrideValue}
	}
	return nil
}
