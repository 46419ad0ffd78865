// Package review has the supctl commands that bring a sandbox's work back to the host:
// changes, diff, apply, discard and git. It runs with the user's rights.
package review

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
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// ChangesCommand returns `supctl changes`.
func ChangesCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "changes [flags]",
		Short:   "List change sets: held files, and the changes of --cow sandboxes",
		Long:    "Changes lists the live sandboxes that have --cow or held files, and the ended ones\nwhose changes are kept until they are applied or discarded.",
		Example: "  supctl changes\n  supctl changes -o json",
		Args:    cmdline.Operands(),
	}
	asJSON := cmdline.OutputFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only ids")
	cmd.MarkFlagsMutuallyExclusive("quiet", "output")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		sets, err := sess.Client.ChangeSets(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, &cordonv1.ListChangeSetsResponse{ChangeSets: sets})
		}
		var t output.Table
		if !*quiet {
			t.Row("ID", "NAME", "STATE", "AGE", "OWNER", "WORKSPACE", "KIND")
		}
		for _, set := range sets {
			if *quiet {
				t.Row(set.GetSandboxId())
			} else {
				t.Row(set.GetSandboxId(), set.GetName(), output.Choose(set.GetLive(), "live", "kept"), output.Age(set.GetCreateTime()), set.GetOwnerUid(), set.GetWorkspace(),
					output.Choose(set.GetHeld(), "held", "cow"))
			}
		}
		return t.Print(sess.Stdout)
	}
	return cmd
}

// DiffCommand returns `supctl diff`.
func DiffCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff ID [PATH...] [flags]",
		Short: "Show a sandbox's held files, or its changes under --cow",
		Long: `Diff lists where the sandbox's workspace differs from the host's, flags files that
the host might execute or obey, and marks those that the host has changed too.
Each PATH is relative to the workspace. A directory that your git ignores is shown as
one line, unless you name it. With --git sync, diff also lists what apply will do to
your branches, tags, HEAD, stashes and git settings.`,
		Example: "  supctl diff dev\n  supctl diff dev --patch src\n  supctl diff dev -o json | jq -r .digest",
		Args:    cmdline.Operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.DiffChangesRequest{}, cmdline.OutputFlag(cmd)
	cmd.Flags().BoolVarP(&req.Patch, "patch", "p", false, "show the content too, as a unified diff")
	unfolded := cmd.Flags().BoolP("all", "a", false, "list what is in the directories that git ignores")
	cmd.Flags().Var(cmdline.SetString(&req.To), "to", "compare with `DIR` in place of the workspace")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Paths = args[1:]
		if req.To, err = absoluteTarget(req.GetTo()); err != nil {
			return err
		}
		// All of it is fetched first: a pager must not keep the set busy.
		all, err := sess.Client.Sandbox(args[0]).Diff(cmd.Context(), req)
		if err != nil {
			return withoutUnusedTo(err, req.GetTo())
		}
		clearConflictsWithGit(cmd.Context(), all)
		switch {
		case *asJSON:
			return output.WriteJSON(sess.Stdout, all)
		case len(all.GetChanges())+len(all.GetGitChanges()) == 0:
			sess.Sayf("no changes")
			return nil
		}
		shown := all.GetChanges()
		var folds []*fold
		if !*unfolded {
			shown, folds = foldIgnored(cmd.Context(), all, req.GetPaths())
		}
		if req.GetPatch() {
			err = writePatches(sess.Stdout, shown, folds)
		} else if len(all.GetChanges()) > 0 {
			err = changeTable(shown, folds).Print(sess.Stdout)
		}
		if err == nil {
			err = writeGitChanges(sess.Stdout, all)
		}
		if err == nil {
			if len(all.GetChanges()) > 0 {
				sess.Sayf("%s", summary(all.GetChanges()))
			}
			if n := len(all.GetGitChanges()); n > 0 {
				sess.Sayf("%s in git, which apply makes once no file is left to write", output.Plural(uint64(n), "change"))
			}
			if len(folds) > 0 {
				sess.Sayf("apply writes what git ignores too; to list it, name its directory or add --all")
			}
			sayHowToApply(sess, all, req.GetTo(), args)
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
	return verb + " --to " + output.ShellQuote(to)
}

// sayHowToApply prints the command that applies exactly this diff. to and args are the
// diff's own --to and arguments.
func sayHowToApply(sess *session.Session, diff *cordonv1.DiffChangesResponse, to string, args []string) {
	if to == "" && diff.GetElsewhere() {
		if to = diff.GetDirectory(); to == "" {
			sess.Sayf("the workspace %s has gone, so nothing was compared with it", diff.GetChangeSet().GetWorkspace())
			sess.Sayf("to write these to another directory: %s", commandLine(sess, "apply --to DIR", args))
			return
		}
		sess.Sayf("%s is not the directory that the sandbox was given; it was compared as it is now", to)
	}
	sess.Sayf("to apply exactly these: %s", commandLine(sess, withTarget("apply", to)+" --digest "+diff.GetDigest(), args))
}

