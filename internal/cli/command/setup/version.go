package setup

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/model/version"
)

// VersionCommand returns `supctl version`.
func VersionCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version [flags]",
		Short:   "Print the versions of supctl and, if it answers, the supervisor",
		Example: "  supctl version\n  supctl version -o json",
		Args:    cmdline.Operands(),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Saying why there is no answer is doctor's job.
		info, _ := getInfo(cmd.Context(), sess)
		if *asJSON {
			return output.WriteJSON(sess.Stdout, struct {
				Supctl     string `json:"supctl"`
				Supervisor string `json:"supervisor"`
			}{version.String(), info.GetVersion()})
		}
		var t output.Table
		t.Field("supctl", version.String())
		t.Field("supervisor", cmp.Or(info.GetVersion(), "unreachable (see `supctl doctor`)"))
		return t.Print(sess.Stdout)
	}
	return cmd
}
