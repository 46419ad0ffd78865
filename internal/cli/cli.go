// Package cli is the supctl command. It runs with the user's rights, and reaches
// the supervisor only through package client.
//
// Stdout carries only what a command was asked to produce. Whatever supctl has
// to say goes to stderr, and is escaped, since some of it comes from workloads.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/model/version"
)

// app is the state of one invocation.
type app struct {
	stdin          *os.File
	stdout, stderr io.Writer
	socket         string
	client         *client.Client
}

// Main runs supctl with the arguments after the program's name, and returns its exit code.
func Main(args []string, stdin *os.File, stdout, stderr io.Writer) int {
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	var root *cobra.Command
	if len(args) > 0 && args[0] == "run" {
		// A run may be made for each tool call, so it builds no command but its own.
		go warmMessages()
		root = a.bareRoot()
		addGroup(root, "Sandboxes", a.runCommand())
	} else {
		root = a.rootCommand()
	}
	root.SetArgs(append([]string{}, args...))
	cmd, err := root.ExecuteC()
	if a.client != nil {
		// An exit does as much, without waiting for the supervisor's goodbye.
		defer func() { go a.client.Close() }()
	}
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	a.sayf("%v", err)
	// Before there is a client, only cobra's own checks can have failed.
	if _, usage := errors.AsType[usageError](err); usage || a.client == nil {
		a.sayf("see `%s --help`", cmd.CommandPath())
	}
	return exitFailure
}

func (a *app) bareRoot() *cobra.Command {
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
			a.client, err = client.New(a.socket)
			return err
		},
		RunE: helpOrSuggest,
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.Flags().Bool("version", false, "print supctl's version")
	root.PersistentFlags().StringVar(&a.socket, "socket", "",
		"the supervisor's socket at `PATH` (default: $CORDON_SOCKET, or "+client.DefaultSocket+")")
	return root
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
		cmd.DisableFlagsInUseLine = true
		root.AddCommand(cmd)
	}
}

func (a *app) rootCommand() *cobra.Command {
	root := a.bareRoot()
	addGroup(root, "Sandboxes", a.runCommand(), a.launchCommand(), a.mcpCommand(), a.teardownCommand(), a.lsCommand(),
		a.inspectCommand(), a.statsCommand(), a.topCommand(), a.pauseCommand(), a.resumeCommand(), a.scheduleCommand())
	addGroup(root, "Commands", a.execCommand(), a.psCommand(), a.attachCommand(), a.killCommand(), a.waitCommand())
	addGroup(root, "Network", a.countersCommand(), a.eventsCommand(), a.allowCommand(), a.denyCommand(), a.revokeCommand(),
		a.approveCommand(), a.rejectCommand(), a.suggestCommand(), a.rotateCommand(), a.forwardCommand())
	addGroup(root, "Files", append(a.changeCommands(), a.cpCommand(), a.gitCommand(), a.imagesCommand())...)
	addGroup(root, "Installation", a.profileCommand(), a.trustCommand(), a.doctorCommand(), a.versionCommand())
	a.addHelp(root)
	return root
}

// helpOrSuggest runs a command that only has others beneath it.
func helpOrSuggest(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return cmd.Help()
	}
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		return usagef("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
	}
	return usagef("unknown command %q", args[0])
}

// sayf writes one line to the user. If stderr fails there is nowhere to say so.
func (a *app) sayf(format string, args ...any) {
	_, _ = io.WriteString(a.stderr, "supctl: "+escape(fmt.Sprintf(format, args...))+"\n")
}

func (a *app) sayAll(lines []string) {
	for _, line := range lines {
		a.sayf("%s", line)
	}
}

// supctl returns how the user would start a further command against the same supervisor.
func (a *app) supctl() string {
	if a.socket == "" {
		return "supctl"
	}
	return "supctl --socket " + shellQuote(a.socket)
}

// usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// operands checks the arguments against their names in the usage line, such as
// "ID", "[PORT]" or "RULE...", so that the error can name what is missing.
func operands(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
			return usagef("missing %s", strings.TrimSuffix(names[len(args)], "..."))
		}
		for i, arg := range args {
			if i >= len(names) && (len(names) == 0 || !strings.Contains(names[len(names)-1], "...")) {
				return usagef("unexpected argument %q", arg)
			}
			if arg == "" {
				return usagef("%s is empty", strings.Trim(names[min(i, len(names)-1)], "[.]"))
			}
		}
		return nil
	}
}