// commandLine returns a further supctl command, ready to paste.
func commandLine(sess *session.Session, verb string, args []string) string {
	words := []string{sess.Supctl(), verb}
	for _, arg := range args {
		if strings.HasPrefix(arg, "-") {
			arg = "./" + arg
		}
		words = append(words, output.ShellQuote(arg))
	}
	return strings.Join(words, " ")
}

// ApplyCommand returns `supctl apply`.
func ApplyCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply ID [PATH...] [flags]",
		Short: "Write a sandbox's held files, or its changes under --cow, to the host",
		Long: `Apply writes the sandbox's held files, or its changes under --cow, to the host, as you.
If the host has changed any of the same files since the launch, it writes nothing. It is
safe to repeat. A sandbox that is running is frozen meanwhile, but may have changed
files since you looked: give the digest from diff to rule that out.

With --git sync, the sandbox's commits and branches arrive once all its changes have.

If the workspace was deleted, moved or cloned again, name a directory with --to.`,
		Example: "  supctl apply dev\n  supctl apply dev src README.md\n  supctl apply dev --to ~/new-clone\n  supctl apply dev --digest \"$digest\"",
		Args:    cmdline.Operands("ID", "[PATH...]"),
	}
	req, asJSON := &cordonv1.ApplyChangesRequest{}, cmdline.OutputFlag(cmd)
	cmd.Flags().Var(cmdline.SetString(&req.Digest), "digest", "write nothing unless the changes are still those for which diff gave `DIGEST`")
	cmd.Flags().BoolVar(&req.Force, "force", false, "overwrite what the host has changed meanwhile")
	cmd.Flags().Var(cmdline.SetString(&req.To), "to", "write to `DIR`, such as a new clone, in place of the workspace")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		req.Paths = args[1:]
		if req.To, err = absoluteTarget(req.GetTo()); err != nil {
			return err
		}
		box := sess.Client.Sandbox(args[0])
		done, err := box.ApplyChanges(cmd.Context(), req)
		if isFileConflict(err) && req.GetTo() != "" && !req.GetForce() {
			done, err = applyIfGitClears(cmd.Context(), box, req, err)
		}
		review := commandLine(sess, withTarget("diff", req.GetTo()), args[:1])
		switch {
		// The error for files that no diff has shown ends in its own advice, and --force
		// would not help.
		case isFileConflict(err) && req.GetDigest() == "" && !req.GetForce() && !strings.HasSuffix(err.Error(), "apply again"):
			sess.Sayf("%v", err)
			sess.Sayf("see `%s`; name the paths to apply, or overwrite the host's files with --force", review)
			return cmdline.ExitStatus(cmdline.ExitFailure)
		case err != nil:
			return withoutUnusedTo(err, req.GetTo())
		case *asJSON:
			return output.WriteJSON(sess.Stdout, done)
		}
		sess.Sayf("applied %s", output.Plural(uint64(done.GetApplied()), "change"))
		sess.SayAll(done.GetGit().GetNotices())
		if done.GetRemaining() > 0 {
			sess.Sayf("%s %s; see `%s`", output.Plural(uint64(done.GetRemaining()), "change"),
				output.Choose(done.GetSkipped() == done.GetRemaining(), "cannot be applied", "left"), review)
		}
		if done.GetKept() {
			sess.Sayf("the changes are still kept, so that they can be applied to the workspace or a copy of it; drop them with `%s`", commandLine(sess, "discard", args[:1]))
		}
		return nil
	}
	return cmd
}

// withoutUnusedTo removes the prefix "to: " from an error about that field, if the user
// gave no --to.
func withoutUnusedTo(err error, to string) error {
	if failure, ok := errors.AsType[*client.Error](err); ok && to == "" && failure.Field == "to" {
		failure.Message = strings.TrimPrefix(failure.Message, "to: ")
	}
	return err
}

// isFileConflict reports whether err is a conflict over files, and not over a workspace
// that has been replaced.
func isFileConflict(err error) bool {
	failure, ok := errors.AsType[*client.Error](err)
	return ok && errors.Is(err, client.ErrConflict) && failure.Field == ""
}

// applyIfGitClears repeats an apply that failed with a conflict, forced, if git's history
// clears every conflict. It passes the diff's digest, so that nothing else is overwritten.
func applyIfGitClears(ctx context.Context, box *client.Sandbox, req *cordonv1.ApplyChangesRequest, conflict error) (*cordonv1.ApplyChangesResponse, error) {
	diff, err := box.Diff(ctx, &cordonv1.DiffChangesRequest{Paths: req.GetPaths(), To: req.GetTo()})
	if err != nil || clearConflictsWithGit(ctx, diff) == 0 {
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

// DiscardCommand returns `supctl discard`.
func DiscardCommand(sess *session.Session) *cobra.Command {
	return sess.ForEach(&cobra.Command{
		Use:     "discard ID...",
		Short:   "Drop ended sandboxes' held files, or their changes under --cow",
		Long:    "Discard drops each ended sandbox's held files, or its unapplied changes under --cow,\nfor good, with any commits that wait for them. The host's files stay as they are.",
		Example: "  supctl discard dev",
	}, (*client.Sandbox).DiscardChanges)
}
