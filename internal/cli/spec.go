package cli

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// specFlag is a flag that edits a spec.
type specFlag struct {
	name, usage string
	apply       func(spec *cordonv1.Spec, value string) error
}

func specFlagTable() []specFlag {
	return []specFlag{
		{"name", "a `NAME` to use in place of the id", func(s *cordonv1.Spec, v string) error {
			s.Name = v
			return nil
		}},
		{"workspace", "work in a host directory: `DIR[:DST][:ro]`, at its own path by default (default: an empty one, which is not kept)", applyWorkspace},
		{"mount", "show a host path inside: `SRC[:DST][:ro|rw]`, read-only by default; repeatable", applyMount},
		{"tmpfs", "add a private directory in memory: `DST:SIZE`; repeatable", applyTmpfs},
		{"hide", "cover `PATH` with an empty one; relative to the workspace; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&s.Hide)(v)
		}},
		{"protect", "make `PATH` read-only; relative to the workspace; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&s.Protect)(v)
		}},
		{"hold", "also hold writes to `PATTERN` for review, at any depth, or to an absolute host path; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&s.Hold)(v)
		}},
		{"unguarded", "let commands write hooks, agents' settings and the other files that the host obeys", func(s *cordonv1.Spec, v string) error {
			return applyBool(&s.Unguarded, v)
		}},
		{"filesystem", "how much of the host can be read: `MODE` is scoped (default) or full", func(s *cordonv1.Spec, v string) error {
			n, err := specfile.ParseEnum(cordonv1.FilesystemMode(0).Descriptor(), v)
			s.Filesystem = cordonv1.FilesystemMode(n)
			return err
		}},
		{"cow", "keep writes to the workspace apart, for diff and apply", func(s *cordonv1.Spec, v string) error {
			return applyBool(&ensure(&s.Workspace).CopyOnWrite, v)
		}},
		{"image", "use `REF` as the root filesystem: a registry reference, or a path that starts with /, ./ or ~", applyImage},
		{"root", "with --image, be uid 0 inside, so that packages can be installed", func(s *cordonv1.Spec, v string) error {
			return applyBool(&ensure(&s.Image).Root, v)
		}},
		{"git", "what is seen of the workspace's .git: `MODE` is readonly (default), private, hidden or shared", func(s *cordonv1.Spec, v string) error {
			n, err := specfile.ParseEnum(cordonv1.GitMode(0).Descriptor(), v)
			ensure(&s.Workspace).Git = cordonv1.GitMode(n)
			return err
		}},
		{"network", "`MODE` is none, allowlist or public (default: allowlist with --allow or --ask, else none)", func(s *cordonv1.Spec, v string) error {
			n, err := specfile.ParseEnum(cordonv1.NetworkMode(0).Descriptor(), v)
			ensure(&s.Network).Mode = cordonv1.NetworkMode(n)
			return err
		}},
		{"allow", "allow a `RULE` such as a.test, '*.a.test:443' or localhost:5432; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&ensure(&s.Network).Allow)(v)
		}},
		{"deny", "refuse a `RULE` even if it is allowed; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&ensure(&s.Network).Deny)(v)
		}},
		{"allow-private", "let allowed names lead to the private addresses in `CIDR`; repeatable", func(s *cordonv1.Spec, v string) error {
			return appendString(&ensure(&s.Network).AllowPrivate)(v)
		}},
		{"ask", "hold connections to unlisted hosts until they are approved or rejected", func(s *cordonv1.Spec, v string) error {
			return applyBool(&ensure(&s.Network).Ask, v)
		}},
		{"ask-timeout", "refuse a held connection after `DURATION` (default: 60s)", func(s *cordonv1.Spec, v string) error {
			return applyDuration(&ensure(&s.Network).AskTimeout, v)
		}},
		{"max-send", "send at most `SIZE` to all hosts together", func(s *cordonv1.Spec, v string) (err error) {
			ensure(&s.Network).MaxSendBytes, err = parseSize(v, leastBareQuota)
			return err
		}},
		{"max-send-per-host", "send at most `SIZE` to each host", func(s *cordonv1.Spec, v string) (err error) {
			ensure(&s.Network).MaxSendBytesPerHost, err = parseSize(v, leastBareQuota)
			return err
		}},
		{"broker", "relay 127.0.0.1:8787 inside to `UPSTREAM`: unix:PATH or HOST:PORT", func(s *cordonv1.Spec, v string) (err error) {
			ensure(&s.Broker).Upstream, err = specfile.Upstream(v, ".")
			return err
		}},
		{"route", routeUsage, applyRoute},
		{"memory", "limit memory and swap to `SIZE`, such as 512MiB", func(s *cordonv1.Spec, v string) (err error) {
			ensure(&s.Limits).MemoryBytes, err = parseSize(v, leastBareMemory)
			return err
		}},
		{"pids", "limit processes and threads to `N`", applyPids},
		{"cpus", "limit CPU time to `N` processors, such as 0.5", applyCPUs},
		{"env", "set a variable: `K[=V]`, where K alone passes on its value here; repeatable", func(s *cordonv1.Spec, v string) error {
			return applyEntry(&s.Env, parseEnv, v)
		}},
		{"label", "attach `K=V` to the sandbox and its events; repeatable", func(s *cordonv1.Spec, v string) error {
			return applyEntry(&s.Labels, parseLabel, v)
		}},
		{"user", "run as `UID[:GID]`; only root may name somebody else", applyUser},
		{"max-age", "end the sandbox `DURATION` after its launch", func(s *cordonv1.Spec, v string) error {
			return applyDuration(&ensure(&s.Lifetime).MaxAge, v)
		}},
		{"idle-timeout", "end the sandbox after `DURATION` with nothing running", func(s *cordonv1.Spec, v string) error {
			return applyDuration(&ensure(&s.Lifetime).IdleTimeout, v)
		}},
	}
}

