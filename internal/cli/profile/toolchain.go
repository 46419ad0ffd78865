package profile

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/spec"
)

// A tool is a profile's program, and what that has answered if it is a toolchain's.
type tool struct {
	program string
	answer  *toolchain.Answer
	err     error
}

// findTools finds the profiles' programs, and asks the toolchains. That is slow, so it is done for all at once.
func (a *applier) findTools(ctx context.Context, profiles []*Profile) map[*Profile]*tool {
	options, tools := a.toolchainOptions(ctx, profiles), map[*Profile]*tool{}
	var group sync.WaitGroup
	for _, p := range profiles {
		t := &tool{}
		if tools[p] = t; a.hasImage() && p.Toolchain == "" {
			continue
		}
		group.Go(func() {
			if p.Binary != "" {
				t.program, t.err = a.env.Find(ctx, p.Binary)
			}
			if t.err != nil || p.Toolchain == "" {
				return
			}
			if t.answer, t.err = toolchain.Ask(ctx, a.env, p.Toolchain, t.program, options); t.err == nil && !a.isOffline() {
				for _, hostPort := range t.answer.Hosts {
					host, _, _ := net.SplitHostPort(hostPort)
					group.Go(func() { a.resolve(ctx, host) })
				}
			}
		})
	}
	group.Wait()
	return tools
}

func (a *applier) toolchainOptions(ctx context.Context, profiles []*Profile) (options toolchain.Options) {
	if a.agent != nil {
		options.HostBundle = !a.hasImage()
		options.CargoHome = CacheDir + "/cargo"
		if a.store.open() == nil {
			options.MemoDir = a.store.dir
		}
	}
	if slices.ContainsFunc(profiles, func(p *Profile) bool { return p.Toolchain == "npm" }) && a.mayUsePnpm(ctx) {
		options.PnpmStore = a.placePnpmStore()
	}
	return options
}

// mayUsePnpm reports whether the workspace is pnpm's, or could become so. npm warns of pnpm's settings,
// so its own projects do not get them.
func (a *applier) mayUsePnpm(ctx context.Context) bool {
	has := func(name string) bool {
		_, err := os.Lstat(filepath.Join(a.spec.GetWorkspace().GetSource(), name))
		return err == nil && a.spec.GetWorkspace().GetSource() != "" || a.workspaceFiles[name]
	}
	if has("pnpm-lock.yaml") || has("pnpm-workspace.yaml") {
		return true
	}
	_, err := a.env.Find(ctx, "pnpm")
	return err == nil && (a.agent != nil || !has("package-lock.json"))
}

// placePnpmStore returns the path of pnpm's store inside. An agent's is a volume at the path of the host's
// store, since pnpm refuses to change a node_modules that was installed from another path.
func (a *applier) placePnpmStore() string {
	if a.agent == nil {
		return "~/.local/share/pnpm/store"
	}
	store := filepath.Join(a.env.Dir("XDG_DATA_HOME", ".local/share"), "pnpm/store")
	if dir := a.env.Get("PNPM_HOME"); dir != "" {
		store = filepath.Join(dir, "store")
	}
	if !a.env.Trusted(store) || spec.InSystemDirs(store) || a.isVisible(store) || a.spec.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL {
		return CacheDir + "/pnpm/store"
	}
	a.Volumes["pnpm"] = store
	return store
}

// addToolchain adds what the caller's tool has answered to the spec.
func (a *applier) addToolchain(ctx context.Context, p *Profile, answer *toolchain.Answer) (err error) {
	hosts := slices.Clone(answer.Hosts)
	for _, secret := range answer.Secrets {
		if answer.Certificates != nil {
			if secret.CaFile, err = a.store.file(string(answer.Certificates)); err != nil {
				return err
			}
		}
		if err := a.addSecret(p, secret, answer.Login); err != nil {
			return err
		}
		hosts = append(hosts, secret.GetHosts()[0])
	}
	// In the mode public, these rules would narrow nothing, and each would get a notice.
	if a.spec.GetNetwork().GetMode() != cordonv1.NetworkMode_NETWORK_MODE_PUBLIC {
		a.allow(answer.Rules...)
	}
	if a.allow(answer.Hosts...) {
		for _, hostPort := range hosts {
			// A host that a public registry names gets no access to the caller's own network.
			if registry := answer.NamedBy[hostPort]; registry == "" || slices.ContainsFunc(a.resolve(ctx, registry), isLocal) {
				host, _, _ := net.SplitHostPort(hostPort)
				a.allowIntranet(ctx, host)
			}
		}
	}
	for name, value := range answer.Env {
		if value != "" {
			a.setEnv(name, value)
		}
	}
	maps.Copy(a.files, answer.Files)
	for _, dir := range answer.Dirs {
		a.install.Show(dir)
	}
	a.sensitive, a.Notices = append(a.sensitive, answer.Sensitive...), append(a.Notices, answer.Notices...)
	return a.addGitConfig(answer.GitConfig)
}

// addGitConfig gives git settings in variables, after any that the spec's variables give already.
func (a *applier) addGitConfig(settings [][2]string) error {
	const counter = "GIT_CONFIG_COUNT"
	for _, setting := range settings {
		n, err := strconv.ParseUint("0"+a.spec.Env[counter], 10, 16)
		if err != nil {
			return fmt.Errorf("the variable %s is not a number", counter)
		}
		a.spec.Env[fmt.Sprint("GIT_CONFIG_KEY_", n)], a.spec.Env[fmt.Sprint("GIT_CONFIG_VALUE_", n)] = setting[0], setting[1]
		a.spec.Env[counter] = strconv.FormatUint(n+1, 10)
	}
	return nil
}
