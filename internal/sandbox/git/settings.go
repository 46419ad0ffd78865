package git

import (
	"fmt"
	"maps"
	"os"
	"os/user"
	"path"
	"slices"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// globalConfigFile, in the sandbox's home, includes the generated config. That
// leaves ~/.gitconfig to the workload.
const globalConfigFile = ".config/git/config"

// environmentOf returns the variables by which the owner's git finds its config.
// HOME defaults to the home directory of the owner's account.
func environmentOf(owner caller.Identity) gitconfig.Env {
	env := gitconfig.Env{}
	maps.Copy(env, owner.Env)
	if env["HOME"] == "" {
		if account, err := user.LookupId(fmt.Sprint(owner.UID)); err == nil {
			env["HOME"] = account.HomeDir
		}
	}
	return env
}

// needsSettings reports whether the owner has git settings, and the sandbox has a
// host directory in which a repository may need them.
func (p *planner) needsSettings() (needed bool) {
	if p.workspace.File == nil && !slices.ContainsFunc(p.Grants, func(g plan.Grant) bool { return g.Writable && g.Info.IsDir() }) {
		return false
	}
	err := p.Owner.WithOpener(p.SharedRoots, func(opener *caller.Opener) error {
		needed = slices.ContainsFunc(p.env.UserFiles(), func(name string) bool {
			file, _, err := opener.Open(name)
			return err == nil && file.Close() == nil
		})
		return nil
	})
	return needed || err != nil
}

// mountSettings takes over the tmpfs that the helper has filled, mounts it with the
// host's LFS objects inside, and makes the sandbox's git read it.
func (p *planner) mountSettings(settings *os.File, view gitmsg.View) error {
	p.attach(gitmsg.SettingsPath, settings, false)
	if err := detached.Seal(settings); err != nil {
		return err
	}
	for _, m := range view.LFS {
		dir, target := p.opened[m.Handle], gitmsg.LFSPath(m.Number)
		if m.Writable {
			target = path.Dir(target)
		}
		tree, err := p.MountGrant(spec.Grant{Mount: spec.Mount{Source: dir.Named, Writable: m.Writable}, Field: specField}, dir.file)
		if err != nil {
			return err
		}
		p.attach(target, tree, m.Writable)
	}
	p.plan.HomeFiles = map[string]string{globalConfigFile: "[include]\n\tpath = " + gitmsg.SettingsPath + "/config\n"}
	p.plan.Env = map[string]string{}
	if !p.findsGlobalConfig() {
		p.plan.Env["GIT_CONFIG_SYSTEM"] = gitmsg.SettingsPath + "/system"
	}
	if view.Overrides {
		p.plan.Env["GIT_CONFIG_PARAMETERS"] = "'include.path=" + gitmsg.SettingsPath + "/uncovered'"
	}
	return nil
}

// findsGlobalConfig reports whether git will read globalConfigFile. A profile may
// move the home directory, and a mount may cover it.
func (p *planner) findsGlobalConfig() bool {
	file := path.Join(p.Account.Home, globalConfigFile)
	return !slices.ContainsFunc([]string{"HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"}, func(name string) bool { return p.Spec.Env[name] != "" }) &&
		!slices.ContainsFunc(p.targets(), func(target string) bool { return spec.Within(target, file) })
}
