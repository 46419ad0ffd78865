package review

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// GitCommand returns `supctl git`, with its subcommands.
func GitCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "git COMMAND",
		Short:   "Hand back a sandbox's commits, and list or prune the refs under refs/cordon/",
		Example: "  supctl git ls\n  supctl git export dev",
		Args:    cmdline.Operands(),
		RunE: func(*cobra.Command, []string) error {
			return cmdline.Usagef("missing COMMAND: ls, prune, export or discard")
		},
	}
	cmd.AddCommand(gitListCommand(sess), gitPruneCommand(sess), gitExportCommand(sess), sess.ForEach(&cobra.Command{
		Use:     "discard ID...",
		Short:   "Delete the kept commits of ended sandboxes",
		Long:    "Discard deletes commits that were kept because they could not be handed back.\nRefs that have already arrived stay.",
		Example: "  supctl git discard 3f9a1c0d5e7b2468",
	}, func(sandbox *client.Sandbox, ctx context.Context) error {
		notices, err := sandbox.DiscardGitWithNotices(ctx)
		sess.SayAll(notices)
		return err
	}))
	return cmd
}

func gitExportCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export ID [flags]",
		Short: "Add a sandbox's new commits to the host's repository",
		Long: `Export adds the sandbox's new commits, stashes and LFS objects to the host's
repository, and lists their refs, which are under refs/cordon/ID/. Branches, index
and config stay as they are. With --git sync and no --cow, it brings the two sides
in step, and says how to merge what is left under refs/cordon/ID/.

A sandbox's end does the same. Export is for a look while it runs, and for commits
that were kept because that failed or the supervisor was killed.`,
		Example: "  supctl git export dev\n  supctl git export dev -o json | jq -r '.repositories[].refs[].name'",
		Args:    cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		export, err := sess.Client.Sandbox(args[0]).ExportGit(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, export)
		}
		sess.SayAll(export.GetNotices())
		var t output.Table
		for _, repository := range export.GetRepositories() {
			for _, ref := range repository.GetRefs() {
				t.Row(ref.GetObjectId(), ref.GetName(), repository.GetPath())
			}
		}
		return t.Print(sess.Stdout)
	}
	return cmd
}
