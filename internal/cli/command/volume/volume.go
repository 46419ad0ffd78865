// Package volume is `supctl volume`, which makes, lists, enlarges and removes the caller's volumes. It
// runs with the user's rights.
package volume

import (
	"errors"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// Command returns `supctl volume`, with its subcommands.
func Command(sess *session.Session) *cobra.Command {
	cmd := listCommand(sess, "volume [create|ls|resize|rm]")
	cmd.Short = "Make, list, enlarge and remove volumes"
	cmd.Long = `A volume is a directory that is yours alone, and outlasts the sandboxes that use it.
The first launch with --volume NAME:DST makes it, and it stays until it is removed.`
	cmd.Example = "  supctl run --volume cache:/cache -- touch /cache/kept\n  supctl volume ls\n  supctl volume rm cache"
	cmd.SuggestFor = []string{"volumes"}
	for _, sub := range []*cobra.Command{createCommand(sess), listCommand(sess, "ls [flags]"), resizeCommand(sess), removeCommand(sess)} {
		sub.DisableFlagsInUseLine = true
		cmd.AddCommand(sub)
	}
	return cmd
}

func listCommand(sess *session.Session, use string) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: "List volumes", Example: "  supctl volume ls -o json", Args: cmdline.Operands()}
	req, asJSON := &cordonv1.ListVolumesRequest{}, cmdline.OutputFlag(cmd)
	cmd.Flags().BoolVar(&req.AllOwners, "all-owners", false, "list every caller's volumes; admins only")
	specflag.AddLabels(cmd, &req.Labels, "only volumes labelled `K=V`; repeatable")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		volumes, err := sess.Client.Volumes(cmd.Context(), req)
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, &cordonv1.ListVolumesResponse{Volumes: volumes})
		}
		var t output.Table
		t.Row("NAME", "USED", "SIZE", "AGE", "UNUSED", "SANDBOXES", "OWNER", "LABELS")
		for _, v := range volumes {
			size := func(n uint64) string {
				return output.Choose(v.GetSizeBytes() == 0, "", strings.ReplaceAll(humanize.IBytes(n), " ", ""))
			}
			t.Row(v.GetName(), size(v.GetUsedBytes()), size(v.GetSizeBytes()), output.Age(v.GetCreateTime()),
				output.Choose(len(v.GetSandboxes()) > 0, "", output.Age(v.GetUseTime())), strings.Join(v.GetSandboxes(), ","), v.GetOwnerUid(), output.LabelList(v.GetLabels()))
		}
		return t.Print(sess.Stdout)
	}
	return cmd
}

func createCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "create NAME [SIZE] [flags]",
		Short:   "Make an empty volume",
		Long:    "A volume with no SIZE grows between uses.",
		Example: "  supctl volume create cache 2GiB --label team=docs",
		Args:    cmdline.Operands("NAME", "[SIZE]"),
	}
	req := &cordonv1.CreateVolumeRequest{}
	specflag.AddLabels(cmd, &req.Labels, "set the label `K=V`; repeatable")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if req.Name = args[0]; len(args) > 1 {
			if req.SizeBytes, err = specfile.ParseSize(args[1]); err != nil {
				return cmdline.Usagef("%w", err)
			}
		}
		_, err = sess.Client.CreateVolume(cmd.Context(), req)
		return err
	}
	return cmd
}

func resizeCommand(sess *session.Session) *cobra.Command {
	return &cobra.Command{
		Use:     "resize NAME SIZE",
		Short:   "Enlarge a volume that no sandbox uses",
		Long:    "The volume keeps its files. From then on it has that size, and does not grow by itself.",
		Example: "  supctl volume resize cache 20GiB",
		Args:    cmdline.Operands("NAME", "SIZE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			size, err := specfile.ParseSize(args[1])
			if err != nil {
				return cmdline.Usagef("%w", err)
			}
			_, err = sess.Client.ResizeVolume(cmd.Context(), args[0], size)
			return err
		},
	}
}

func removeCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "rm NAME... [flags]",
		Short:      "Remove volumes that no sandbox uses, with their files",
		Example:    "  supctl volume rm cache\n  sudo supctl volume rm --owner 1000 cache",
		SuggestFor: []string{"remove", "delete", "prune"},
		Args:       cmdline.Operands("NAME..."),
	}
	var owner *uint32
	cmd.Flags().Var(cmdline.SetUID(&owner), "owner", "remove the volumes of `UID`; admins only")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		var errs []error
		for _, name := range names {
			if owner == nil {
				errs = append(errs, sess.Client.RemoveVolume(cmd.Context(), name))
			} else {
				errs = append(errs, sess.Client.RemoveVolumeOf(cmd.Context(), *owner, name))
			}
		}
		return errors.Join(errs...)
	}
	return cmd
}
