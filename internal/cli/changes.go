package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// changeCommands deal with what sandboxes have written to copy-on-write workspaces.
func (a *app) changeCommands() []*cobra.Command {
	return []*cobra.Command{a.changesCommand(), a.diffCommand(), a.applyCommand(), a.discardCommand()}
}

func (a *app) changesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "changes [flags]",
		Short:   "List change sets: held files, and the changes of --cow sandboxes",
		Long:    "Changes lists the live sandboxes that have --cow or held files, and the ended ones\nwhose changes are kept until they are applied or discarded.",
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
			t.row("ID", "NAME", "STATE", "AGE", "OWNER", "WORKSPACE", "KIND")
		}
		for _, set := range sets {
			if *quiet {
				t.row(set.GetSandboxId())
			} else {
				t.row(set.GetSandboxId(), set.GetName(), choose(set.GetLive(), "live", "kept"), age(set.GetCreateTime()), set.GetOwnerUid(), set.GetWorkspace(),
					choose(set.GetHeld(), "held", "cow"))
			}
		}
		return t.writeTo(a.stdout)
	}
	return cmd
}

func (a *app) diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff ID [PATH...] [flags]",
		Short: "Show a sandbox's held files, or its changes under --cow",
		Long: `Diff lists where the sandbox's workspace differs from the host's, flags files that
the host might execute or obey, and marks those that the host has changed too.
Each PATH is relative to the workspace.`,
		Example: "  supctl diff dev\n  supctl diff dev --patch src\n  supctl diff dev -o json | jq -r .digest",
		Args:    operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.DiffChangesRequest{}, outputFlag(cmd)
	cmd.Flags().BoolVarP(&req.Patch, "patch", "p", false, "show the content too, as a unified diff")
	cmd.Flags().Var(setString(&req.To), "to", "compare with `DIR` in place of the workspace")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Paths = args[1:]
		if req.To, err = absoluteTarget(req.GetTo()); err != nil {
			return err
		}
		// All of it is fetched first: a pager must not keep the set busy.
		all, err := a.client.Sandbox(args[0]).Diff(cmd.Context(), req)
		if err != nil {
			return withoutUnusedTo(err, req.GetTo())
		}
		settleWithGit(cmd.Context(), all)
		switch {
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
			a.sayHowToApply(all, req.GetTo(), args)
		}
		return err
	}
	return cmd
}

// absoluteTarget returns the absolute path of --to, or "" if it was not given.
func absoluteTarget(to string) (string, error) {
	if to == "" {
		return "", nil
	}
	return specfile.HostPath(to, ".")
}

// withTarget adds --to to a verb, unless to is empty.
func withTarget(verb, to string) string {
	if to == "" {
		return verb
	}
	return verb + " --to " + shellQuote(to)
}