// Below these, a size with no unit is taken for a slip.
const (
	leastBareMemory = 4 << 20
	leastBareQuota  = 1 << 10
)

// specFlags collects the SPEC flags. They are applied after the file has been
// read, wherever -f stands among them.
type specFlags struct {
	cmd      *cobra.Command
	file     string
	trusted  bool
	edits    []func(*cordonv1.Spec) error
	profiles []string
}

func addSpecFlags(cmd *cobra.Command) *specFlags {
	f, flags := &specFlags{cmd: cmd}, cmd.Flags()
	flags.SortFlags = false
	flags.VarP(flagFunc(func(path string) error {
		if f.file != "" {
			return errors.New("only one spec file can be given")
		}
		f.file = path
		return nil
	}), "file", "f", "read the spec from a YAML or JSON `FILE`; flags add to it and override it")
	flags.BoolVar(&f.trusted, "trust", false, "let the spec file reach beyond its repository this once, as in CI; see supctl trust")
	flags.Var(appendString(&f.profiles), "profile", "set up for the agent or toolchain `NAME`, or auto; see supctl profile ls; repeatable")
	_ = cmd.RegisterFlagCompletionFunc("profile", completeProfiles(profile.Auto)) // It fails only for a flag that does not exist.

	for _, flag := range specFlagTable() {
		flags.Var(flagFunc(func(value string) error {
			f.edits = append(f.edits, func(spec *cordonv1.Spec) error { return flag.edit(spec, value) })
			return nil
		}), flag.name, flag.usage)
	}
	for _, name := range []string{"ask", "cow", "root", "unguarded"} {
		flag := flags.Lookup(name)
		flag.NoOptDefVal, flag.Value = "true", boolFlag{flag.Value.(flagFunc)}
	}
	return f
}

// boolFlag is a flagFunc that the help shows without a value.
type boolFlag struct{ flagFunc }

func (boolFlag) Type() string { return "bool" }

func (f specFlag) edit(spec *cordonv1.Spec, value string) error {
	err := errors.New("the value is not UTF-8")
	if utf8.ValidString(value) {
		err = f.apply(spec, value)
	}
	if err == nil {
		return nil
	}
	if f.name == "route" {
		return usagef("--route: %w", err) // the value may hold a secret
	}
	if f.name == "env" {
		// The value may be a secret.
		value, _, _ = strings.Cut(value, "=")
	}
	return usagef("--%s %s: %w", f.name, shellQuote(value), err)
}

