package cli

import (
	"fmt"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func (a *app) psCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ps ID [flags]",
		Short:   "List a sandbox's running and recently ended commands",
		Example: "  supctl ps dev\n  supctl ps dev -o json",
		Args:    operands("ID"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		commands, err := a.client.Sandbox(args[0]).Commands(cmd.Context())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, &cordonv1.ListCommandsResponse{Commands: commands})
		default:
			return commandTable(commands).writeTo(a.stdout)
		}
	}
	return cmd
}

func commandTable(commands []*cordonv1.CommandInfo) *table {
	const maxArgv = 120
	t := &table{}
	t.row("COMMAND", "PID", "STATE", "EXIT", "AGE", "MODE", "ARGV")
	for _, c := range commands {
		state, exit := "running", ""
		if result := c.GetResult(); result != nil {
			state, exit = enumName(result.GetOutcome()), fmt.Sprint(result.GetExitCode())
		}
		mode := choose(c.GetDetached(), "detached", "attached") + choose(c.GetTerminal(), ",tty", "")
		argv := []rune(escape(strings.Join(each(c.GetArgv(), func(arg []byte) string { return shellQuote(string(arg)) }), " ")))
		if len(argv) > maxArgv {
			argv = append(argv[:maxArgv], []rune("...")...)
		}
		t.row(c.GetId(), c.GetPid(), state, exit, age(c.GetStartTime()), mode, string(argv))
	}
	return t
}

func (a *app) killCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "kill ID COMMAND [flags]",
		Short:   "Send a signal to a command",
		Long:    "Kill signals a command's process group. KILL reaches all of its descendants.\nCOMMAND is an id from `exec --detach` or `ps`.",
		Example: "  supctl kill dev $server\n  supctl kill dev $server --signal KILL",
		Args:    operands("ID", "COMMAND"),
	}
	signal := syscall.SIGTERM
	cmd.Flags().VarP(flagFunc(func(value string) (err error) {
		signal, err = parseSignal(value)
		return err
	}), "signal", "s", "the `SIGNAL`, by name or number (default: TERM)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.client.Sandbox(args[0]).SignalCommand(cmd.Context(), args[1], signal)
	}
	return cmd
}

func (a *app) waitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "wait ID COMMAND [flags]",
		Short:   "Wait for a command to end, and exit with its code",
		Example: "  supctl wait dev $build && echo built\n  supctl wait dev $build -o json | jq .usage",
		Args:    operands("ID", "COMMAND"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		result, err := a.client.Sandbox(args[0]).WaitCommand(cmd.Context(), args[1])
		if err == nil && *asJSON {
			err = writeJSON(a.stdout, result)
		}
		if err != nil {
			return err
		}
		if result.GetOutcome() != cordonv1.Outcome_OUTCOME_EXITED || result.GetExitCode() != 0 {
			err = &client.ExitError{Result: result}
		}
		a.sayAll(explainDenials(result.GetDenials(), remedies{supctl: a.supctl(), sandbox: args[0]}))
		return a.exitLike(result, err)
	}
	return cmd
}