// sayHowToApply ends a diff that was asked for with to and args.
func (a *app) sayHowToApply(diff *cordonv1.DiffChangesResponse, to string, args []string) {
	if to == "" && diff.GetElsewhere() {
		if to = diff.GetDirectory(); to == "" {
			a.sayf("the workspace %s has gone, so nothing was compared with it", diff.GetChangeSet().GetWorkspace())
			a.sayf("to write these to another directory: %s", a.commandLine("apply --to DIR", args))
			return
		}
		a.sayf("%s is not the directory that the sandbox was given; it was compared as it is now", to)
	}
	a.sayf("to apply exactly these: %s", a.commandLine(withTarget("apply", to)+" --digest "+diff.GetDigest(), args))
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
since you looked: give the digest from diff to rule that out.

If the workspace was deleted, moved or cloned again, name a directory with --to.`,
		Example: "  supctl apply dev\n  supctl apply dev src README.md\n  supctl apply dev --to ~/new-clone\n  supctl apply dev --digest \"$digest\"",
		Args:    operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.ApplyChangesRequest{}, outputFlag(cmd)
	cmd.Flags().Var(setString(&req.Digest), "digest", "write nothing unless the changes are still those for which diff gave `DIGEST`")
	cmd.Flags().BoolVar(&req.Force, "force", false, "overwrite what the host has changed meanwhile")
	cmd.Flags().Var(setString(&req.To), "to", "write to `DIR`, such as a new clone, in place of the workspace")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Paths = args[1:]
		if req.To, err = absoluteTarget(req.GetTo()); err != nil {
			return err
		}
		box := a.client.Sandbox(args[0])
		done, err := box.ApplyChanges(cmd.Context(), req)
		if isFileConflict(err) && req.GetTo() != "" && !req.GetForce() {
			done, err = a.applyIfGitSettles(cmd.Context(), box, req, err)
		}
		review := a.commandLine(withTarget("diff", req.GetTo()), args[:1])
		switch {
		// The refusal of files that no diff has shown has its own advice, and --force is none.
		case isFileConflict(err) && req.GetDigest() == "" && !req.GetForce() && !strings.HasSuffix(err.Error(), "apply again"):
			a.sayf("%v", err)
			a.sayf("see `%s`; name the paths to apply, or overwrite the host's files with --force", review)
			return exitStatus(exitFailure)
		case err != nil:
			return withoutUnusedTo(err, req.GetTo())
		case *asJSON:
			return writeJSON(a.stdout, done)
		}
		a.sayf("applied %s", plural(uint64(done.GetApplied()), "change"))
		if done.GetRemaining() > 0 {
			a.sayf("%s %s; see `%s`", plural(uint64(done.GetRemaining()), "change"),
				choose(done.GetSkipped() == done.GetRemaining(), "cannot be applied", "left"), review)
		}
		if done.GetKept() {
			a.sayf("the changes are still kept, so that they can be applied to the workspace or a copy of it; drop them with `%s`", a.commandLine("discard", args[:1]))
		}
		return nil
	}
	return cmd
}

// withoutUnusedTo takes the field's name off an error that asks for --to, if that was not given.
func withoutUnusedTo(err error, to string) error {
	if failure, ok := errors.AsType[*client.Error](err); ok && to == "" && failure.Field == "to" {
		failure.Message = strings.TrimPrefix(failure.Message, "to: ")
	}
	return err
}

// isFileConflict tells a conflict over files from a workspace that has been replaced.
func isFileConflict(err error) bool {
	failure, ok := errors.AsType[*client.Error](err)
	return ok && errors.Is(err, client.ErrConflict) && failure.Field == ""
}

// applyIfGitSettles repeats an apply that failed with conflict, if git's history
// settles every conflict. The digest keeps it from overwriting anything else.
func (a *app) applyIfGitSettles(ctx context.Context, box *client.Sandbox, req *cordonv1.ApplyChangesRequest, conflict error) (*cordonv1.ApplyChangesResponse, error) {
	diff, err := box.Diff(ctx, &cordonv1.DiffChangesRequest{Paths: req.GetPaths(), To: req.GetTo()})
	if err != nil || settleWithGit(ctx, diff) == 0 {
		return nil, cmp.Or(err, conflict)
	}
	left := slices.DeleteFunc(diff.GetChanges(), func(c *cordonv1.Change) bool { return c.GetConflict() == "" || c.GetSkipReason() != "" })
	if len(left) == 0 {
		return box.ApplyChanges(ctx, &cordonv1.ApplyChangesRequest{Paths: req.GetPaths(), To: req.GetTo(), Force: true, Digest: cmp.Or(req.GetDigest(), diff.GetDigest())})
	}
	message := fmt.Sprintf("nothing was written, since the host has changes of its own: %q (%s)", changePath(left[0]), left[0].GetConflict())
	if len(left) > 1 {
		message += fmt.Sprintf(", and %d more", len(left)-1)
	}
	return nil, &client.Error{Reason: cordonv1.ErrorReason_ERROR_REASON_CONFLICT, Message: message}
}

func (a *app) discardCommand() *cobra.Command {
	return a.forEach(&cobra.Command{
		Use:     "discard ID...",
		Short:   "Drop the changes of ended --cow sandboxes",
		Long:    "Discard drops each ended sandbox's unapplied changes, for good. The host's files stay as they are.",
		Example: "  supctl discard dev",
	}, (*client.Sandbox).DiscardChanges)
}
