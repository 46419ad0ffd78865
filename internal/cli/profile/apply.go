package profile

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// binDir holds links to the profiles' programs, and comes first on the PATH, or in an image last.
	binDir = spec.ProfileBinDir
	// homeDir is the home of a sandbox with files beneath "~". The usual one is
	// named after an account that only the supervisor knows.
	homeDir = "/run/home"
	// CacheDir holds the caches of an agent's project.
	CacheDir = "/run/cache"
	// refusal is a shell pipeline that reads URLs, and prints why the sandbox refuses their hosts. It fails if
	// it refuses none. An agent's web tool gets no such text itself, since its stderr is the screen.
	// The text has nothing that a JSON string would need escaped.
	refusal = "grep -oE 'https?://[[:alnum:].-]+' | cut -d/ -f3 | xargs -r getent ahostsv4 2>&1 | grep ^cordon:"
)

// Applied is the result of Apply, beside the changes to the spec.
type Applied struct {
	Notices []string
	// Quiet has rules for the requests that the programs make by themselves, and do well without.
	Quiet []string

	// The rest is for an Agent. Program is what to run, and Home what to write in the sandbox first.
	Program string
	Home    home.Content
	// Volumes maps short names to the directories inside that are to last.
	Volumes map[string]string
}

// applier adds profiles to one spec. The first value for a setting wins: the user's flags,
// then each profile before those that it includes.
type applier struct {
	Applied
	spec    *cordonv1.Spec
	env     *userenv.Env
	install *userenv.Installation
	store   *store
	// brought takes the place of install in an image, and launchers has the scripts that run its programs.
	brought   *userenv.Installation
	launchers map[string]string
	// files maps paths inside to their content.
	files map[string]string
	// defaults and logins are further files, and originals the user's own, for an agent's home.
	defaults, logins map[string]string
	originals        []home.Original
	// urls has the upstream of each route that is called at its real address.
	urls map[string]string
	// lookups has a function that returns the addresses of each host that has been looked up.
	lookups sync.Map
	// routes and secrets map the names that profiles have given to those profiles.
	routes, secrets map[string]string
	mergeSecret     MergeSecret
	// sensitive are host files with credentials, and tokens the credentials in use.
	sensitive, tokens []string
	// optional lets an agent or a token be missing. Check reports the one, and makes up the other.
	optional bool
	// agent is nil unless the profiles are for `supctl agent`.
	agent *Agent
	// detected has the toolchains that nobody named. One that fails is left out.
	detected map[string]bool
	// workspaceFiles has the names of the files that toolchains were detected among.
	workspaceFiles map[string]bool
}

// Env returns the process's environment, with the spec's workspace, its writable mounts and
// the given directories marked as untrusted.
func Env(s *cordonv1.Spec, untrusted ...string) *userenv.Env {
	untrusted = append(untrusted, s.GetWorkspace().GetSource(), s.GetLayout().GetOutputs().GetSource(), s.GetLayout().GetScratch().GetSource())
	for _, m := range s.GetMounts() {
		if m.GetWritable() {
			untrusted = append(untrusted, m.GetSource())
		}
	}
	return userenv.New(os.Environ(), slices.DeleteFunc(untrusted, func(dir string) bool { return dir == "" })...)
}

// Apply adds the named profiles to s, and the agent's unless that is nil. The notices are there
// even after an error.
func Apply(ctx context.Context, s *cordonv1.Spec, names []string, agent *Agent, merge MergeSecret) (Applied, error) {
	a := newApplier(Env(s, cmp.Or(agent, &Agent{}).Project), s)
	a.mergeSecret, a.agent = merge, agent
	profiles, err := a.choose(ctx, names)
	if err == nil {
		err = a.apply(ctx, profiles)
	}
	return a.Applied, err
}

// choose returns the profiles to apply, in order.
func (a *applier) choose(ctx context.Context, names []string) ([]*Profile, error) {
	catalog, err := NewCatalog(a.env)
	if err != nil {
		return nil, err
	}
	a.Notices = catalog.Notices
	if a.agent != nil {
		return a.chooseForAgent(catalog, names)
	}
	names, notices, err := catalog.choose(ctx, a.env, names, a.spec.GetWorkspace().GetSource())
	if a.Notices = append(a.Notices, notices...); err != nil {
		return nil, err
	}
	return catalog.Expand(names...)
}

func newApplier(env *userenv.Env, s *cordonv1.Spec) *applier {
	if s.Env == nil {
		s.Env = map[string]string{}
	}
	return &applier{
		spec: s, env: env, install: env.NewInstallation(), store: &store{env: env},
		files: map[string]string{}, routes: map[string]string{}, secrets: map[string]string{}, detected: map[string]bool{},
		defaults: map[string]string{}, logins: map[string]string{}, urls: map[string]string{},
		brought: env.NewImageInstallation(hostDir), launchers: map[string]string{},
	}
}

