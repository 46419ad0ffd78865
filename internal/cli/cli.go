// Package cli is the root of the supctl command: it assembles the commands in the packages
// beneath command/, runs one, and turns its error into an exit code. It runs with the
// user's rights, and reaches the supervisor only through package client.
package cli

import (
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/command/agent"
	"github.com/cordon/cordon/internal/cli/command/cp"
	"github.com/cordon/cordon/internal/cli/command/images"
	"github.com/cordon/cordon/internal/cli/command/mcp"
	"github.com/cordon/cordon/internal/cli/command/network"
	"github.com/cordon/cordon/internal/cli/command/review"
	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/command/sandbox"
	"github.com/cordon/cordon/internal/cli/command/schedule"
	"github.com/cordon/cordon/internal/cli/command/sdk"
	"github.com/cordon/cordon/internal/cli/command/setup"
	"github.com/cordon/cordon/internal/cli/command/snapshot"
	"github.com/cordon/cordon/internal/cli/command/top"
	"github.com/cordon/cordon/internal/cli/command/undo"
	"github.com/cordon/cordon/internal/cli/command/volume"
	"github.com/cordon/cordon/internal/cli/reword"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/model/version"
)

// Main runs supctl with the arguments after the program's name, and returns its exit code.
func Main(args []string, stdin *os.File, stdout, stderr io.Writer) int {
	sess := &session.Session{Stdin: stdin, Stdout: stdout, Stderr: stderr}
	if len(args) > 0 && args[0] == "run" {
		// A run may be made for each tool call, so it builds no command but its own.
		go run.WarmMessages()
		return execute(sess, rootWith(sess, run.Command(sess)), args)
	}
	return execute(sess, rootCommand(sess), args)
}

// MainMCP is Main for supctl-mcp, which has only the command mcp and carries it out with serve.
func MainMCP(serve mcp.ServeFunc, args []string, stdin *os.File, stdout, stderr io.Writer) int {
	sess := &session.Session{Stdin: stdin, Stdout: stdout, Stderr: stderr}
	return execute(sess, rootWith(sess, mcp.Command(sess, serve)), args)
}

// execute runs the command that args name, reports its error, and returns the exit code.
func execute(sess *session.Session, root *cobra.Command, args []string) int {
	root.SetArgs(append([]string{}, args...))
	cmd, err := root.ExecuteC()
	if sess.Client != nil {
		// Close would wait for the supervisor, and exiting closes the connection anyway.
		defer func() { go sess.Client.Close() }()
	}
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[cmdline.ExitStatus](err); ok {
		return int(status)
	}
	sess.Sayf("%v", cmdline.SuggestFlag(cmd, err))
	// Before there is a client, only cobra's own checks can have failed.
	if cmdline.IsUsage(err) || sess.Client == nil {
		sess.Sayf("see `%s --help`", cmd.CommandPath())
	}
	return cmdline.ExitFailure
}

// bareRoot returns the root command with its global flags and no subcommands.
func bareRoot(sess *session.Session) *cobra.Command {
	root := &cobra.Command{
		Use:   "supctl",
		Short: "Run commands in Cordon sandboxes",
		Long: `Supctl runs commands in sandboxes that a supervisor builds for it.

Wherever a command takes an ID, the sandbox's name or the first digits of its
id work too. Supctl exits with 125 for a usage error or a failure of its own.`,
		Example: `  supctl run --allow example.org -- curl -sS http://example.org/
  id=$(supctl launch --workspace .) && supctl exec $id -- make test
  supctl doctor`,
		Version:       version.String(),
		Args:          cobra.ArbitraryArgs,
		SilenceErrors: true,
		SilenceUsage:  true,

		SuggestionsMinimumDistance: 2,
		PersistentPreRunE: func(*cobra.Command, []string) (err error) {
			sess.Client, err = client.New(sess.Socket, reword.Option())
			return err
		},
		RunE: cmdline.HelpOrSuggest,
	}
	root.SetIn(sess.Stdin)
	root.SetOut(sess.Stdout)
	root.SetErr(sess.Stderr)
	root.Flags().Bool("version", false, "print supctl's version")
	root.PersistentFlags().StringVar(&sess.Socket, "socket", "",
		"the supervisor's socket at `PATH` (default: $CORDON_SOCKET, or "+client.DefaultSocket+")")
	return root
}

// rootWith returns the root with one command beneath it.
func rootWith(sess *session.Session, cmd *cobra.Command) *cobra.Command {
	root := bareRoot(sess)
	addGroup(root, "Sandboxes", cmd)
	return root
}

// addGroup adds commands to the root, under a heading of the help.
func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
		cmd.DisableFlagsInUseLine = true
		root.AddCommand(cmd)
	}
}

// rootCommand returns the root with every command beneath it.
func rootCommand(sess *session.Session) *cobra.Command {
	root := bareRoot(sess)
	addGroup(root, "Agents", append(agent.Commands(sess), undo.Command(sess))...)
	addGroup(root, "Sandboxes",
		run.Command(sess), sandbox.LaunchCommand(sess), mcp.Command(sess, mcp.ExecSibling), sandbox.TeardownCommand(sess),
		sandbox.LsCommand(sess), sandbox.InspectCommand(sess), sandbox.StatsCommand(sess), top.Command(sess),
		sandbox.StopCommand(sess), sandbox.StartCommand(sess), sandbox.ForkCommand(sess), sandbox.PauseCommand(sess), sandbox.ResumeCommand(sess),
		sandbox.UpdateCommand(sess), schedule.Command(sess))
	addGroup(root, "Commands",
		run.ExecCommand(sess), run.PsCommand(sess), run.AttachCommand(sess), run.KillCommand(sess),
		run.WaitCommand(sess))
	addGroup(root, "Network",
		network.CountersCommand(sess), network.EventsCommand(sess), network.AllowCommand(sess), network.DenyCommand(sess),
		network.RevokeCommand(sess), network.ApproveCommand(sess), network.RejectCommand(sess), network.SuggestCommand(sess),
		network.RotateCommand(sess), network.ForwardCommand(sess))
	addGroup(root, "Files",
		review.ChangesCommand(sess), review.DiffCommand(sess), review.ApplyCommand(sess), review.DiscardCommand(sess),
		cp.Command(sess), review.GitCommand(sess), images.Command(sess), volume.Command(sess), snapshot.Command(sess))
	addGroup(root, "Installation",
		setup.ProfileCommand(sess), setup.TrustCommand(sess), setup.DoctorCommand(sess), setup.VersionCommand(sess))
	root.AddCommand(sdk.Command(sess))
	addHelp(sess, root)
	return root
}
