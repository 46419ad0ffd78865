package cli

import (
	"io"
	"slices"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
)

// applyProfiles comes after the flags, which win over what a profile says.
func (f *specFlags) applyProfiles(spec *cordonv1.Spec, names []string) error {
	if len(names) == 0 {
		return nil
	}
	applied, err := profile.Apply(f.cmd.Context(), profile.Env(spec), spec, names)
	f.voice().sayAll(applied.Notices)
	return err
}

func (f *specFlags) voice() *app { return &app{stderr: f.cmd.ErrOrStderr()} }

func (a *app) profileCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "profile",
		Short: "List, show and check the profiles of agents and toolchains",
		Long: `A profile sets a sandbox up for an agent or a toolchain; see --profile of run.
Your own go in ~/.config/cordon/profiles/NAME.yaml, and a machine's in ` + profile.SystemDir + `.`,
		Example:    "  supctl profile ls\n  supctl profile show claude-code\n  supctl profile check claude-code",
		SuggestFor: []string{"profiles"},
		Args:       operands(),
		RunE:       func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.profileLsCommand(), a.profileShowCommand(), a.profileCheckCommand())
	return cmd
}

func (a *app) catalog() (*profile.Catalog, error) {
	catalog, err := profile.NewCatalog(profile.Env(nil))
	if err == nil {
		a.sayAll(catalog.Notices)
	}
	return catalog, err
}

func completeProfiles(more ...string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		catalog, err := profile.NewCatalog(profile.Env(nil))
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		return append(catalog.Names(), more...), cobra.ShellCompDirectiveNoFileComp
	}
}

func (a *app) profileLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the profiles", Example: "  supctl profile ls -o json", SuggestFor: []string{"list"}, Args: operands()}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) (exit error) {
		catalog, err := a.catalog()
		if err != nil {
			return err
		}
		var t table
		t.row("NAME", "KIND", "BINARY", "ORIGIN", "DESCRIPTION")
		profiles := []*profile.Profile{}
		for _, name := range catalog.Names() {
			p, err := catalog.Get(name)
			if err != nil {
				a.sayf("%v", err)
				exit = exitStatus(exitFailure)
				continue
			}
			profiles = append(profiles, p)
			t.row(p.Name, p.Kind(), p.Binary, p.Origin, p.Description)
		}
		if *asJSON {
			err = writeJSON(a.stdout, map[string]any{"profiles": profiles})
		} else {
			err = t.writeTo(a.stdout)
		}
		if err != nil {
			return err
		}
		return exit
	}
	return cmd
}

func (a *app) profileShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "show NAME",
		Short:   "Print a profile's file",
		Example: "  supctl profile show codex >my-codex.yaml",
		Args:    operands("NAME"),

		ValidArgsFunction: completeProfiles(),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		catalog, err := a.catalog()
		if err != nil {
			return err
		}
		p, err := catalog.Get(args[0])
		switch {
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, p)
		}
		_, err = io.WriteString(a.stdout, p.Text)
		return err
	}
	return cmd
}

func (a *app) profileCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [NAME...]",
		Short: "Try profiles in a real sandbox, against a mock upstream",
		Long: `Check launches a sandbox with each profile, or with all, and shows that its key is
added outside and absent inside. It needs no key and no internet, and exits
with 1 if a step fails.`,
		Example: "  supctl profile check\n  supctl profile check my-agent -o json",
		Args:    operands("[NAME...]"),

		ValidArgsFunction: completeProfiles(),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		catalog, err := a.catalog()
		if err != nil {
			return err
		}
		if len(names) == 0 {
			names = catalog.Names()
		}
		var findings []profile.Finding
		for _, name := range names {
			findings = append(findings, profile.Check(cmd.Context(), a.client, profile.Env(nil), catalog, name)...)
		}
		if *asJSON {
			err = writeJSON(a.stdout, map[string]any{"checks": findings})
		} else {
			var t table
			for _, f := range findings {
				t.row(f.Outcome, f.Profile, f.Step, f.Detail)
			}
			err = t.writeTo(a.stdout)
		}
		if err == nil && slices.ContainsFunc(findings, func(f profile.Finding) bool { return f.Outcome == profile.Failed }) {
			return exitStatus(exitCheckFailed)
		}
		return err
	}
	return cmd
}
