package sandbox

import (
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// UpdateCommand returns `supctl update`.
func UpdateCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "update ID [flags]",
		Short:      "Change a sandbox's labels, annotations and lifetime",
		Long:       "The sandbox may be running, paused or stopped. What no flag names stays as it is.",
		Example:    "  supctl update dev --end-time 2h --end-action pause\n  supctl update dev --label stage=review --remove-label job\n  supctl update dev --no-end",
		SuggestFor: []string{"label", "extend"},
		Args:       cmdline.Operands("ID"),
	}
	req := &cordonv1.UpdateSandboxRequest{Metadata: specflag.AddMetadata(cmd, true)}
	changeLifetime := specflag.AddLifetime(cmd)
	noEnd := cmd.Flags().Bool("no-end", false, "drop the end time, the maximum age and the idle timeout that it has")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		record, err := sess.Client.Sandbox(args[0]).Get(cmd.Context())
		if err != nil {
			return err
		}
		old := record.GetSpec().GetLifetime()
		if req.Lifetime = (&cordonv1.Lifetime{}); !*noEnd {
			proto.Merge(req.GetLifetime(), old)
		}
		if changed, err := changeLifetime(req.GetLifetime()); err != nil {
			return err
		} else if !changed && !*noEnd {
			req.Lifetime = nil
		}
		_, err = sess.Client.Sandbox(record.GetId()).Update(cmd.Context(), req)
		return err
	}
	return cmd
}