func (f *specFlags) spec() (_ *cordonv1.Spec, err error) {
	file := specfile.File{Spec: &cordonv1.Spec{}}
	if f.file != "" {
		if file, err = specfile.LoadFile(f.file); err != nil {
			return nil, err
		}
		if err := f.checkTrust(file); err != nil {
			return nil, err
		}
	}
	for _, edit := range f.edits {
		if err := edit(file.Spec); err != nil {
			return nil, err
		}
	}
	if image := file.Spec.GetImage(); image.GetRoot() && image.GetSource() == "" && image.GetReference() == "" {
		return nil, errors.New("--root needs --image")
	}
	if err := holdSpecFile(file.Spec, f.file); err != nil {
		return nil, err
	}
	return file.Spec, f.applyProfiles(file.Spec, append(f.profiles, file.Profiles...))
}

// ensure returns the message in *field, which it creates if need be.
func ensure[T any](field **T) *T {
	if *field == nil {
		*field = new(T)
	}
	return *field
}

// grant is SRC[:DST][:ro|rw]. A path with a colon needs a spec file.
type grant struct {
	source, target, access string
}

func parseGrant(text string) (g grant, err error) {
	parts := strings.Split(text, ":")
	if last := len(parts) - 1; last > 0 && (parts[last] == "ro" || parts[last] == "rw") {
		g.access, parts = parts[last], parts[:last]
	}
	if len(parts) > 2 || len(parts) == 2 && !strings.HasPrefix(parts[1], "/") {
		return g, errors.New("want a host path, then optionally :/path/inside, then optionally :ro or :rw")
	}
	if len(parts) == 2 {
		g.target = parts[1]
	}
	g.source, err = specfile.HostPath(parts[0], ".")
	return g, err
}

func applyWorkspace(spec *cordonv1.Spec, value string) error {
	g, err := parseGrant(value)
	workspace := ensure(&spec.Workspace)
	workspace.Source = g.source
	if g.target != "" {
		workspace.Target = g.target
	}
	if g.access != "" {
		workspace.ReadOnly = g.access == "ro"
	}
	return err
}

func applyMount(spec *cordonv1.Spec, value string) error {
	g, err := parseGrant(value)
	spec.Mounts = append(spec.Mounts, &cordonv1.Mount{Source: g.source, Target: g.target, Writable: g.access == "rw"})
	return err
}

func applyTmpfs(spec *cordonv1.Spec, value string) error {
	target, sizeText, _ := strings.Cut(value, ":")
	if !strings.HasPrefix(target, "/") || sizeText == "" {
		return errors.New("want a path inside and a size, as in /cache:1GiB")
	}
	size, err := parseSize(sizeText, leastBareMemory)
	spec.Tmpfs = append(spec.Tmpfs, &cordonv1.Tmpfs{Target: target, SizeBytes: size})
	return err
}

func applyBool(field *bool, value string) (err error) {
	if *field, err = strconv.ParseBool(value); err != nil {
		return errors.New("want true or false")
	}
	return nil
}

func applyDuration(field **durationpb.Duration, value string) error {
	duration, err := parseDuration(value)
	*field = durationpb.New(duration)
	return err
}

func applyEntry(into *map[string]string, parse func(string) (string, string, error), text string) error {
	key, value, err := parse(text)
	if err != nil {
		return err
	}
	if *into == nil {
		*into = map[string]string{}
	}
	(*into)[key] = value
	return nil
}

func applyPids(spec *cordonv1.Spec, value string) error {
	n, err := strconv.ParseUint(value, 10, 32)
	if err != nil || n == 0 {
		return errors.New("want a whole number above 0")
	}
	ensure(&spec.Limits).Pids = uint32(n)
	return nil
}

func applyCPUs(spec *cordonv1.Spec, value string) error {
	n, err := strconv.ParseFloat(value, 64)
	if err != nil || n <= 0 || math.IsNaN(n) || math.IsInf(n, 0) {
		return errors.New("want a number above 0, such as 2 or 0.5")
	}
	ensure(&spec.Limits).Cpus = n
	return nil
}

func applyUser(spec *cordonv1.Spec, value string) error {
	var ids []uint32
	for _, part := range strings.SplitN(value, ":", 2) {
		id, err := strconv.ParseUint(part, 10, 32)
		if err != nil {
			return fmt.Errorf("want numeric ids, as in 1000 or 1000:1000, not %q", part)
		}
		ids = append(ids, uint32(id))
	}
	spec.User = &cordonv1.User{Uid: ids[0]}
	if len(ids) == 2 {
		spec.User.Gid = proto.Uint32(ids[1])
	}
	return nil
}