func (a *applier) apply(ctx context.Context, profiles []*Profile) error {
	if slices.ContainsFunc(profiles, func(p *Profile) bool { return p.Toolchain == toolchain.GitHubWrite }) {
		// The profile that writes can read too.
		profiles = slices.DeleteFunc(profiles, func(p *Profile) bool { return p.Toolchain == toolchain.GitHub })
	}
	tools := a.findTools(ctx, profiles)
	for _, p := range profiles {
		switch err := a.addProfile(ctx, p, tools[p]); {
		case err == nil, a.detected[p.Name] && errors.Is(err, userenv.ErrNotInstalled):
		case a.detected[p.Name]:
			a.Notices = append(a.Notices, fmt.Sprintf("%s is not set up: %v", p.Name, err))
		default:
			return fmt.Errorf("profile %s: %w", p.Name, err)
		}
	}
	if a.agent != nil {
		a.passCertificates()
		a.takeHomeFiles()
	}
	if err := cmp.Or(a.refuseStrays(), a.addMounts()); err != nil {
		return err
	}
	if a.agent != nil {
		a.passUserSettings()
	}
	return a.refuseLeaks()
}

func (a *applier) addProfile(ctx context.Context, p *Profile, t *tool) error {
	if err := a.addPrograms(ctx, p, t); err != nil {
		return err
	}
	if a.agent != nil {
		a.env = a.env.With(a.storedVariables(p))
		a.addSeeds(p)
		a.allow(p.AgentHosts...)
	}
	if err := a.addCredentials(ctx, p); err != nil {
		return err
	}
	a.protect(p.Protect)
	a.Quiet = append(a.Quiet, p.Quiet...)
	return a.addSettings(p)
}

// setEnv sets a variable, unless it is set or its name is "".
func (a *applier) setEnv(name, value string) {
	if _, set := a.spec.Env[name]; !set && name != "" {
		a.spec.Env[name] = value
	}
}

func (a *applier) addPrograms(ctx context.Context, p *Profile, t *tool) error {
	if errors.Is(t.err, userenv.ErrNotInstalled) && a.optional && p.Toolchain == "" {
		return nil
	}
	if a.hasImage() && p.Toolchain == "" {
		return a.bringIntoImage(ctx, p)
	}
	err := t.err
	if err == nil && !a.hasImage() {
		err = a.addInstallation(ctx, p, t.program)
	}
	if err != nil || t.answer == nil {
		return err
	}
	return a.addToolchain(ctx, p, t.answer)
}

// addInstallation adds the profile's program, unless that is "", and its companions.
func (a *applier) addInstallation(ctx context.Context, p *Profile, program string) error {
	var beside []string
	if program != "" {
		if err := a.install.Add(ctx, p.Binary, program); err != nil {
			return err
		}
		beside = []string{filepath.Dir(program)}
		for _, name := range p.Beside {
			a.install.ShowBeside(p.Binary, name)
		}
	}
	for _, name := range p.Companions {
		// A missing companion is skipped. The workload then fails as it would on the host.
		companion, err := a.env.Find(ctx, name, beside...)
		// An agent finds one of the system's without a link.
		if err != nil || p.Toolchain == "" && companion == "/usr/bin/"+name {
			continue
		}
		if err := a.install.Add(ctx, name, companion); err != nil {
			return err
		}
	}
	return nil
}

// expand replaces the references in one of a profile's texts.
func (a *applier) expand(p *Profile, text, workspace string) string {
	references := []string{"${placeholder}", Placeholder, "${workspace}", workspace, "${refusal}", refusal}
	for _, r := range p.Routes {
		references = append(references, routeReference(r.Name), cmp.Or(a.urls[r.Name], routeURL(r.Name)))
	}
	for _, s := range p.Secrets {
		references = append(references, secretReference(s.Name), toolchain.Placeholder(s.Name))
	}
	return strings.NewReplacer(references...).Replace(text)
}

