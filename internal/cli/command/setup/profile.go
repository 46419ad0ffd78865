package setup

import (
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// ProfileCommand returns `supctl profile`, with its subcommands.
func ProfileCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "profile",
		Short: "List, show and check the profiles of agents and toolchains",
		Long: `A profile sets a sandbox up for an agent or a toolchain; see --profile of run.
Your own go in ~/.config/cordon/profiles/NAME.yaml, and a machine's in ` + profile.SystemDir + `.`,
		Example:    "  supctl profile ls\n  supctl profile show claude-code\n  supctl profile check claude-code",
		SuggestFor: []string{"profiles"},
		Args:       cmdline.Operands(),
		RunE:       func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(profileLsCommand(sess), profileShowCommand(sess), profileCheckCommand(sess))
	return cmd
}

func openCatalog(sess *session.Session) (*profile.Catalog, error) {
	catalog, err := profile.NewCatalog(profile.Env(nil))
	if err == nil {
		sess.SayAll(catalog.Notices)
	}
	return catalog, err
}

func profileLsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the profiles", Example: "  supctl profile ls -o json", SuggestFor: []string{"list"}, Args: cmdline.Operands()}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) (exit error) {
		catalog, err := openCatalog(sess)
		if err != nil {
			return err
		}
		var t output.Table
		t.Row("NAME", "KIND", "BINARY", "ORIGIN", "DESCRIPTION")
		profiles := []*profile.Profile{}
		for _, name := range catalog.Names() {
			p, err := catalog.Get(name)
			if err != nil {
				sess.Sayf("%v", err)
				exit = cmdline.ExitStatus(cmdline.ExitFailure)
				continue
			}
			profiles = append(profiles, p)
			t.Row(p.Name, p.Kind(), p.Binary, p.Origin, p.Description)
		}
		if *asJSON {
			err = output.WriteJSON(sess.Stdout, map[string]any{"profiles": profiles})
		} else {
			err = t.Print(sess.Stdout)
		}
		if err != nil {
			return err
		}
		return exit
	}
	return cmd
}

func profileShowCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "show NAME",
		Short:   "Print a profile's file",
		Example: "  supctl profile show codex >my-codex.yaml",
		Args:    cmdline.Operands("NAME"),

		ValidArgsFunction: specflag.CompleteProfiles(),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		catalog, err := openCatalog(sess)
		if err != nil {
			return err
		}
		p, err := catalog.Get(args[0])
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, p)
		}
		_, err = io.WriteString(sess.Stdout, p.Text)
		return err
	}
	return cmd
}

func profileCheckCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [NAME...]",
		Short: "Try profiles in a real sandbox, against a mock upstream",
		Long: `Check launches a sandbox with each profile, or with all, and shows that its key is
added outside and absent inside. It needs no key and no internet, and exits
with 1 if a step fails.`,
		Example: "  supctl profile check\n  supctl profile check my-agent -o json",
		Args:    cmdline.Operands("[NAME...]"),

		ValidArgsFunction: specflag.CompleteProfiles(),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		catalog, err := openCatalog(sess)
		if err != nil {
			return err
		}
		if len(names) == 0 {
			names = catalog.Names()
		}
		var findings []profile.Finding
		for _, name := range names {
			findings = append(findings, profile.Check(cmd.Context(), sess.Client, profile.Env(nil), catalog, name)...)
		}
		if *asJSON {
			err = output.WriteJSON(sess.Stdout, map[string]any{"checks": findings})
		} else {
			var t output.Table
			for _, f := range findings {
				t.Row(f.Outcome, f.Profile, f.Step, f.Detail)
			}
			err = t.Print(sess.Stdout)
		}
		if err == nil && slices.ContainsFunc(findings, func(f profile.Finding) bool { return f.Outcome == profile.Failed }) {
			return cmdline.ExitStatus(cmdline.ExitCheckFailed)
		}
		return err
	}
	return cmd
}
