// Package specflag builds a sandbox's spec from supctl's command line: first the spec
// file, then the flags, then the profiles, which fill in only what is still unset. The
// table in table.go ties each flag to its field. The package runs with the user's rights.
package specflag

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/trust"
)

// Flags collects the flags that describe a sandbox. They are applied after the spec file
// has been read, wherever -f stands among them.
type Flags struct {
	sess     *session.Session
	file     string
	trusted  bool
	edits    []func(*cordonv1.Spec) error
	profiles []string
	quiet    []string
}

// Add registers the flags on cmd.
func Add(sess *session.Session, cmd *cobra.Command) *Flags {
	f, flags := &Flags{sess: sess}, cmd.Flags()
	flags.SortFlags = false
	flags.VarP(cmdline.Func(func(path string) error {
		if f.file != "" {
			return errors.New("only one spec file can be given")
		}
		f.file = path
		return nil
	}), "file", "f", "read the spec from a YAML or JSON `FILE`; flags add to it and override it")
	flags.BoolVar(&f.trusted, "trust", false, "let the spec file reach beyond its repository this once, as in CI; see supctl trust")
	flags.Var(cmdline.AppendString(&f.profiles), "profile", "set up for the agent or toolchain `NAME`, or auto; see supctl profile ls; repeatable")
	_ = cmd.RegisterFlagCompletionFunc("profile", CompleteProfiles(profile.Auto)) // It fails only for a flag that does not exist.

	for _, flag := range table() {
		record := cmdline.Func(func(value string) error {
			f.edits = append(f.edits, func(spec *cordonv1.Spec) error { return flag.edit(spec, value) })
			return nil
		})
		if flag.isSwitch() {
			flags.VarPF(boolFlag{record}, flag.name, "", flag.usage).NoOptDefVal = "true"
		} else {
			flags.Var(&valueFlag{Func: record}, flag.name, flag.usage)
		}
	}
	return f
}

// valueFlag is a flag value that remembers its last use.
type valueFlag struct {
	cmdline.Func
	last string
}

func (v *valueFlag) Set(value string) error {
	v.last = value
	return v.Func.Set(value)
}

func (v *valueFlag) String() string { return v.last }

// boolFlag is a flag value that the help shows without a value.
type boolFlag struct{ cmdline.Func }

func (boolFlag) Type() string { return "bool" }

// File returns the value of -f, or "".
func (f *Flags) File() string { return f.file }

// Workspace returns the directory that --workspace names on cmd's parsed command line, or "".
func Workspace(cmd *cobra.Command) (string, error) {
	value := cmd.Flags().Lookup("workspace").Value.String()
	if value == "" {
		return "", nil
	}
	m, err := parseMountArg(value)
	if err != nil {
		err = cmdline.Usagef("--workspace %s: %w", output.ShellQuote(value), err)
	}
	return m.source, err
}

// Spec builds the spec, once the command line has been parsed.
func (f *Flags) Spec(ctx context.Context) (*cordonv1.Spec, error) {
	file, err := f.Over(specfile.File{Spec: &cordonv1.Spec{}})
	if err != nil {
		return nil, err
	}
	_, err = f.ApplyProfiles(ctx, file.Spec, file.Profiles, nil)
	return file.Spec, err
}

// Over adds the spec file and then the flags to base. The profiles are listed, and not yet applied.
func (f *Flags) Over(base specfile.File) (specfile.File, error) {
	if f.file != "" {
		file, err := specfile.LoadFile(f.file)
		if err == nil {
			err = f.Consent(f.file, trust.Examine(f.file, file))
		}
		if err != nil {
			return base, err
		}
		base.Add(file)
	}
	for _, edit := range f.edits {
		if err := edit(base.Spec); err != nil {
			return base, err
		}
	}
	if image := base.Spec.GetImage(); image.GetRoot() && image.GetSource() == "" && image.GetReference() == "" && base.Spec.GetFromSnapshot() == "" {
		return base, errors.New("--root needs --image")
	}
	ImplyCopyOnWrite(base.Spec)
	base.Profiles = slices.Concat(f.profiles, base.Profiles)
	return base, holdSpecFile(base.Spec, f.file)
}

// ensure returns the message in *field, which it creates if need be.
func ensure[T any](field **T) *T {
	if *field == nil {
		*field = new(T)
	}
	return *field
}

// EndWithClient makes the sandbox of spec end when its client's connection closes.
func EndWithClient(spec *cordonv1.Spec) { ensure(&spec.Lifetime).EndsWithClient = true }

// ImplyCopyOnWrite makes the workspace of a nested or gVisor sandbox copy-on-write. The supervisor would do
// the same, but supctl's commands need to know where the writes go.
func ImplyCopyOnWrite(spec *cordonv1.Spec) {
	implied := spec.GetNested() || spec.GetIsolation() == cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	if w := spec.GetWorkspace(); implied && w.GetSource() != "" && !w.GetReadOnly() && w.GetGit() != cordonv1.GitMode_GIT_MODE_SHARED {
		w.CopyOnWrite = true
	}
}
