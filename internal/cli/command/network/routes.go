package network

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// RotateCommand returns `supctl rotate`.
func RotateCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rotate ID NAME [flags]",
		Short:   "Replace the token of a running sandbox's secret or route",
		Long:    "Rotate gives a secret or a route a new token, which every later request carries.\nWith no flag, the file that it came from is read again.",
		Example: "  supctl rotate dev api --env API_KEY\n  pass show api | supctl rotate dev api --file /dev/stdin",
		Args:    cmdline.Operands("ID", "NAME"),
	}
	var env, file string
	cmd.Flags().Var(cmdline.SetString(&env), "env", "take the secret from the variable `NAME`")
	cmd.Flags().Var(cmdline.SetString(&file), "file", "take the secret from `FILE`")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var secret *cordonv1.Secret
		switch {
		case env != "" && file != "":
			return cmdline.Usagef("give only one of --env and --file")
		case env != "":
			secret, err = client.SecretFromEnv(env)
		case file != "":
			secret, err = specflag.SecretInFile(file)
		}
		if err != nil {
			return err
		}
		return sess.Client.Sandbox(args[0]).RotateSecret(cmd.Context(), args[1], secret, sess.SayAll)
	}
	return cmd
}

func routeUsageTable(routes []*cordonv1.RouteUsage) (t output.Table) {
	if len(routes) > 0 {
		t.Row("ROUTE", "REQUESTS", "REFUSED", "TX-BYTES", "RX-BYTES", "TOKENS-IN", "TOKENS-OUT", "ESTIMATED", "BUDGET")
	}
	for _, r := range routes {
		t.Row(r.GetName(), r.GetRequests(), r.GetRefusedRequests(), r.GetTxBytes(), r.GetRxBytes(),
			r.GetInputTokens(), r.GetOutputTokens(), r.GetEstimatedTokens(), output.Choose(r.GetMaxTokens() == 0, "-", fmt.Sprint(r.GetMaxTokens())))
	}
	return t
}