func (a *applier) addSettings(p *Profile) error {
	for name, value := range p.Env {
		a.setEnv(name, a.expand(p, value, a.workspacePath()))
	}
	a.passEnv(p.PassEnv)
	if err := cmp.Or(a.addFiles(p, a.files, p.Files), a.addFiles(p, a.defaults, p.Defaults)); err != nil {
		return err
	}
	for _, file := range p.Mounts {
		source, err := specfile.HostPath(file, "/")
		if err != nil {
			return err
		}
		if _, err := os.Stat(source); err != nil {
			continue
		}
		if !a.env.Trusted(source) {
			return fmt.Errorf("mounts: %s lies in the repository or where the sandbox can write", source)
		}
		a.mount(source, a.inside(file))
	}
	if a.allow(p.Hosts...) && p.RealAddresses {
		a.network().RealAddresses = true
	}

	// Without a workspace there is no repository for a mode to apply to.
	if w := a.spec.GetWorkspace(); p.Git != "" && w.GetSource() != "" && w.GetGit() == 0 {
		mode, err := specfile.ParseEnum(w.Git.Descriptor(), p.Git)
		w.Git = cordonv1.GitMode(mode)
		return err
	}
	return nil
}

// workspacePath returns the working directory that commands will have.
func (a *applier) workspacePath() string {
	w := a.spec.GetWorkspace()
	if w.GetTarget() != "" || w.GetSource() == "" {
		return cmp.Or(w.GetTarget(), spec.DefaultWorkspace)
	}
	hostPath, err := filepath.EvalSymlinks(w.GetSource())
	if err != nil || !spec.CanHoldWorkspace(hostPath) && !spec.Within(spec.DefaultWorkspace, hostPath) {
		return spec.DefaultWorkspace
	}
	return hostPath
}

// escapeFor returns text as it is written between the double quotes of a JSON or TOML file.
func escapeFor(file, text string) string {
	if kind := path.Ext(file); kind != ".json" && kind != ".toml" {
		return text
	}
	quoted, _ := json.Marshal(text) // Any string can be encoded.
	return string(quoted[1 : len(quoted)-1])
}

// inside turns a path that may start with "~/" into one in the sandbox.
func (a *applier) inside(file string) string {
	rest, inHome := strings.CutPrefix(file, "~/")
	if !inHome {
		return path.Clean(file)
	}
	a.setEnv("HOME", homeDir)
	return path.Join(a.spec.Env["HOME"], rest)
}

// mount adds a read-only mount, unless another mount already shows the target.
func (a *applier) mount(source, target string) {
	if !slices.ContainsFunc(a.spec.Mounts, func(m *cordonv1.Mount) bool {
		taken := cmp.Or(m.GetTarget(), m.GetSource())
		return taken == target || source == target && taken == m.GetSource() && spec.Within(taken, target)
	}) {
		a.spec.Mounts = append(a.spec.Mounts, &cordonv1.Mount{Source: source, Target: target})
	}
}

func (a *applier) addMounts() (err error) {
	for file, content := range a.defaults {
		if a.files[file], err = home.Join(file, a.files[file], content); err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
	}
	for _, file := range slices.Sorted(maps.Keys(a.files)) {
		source, err := a.store.file(a.files[file])
		if err != nil {
			return err
		}
		a.mount(source, file)
	}
	if len(a.install.Programs) == 0 {
		return a.mountIntoImage()
	}
	for _, part := range a.install.Paths {
		a.mount(part, part)
	}
	a.hideSensitive(a.install)
	links, err := a.store.links(a.install.Programs)
	a.mount(links, binDir)
	if a.agent != nil && a.spec.Env["PATH"] == "" {
		a.spec.Env["PATH"] = a.userPath()
		// A login shell resets the PATH, and a profile's ~/.profile can restore it from this.
		a.setEnv("CORDON_PATH", a.spec.Env["PATH"])
	} else {
		a.spec.Env["PATH"] = binDir + ":" + cmp.Or(a.spec.Env["PATH"], spec.DefaultPath)
	}
	if a.install.Programs[a.Program] != "" {
		a.Program = path.Join(binDir, a.Program)
	}
	return err
}

// hideSensitive hides the files with credentials that an installation would show.
func (a *applier) hideSensitive(in *userenv.Installation) {
	for _, file := range a.sensitive {
		if file, err := filepath.EvalSymlinks(file); err == nil && in.Shows(file) && !slices.Contains(a.spec.Hide, file) {
			a.spec.Hide = append(a.spec.Hide, file)
		}
	}
}

// refuseLeaks refuses a variable that holds the token of a route or a secret, as after --env KEY,
// since those exist to keep it outside.
func (a *applier) refuseLeaks() error {
	for _, name := range slices.Sorted(maps.Keys(a.spec.Env)) {
		if slices.ContainsFunc(a.tokens, func(secret string) bool { return holds(a.spec.Env[name], secret) }) {
			return fmt.Errorf("the variable %s would carry a token into the sandbox; leave it out, since the profile has the token added outside", name)
		}
	}
	return nil
}

// holds reports whether text contains secret. A dummy key, such as "placeholder" for a
// local model, does not count.
func holds(text, secret string) bool {
	return !strings.Contains(Placeholder, secret) && route.Holds(text, secret)
}
