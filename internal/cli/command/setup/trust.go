package setup

import (
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/cli/trust"
)

// TrustCommand returns `supctl trust`.
func TrustCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trust FILE [--revoke]",
		Short: "Let a repository's spec file reach beyond the repository",
		Long: `A spec file in a repository may be a stranger's. One that asks for mounts, your variables
and files, loopback ports or waivers is refused until you have trusted it. Trust lists what
the file asks for, and holds until its content changes.

A project's .cordon.yaml, which "supctl agent" reads by itself, needs trust for all that it asks.`,
		Example: "  supctl trust sandbox.yaml\n  supctl trust --revoke sandbox.yaml",
		Args:    cmdline.Operands("FILE"),
	}
	revoke := cmd.Flags().Bool("revoke", false, "stop trusting the file")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		path := args[0]
		if *revoke {
			found, err := trust.Revoke(path)
			if err == nil {
				sess.Sayf("%s %s", path, output.Choose(found, "is no longer trusted", "was not trusted"))
			}
			return err
		}
		file, err := specfile.LoadFile(path)
		if err != nil {
			return err
		}
		request := trust.Examine(path, file)
		if filepath.Base(path) == project.SharedFile {
			request = trust.ExamineUnnamed(path, file)
		}
		if len(request.Asks) == 0 {
			sess.Sayf("%s needs no trust: it %s", path, output.Choose(request.Repository == "", "lies in no repository", "asks for nothing beyond its repository"))
			return nil
		}
		specflag.SayAsks(sess, path, request)
		if err := request.Record(); err != nil {
			return err
		}
		sess.Sayf("%s is trusted until it changes", path)
		return nil
	}
	return cmd
}
