// Package snapshot is `supctl snapshot`, which saves, lists, removes, pushes and pulls the
// caller's snapshots. It runs with the user's rights.
package snapshot

import (
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// Command returns `supctl snapshot`, with its subcommands.
func Command(sess *session.Session) *cobra.Command {
	cmd := listCommand(sess, "snapshot [save|ls|update|rm|push|pull]")
	cmd.Short = "Save, list, remove, push and pull snapshots"
	cmd.Long = `A snapshot is a sandbox's own files at one instant: its root's changes, its home and its
private workspace. It is yours alone, and never changes. Start from one with --from NAME.`
	cmd.Example = "  supctl snapshot save dev ready\n  supctl run --from ready -- make test\n  supctl snapshot rm ready"
	cmd.SuggestFor = []string{"snapshots", "commit"}
	for _, sub := range []*cobra.Command{saveCommand(sess), listCommand(sess, "ls [flags]"), updateCommand(sess), removeCommand(sess), pushCommand(sess), pullCommand(sess)} {
		sub.DisableFlagsInUseLine = true
		cmd.AddCommand(sub)
	}
	return cmd
}

func listCommand(sess *session.Session, use string) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: "List snapshots", Example: "  supctl snapshot ls -o json", Args: cmdline.Operands()}
	req, asJSON := &cordonv1.ListSnapshotsRequest{}, cmdline.OutputFlag(cmd)
	cmd.Flags().BoolVar(&req.AllOwners, "all-owners", false, "list every caller's snapshots; admins only")
	specflag.AddLabels(cmd, &req.Labels, "only snapshots labelled `K=V`; repeatable")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		snapshots, err := sess.Client.Snapshots(cmd.Context(), req)
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, &cordonv1.ListSnapshotsResponse{Snapshots: snapshots})
		}
		var t output.Table
		t.Row("NAME", "SIZE", "MEMORY", "AGE", "SOURCE", "IMAGE", "OWNER", "LABELS")
		for _, s := range snapshots {
			t.Row(s.GetName(), strings.ReplaceAll(humanize.IBytes(s.GetSizeBytes()), " ", ""), map[bool]string{true: "yes", false: "no"}[s.GetHasMemory()], output.Age(s.GetCreateTime()), s.GetSource(), s.GetImage(), s.GetOwnerUid(), output.LabelList(s.GetLabels()))
		}
		return t.Print(sess.Stdout)
	}
	return cmd
}

func updateCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "update NAME [flags]",
		Short:   "Change a snapshot's labels and annotations",
		Example: "  supctl snapshot update ready --label stage=tested",
		Args:    cmdline.Operands("NAME"),
	}
	change := specflag.AddMetadata(cmd, true)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		_, err := sess.Client.UpdateSnapshot(cmd.Context(), args[0], change)
		return err
	}
	return cmd
}

func removeCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "rm NAME... [flags]",
		Short:      "Remove snapshots; what was made from them is unharmed",
		Example:    "  supctl snapshot rm ready\n  sudo supctl snapshot rm --owner 1000 ready",
		SuggestFor: []string{"remove", "delete", "prune"},
		Args:       cmdline.Operands("NAME..."),
	}
	var owner *uint32
	cmd.Flags().Var(cmdline.SetUID(&owner), "owner", "remove the snapshots of `UID`; admins only")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		var errs []error
		for _, name := range names {
			errs = append(errs, sess.Client.RemoveSnapshot(cmd.Context(), &cordonv1.RemoveSnapshotRequest{Name: name, OwnerUid: owner}))
		}
		return errors.Join(errs...)
	}
	return cmd
}

func pushCommand(sess *session.Session) *cobra.Command {
	return &cobra.Command{
		Use:     "push NAME REFERENCE",
		Short:   "Write a snapshot to a registry, and print its reference by digest",
		Long:    "Push uses the login that Docker has saved for the registry. It leaves out saved processes.",
		Example: "  supctl snapshot push ready registry.example/team/ready:v1",
		Args:    cmdline.Operands("NAME", "REFERENCE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			credentials, err := sess.Credentials(cmd.Context(), args[1])
			if err != nil {
				return err
			}
			pushed, err := sess.Client.PushSnapshot(cmd.Context(), &cordonv1.PushSnapshotRequest{Name: args[0], Reference: args[1], Credentials: credentials})
			if err != nil {
				return err
			}
			snapshots, _ := sess.Client.Snapshots(cmd.Context(), nil) // They serve only the notice.
			if slices.ContainsFunc(snapshots, func(s *cordonv1.Snapshot) bool { return s.GetName() == args[0] && s.GetHasMemory() }) {
				sess.Sayf("only the files were pushed: the snapshot's processes can go on only on this machine")
			}
			return sess.Println(pushed)
		},
	}
}

func saveCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "save ID NAME [flags]",
		Short:   "Store a sandbox's files under a name",
		Long:    "The sandbox needs --keep or --disk. It may be running, paused or stopped.\nUnder gVisor the snapshot has its processes too.",
		Example: "  supctl snapshot save dev ready",
		Args:    cmdline.Operands("ID", "NAME"),
	}
	metadata := specflag.AddMetadata(cmd, false)
	filesOnly := cmd.Flags().Bool("files-only", false, "leave out the processes of a gVisor sandbox")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		sandbox := sess.Client.Sandbox(args[0])
		record, err := sandbox.Get(cmd.Context())
		if err == nil {
			_, err = sandbox.SaveSnapshotWith(cmd.Context(), &cordonv1.SaveSnapshotRequest{Name: args[1], Labels: metadata.GetLabels(), Annotations: metadata.GetAnnotations(), FilesOnly: *filesOnly})
		}
		if places := session.OutsideDisk(record.GetSpec()); err == nil && places != "" {
			sess.Sayf("the snapshot leaves out what is not on the sandbox's disk: %s", places)
		}
		return err
	}
	return cmd
}

func pullCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "pull REFERENCE [NAME] [flags]",
		Short:   "Fetch a snapshot from a registry, and print its name",
		Long:    "NAME is by default the last part of the repository's name.",
		Example: "  supctl snapshot pull registry.example/team/ready:v1\n  supctl snapshot pull registry.example/team/ready:v1 base",
		Args:    cmdline.Operands("REFERENCE", "[NAME]"),
	}
	metadata := specflag.AddMetadata(cmd, true)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		name := path.Base(args[0])
		if name = name[:strings.IndexAny(name+":", ":@")]; len(args) > 1 {
			name = args[1]
		}
		image, err := sess.Pull(cmd.Context(), &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: args[0]}, Refresh: true})
		if err == nil {
			_, err = sess.Client.ImportSnapshotWith(cmd.Context(), &cordonv1.ImportSnapshotRequest{Digest: image.GetDigest(), Name: name, Metadata: metadata})
		}
		if err != nil {
			return err
		}
		return sess.Println(name)
	}
	return cmd
}
