package remote

import (
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
)

func keysCommand() *cobra.Command {
	var file string
	printSecret := func(issue func(path, name string) (string, error)) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, args []string) error {
			secret, err := issue(file, args[0])
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), secret)
			}
			return err
		}
	}
	cmd := &cobra.Command{
		Use: "keys", Short: "Add, list and remove API keys", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(&cobra.Command{
		Use: "add NAME", Short: "Make a key, and print it", Args: cobra.ExactArgs(1), RunE: printSecret(keys.Add),
		Long: "Make a key, and print it. The file gets only its hash, so it cannot be printed again. A running server takes it at once.",
	}, &cobra.Command{
		Use: "rotate NAME", Short: "Give a key a new secret, and print it", Args: cobra.ExactArgs(1), RunE: printSecret(keys.Rotate),
		Long: "Give a key a new secret, and print it. The key keeps its sandboxes, snapshots and volumes, and its sandboxes keep their tokens.",
	}, &cobra.Command{
		Use: "ls", Short: "List the keys, with their limits", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return listKeys(cmd.OutOrStdout(), file) },
	}, &cobra.Command{
		Use: "rm NAME", Short: "Remove a key", Args: cobra.ExactArgs(1),
		Long: "Remove a key. Its sandboxes' tokens stop working, and they lose their network. Nothing that it has stored is deleted.",
		RunE: func(cmd *cobra.Command, args []string) error {
			id, err := keys.Remove(file, args[0])
			if err == nil {
				cmd.PrintErrf("Its paused sandboxes, snapshots and volumes stay until you delete them. They have the label %s=%s.\n", node.OwnerLabel, id)
			}
			return err
		},
	})
	for _, sub := range cmd.Commands() {
		keysFlag(sub, &file)
	}
	return cmd
}

func keysFlag(cmd *cobra.Command, file *string) {
	cmd.Flags().StringVar(file, "keys", "", "the `FILE` of API keys")
	cobra.CheckErr(cmd.MarkFlagRequired("keys"))
}

func listKeys(out io.Writer, file string) error {
	all, err := keys.Load(file)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAME\tID\tSANDBOXES\tMEMORY\tCPUS\tDISK\tRATE\tISOLATION\tNETWORK")
	for _, key := range all {
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%g\t%s\t%d/s\t%s\t%s\n", key.Name, key.ID, key.Sandboxes, humanize.IBytes(uint64(key.Memory)),
			key.CPUs, humanize.IBytes(uint64(key.Disk)), key.Rate, cmp.Or(key.Isolation, "default"), key.Network)
	}
	return table.Flush()
}
