package cli

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// changeCommands deal with what sandboxes have written to copy-on-write workspaces.
func (a *app) changeCommands() []*cobra.Command {
	return []*cobra.Command{a.changesCommand(), a.diffCommand(), a.applyCommand(), a.discardCommand()}
}

func (a *app) changesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "changes [flags]",
		Short:   "List the change sets of --cow sandboxes",
		Long:    "Changes lists the live sandboxes that have --cow, and the ended ones whose changes\nare kept until they are applied or discarded.",
		Example: "  supctl changes\n  supctl changes -o json",
		Args:    operands(),
	}
	asJSON := outputFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only ids")
	cmd.MarkFlagsMutuallyExclusive("quiet", "output")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		sets, err := a.client.ChangeSets(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return writeJSON(a.stdout, &cordonv1.ListChangeSetsResponse{ChangeSets: sets})
		}
		var t table
		if !*quiet {
			t.row("ID", "NAME", "STATE", "AGE", "OWNER", "WORKSPACE")
		}
		for _, set := range sets {
			if *quiet {
				t.row(set.GetSandboxId())
			} else {
				t.row(set.GetSandboxId(), set.GetName(), choose(set.GetLive(), "live", "kept"), age(set.GetCreateTime()), set.GetOwnerUid(), set.GetWorkspace())
			}
		}
		return t.writeTo(a.stdout)
	}
	return cmd
}

func (a *app) diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff ID [PATH...] [flags]",
		Short: "Show what a --cow sandbox has changed",
		Long: `Diff lists where the sandbox's workspace differs from the host's, flags files that
the host might execute or obey, and marks those that the host has changed too.
Each PATH is relative to the workspace.`,
		Example: "  supctl diff dev\n  supctl diff dev --patch src\n  supctl diff dev -o json | jq -r .digest",
		Args:    operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.DiffChangesRequest{}, outputFlag(cmd)
	cmd.Flags().BoolVarP(&req.Patch, "patch", "p", false, "show the content too, as a unified diff")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Paths = args[1:]
		// All of it is fetched first: a pager must not keep the set busy.
		all := &cordonv1.DiffChangesResponse{}
		all.Digest, err = a.client.Sandbox(args[0]).DiffChanges(cmd.Context(), req, func(change *cordonv1.Change) error {
			all.Changes = append(all.Changes, change)
			return nil
		})
		switch {
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, all)
		case len(all.GetChanges()) == 0:
			a.sayf("no changes")
			return nil
		case req.GetPatch():
			err = writePatches(a.stdout, all.GetChanges())
		default:
			err = changeTable(all.GetChanges()).writeTo(a.stdout)
		}
		if err == nil {
			a.sayf("%s", tally(all.GetChanges()))
			a.sayf("to apply exactly these: %s", a.commandLine("apply --digest "+all.GetDigest(), args))
		}
		return err
	}
	return cmd
}

// commandLine returns a further supctl command, ready to paste.
func (a *app) commandLine(verb string, args []string) string {
	words := []string{a.supctl(), verb}
	for _, arg := range args {
		if strings.HasPrefix(arg, "-") {
			arg = "./" + arg
		}
		words = append(words, shellQuote(arg))
	}
	return strings.Join(words, " ")
}

func (a *app) applyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply ID [PATH...] [flags]",
		Short: "Write a --cow sandbox's changes to the host",
		Long: `Apply writes the sandbox's changes to its workspace on the host, as you. If the host
has changed any of the same files since the launch, it writes nothing. It is safe to
repeat. A sandbox that is running is frozen meanwhile, but may have changed files
since you looked: give the digest from diff to rule that out.`,
		Example: "  supctl apply dev\n  supctl apply dev src README.md\n  supctl apply dev --digest \"$digest\"",
		Args:    operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.ApplyChangesRequest{}, outputFlag(cmd)
	cmd.Flags().Var(setString(&req.Digest), "digest", "write nothing unless the changes are still those for which diff gave `DIGEST`")
	cmd.Flags().BoolVar(&req.Force, "force", false, "overwrite what the host has changed meanwhile")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Paths = args[1:]
		done, err := a.client.Sandbox(args[0]).ApplyChanges(cmd.Context(), req)
		review := a.commandLine("diff", args[:1])
		switch {
		case errors.Is(err, client.ErrConflict) && req.GetDigest() == "" && !req.GetForce():
			a.sayf("%v", err)
			a.sayf("see `%s`; name the paths to apply, or overwrite the host's files with --force", review)
			return exitStatus(exitFailure)
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, done)
		}
		a.sayf("applied %s", plural(uint64(done.GetApplied()), "change"))
		if done.GetRemaining() > 0 {
			a.sayf("%s %s; see `%s`", plural(uint64(done.GetRemaining()), "change"),
				choose(done.GetSkipped() == done.GetRemaining(), "cannot be applied", "left"), review)
		}
		return nil
	}
	return cmd
}

func (a *app) discardCommand() *cobra.Command {
	return a.forEach(&cobra.Command{
		Use:     "discard ID...",
		Short:   "Drop the changes of ended --cow sandboxes",
		Long:    "Discard drops each ended sandbox's unapplied changes, for good. The host's files stay as they are.",
		Example: "  supctl discard dev",
	}, (*client.Sandbox).DiscardChanges)
}
