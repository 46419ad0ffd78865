package run

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// PsCommand returns `supctl ps`.
func PsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ps ID [flags]",
		Short:   "List a sandbox's running and recently ended commands",
		Example: "  supctl ps dev\n  supctl ps dev -o json",
		Args:    cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		commands, err := sess.Client.Sandbox(args[0]).Commands(cmd.Context())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, &cordonv1.ListCommandsResponse{Commands: commands})
		default:
			return commandTable(commands).Print(sess.Stdout)
		}
	}
	return cmd
}

func commandTable(commands []*cordonv1.CommandInfo) *output.Table {
	const maxArgv = 120
	t := &output.Table{}
	t.Row("COMMAND", "PID", "STATE", "EXIT", "AGE", "MODE", "ARGV")
	for _, c := range commands {
		state, exit := "running", ""
		if result := c.GetResult(); result != nil {
			state, exit = output.EnumName(result.GetOutcome()), fmt.Sprint(result.GetExitCode())
		}
		mode := output.Choose(c.GetDetached(), "detached", "attached") + output.Choose(c.GetTerminal(), ",tty", "")
		argv := []rune(output.Escape(strings.Join(output.Map(c.GetArgv(), func(arg []byte) string { return output.ShellQuote(string(arg)) }), " ")))
		if len(argv) > maxArgv {
			argv = append(argv[:maxArgv], []rune("...")...)
		}
		t.Row(c.GetId(), c.GetPid(), state, exit, output.Age(c.GetStartTime()), mode, string(argv))
	}
	return t
}

// KillCommand returns `supctl kill`.
func KillCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "kill ID COMMAND [flags]",
		Short:   "Send a signal to a command",
		Long:    "Kill signals a command's process group. KILL reaches all of its descendants.\nCOMMAND is an id from `exec --detach` or `ps`.",
		Example: "  supctl kill dev $server\n  supctl kill dev $server --signal KILL",
		Args:    cmdline.Operands("ID", "COMMAND"),
	}
	signal := syscall.SIGTERM
	cmd.Flags().VarP(cmdline.Func(func(value string) (err error) {
		signal, err = parseSignal(value)
		return err
	}), "signal", "s", "the `SIGNAL`, by name or number (default: TERM)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return sess.Client.Sandbox(args[0]).SignalCommand(cmd.Context(), args[1], signal)
	}
	return cmd
}

// WaitCommand returns `supctl wait`.
func WaitCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "wait ID COMMAND [flags]",
		Short:   "Wait for a command to end, and exit with its code",
		Example: "  supctl wait dev $build && echo built\n  supctl wait dev $build -o json | jq .usage",
		Args:    cmdline.Operands("ID", "COMMAND"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		result, err := sess.Client.Sandbox(args[0]).WaitCommand(cmd.Context(), args[1])
		if err == nil && *asJSON {
			err = output.WriteJSON(sess.Stdout, result)
		}
		if err != nil {
			return err
		}
		if result.GetOutcome() != cordonv1.Outcome_OUTCOME_EXITED || result.GetExitCode() != 0 {
			err = &client.ExitError{Result: result}
		}
		sess.SayAll(explain.Denials(result.GetDenials(), explain.Remedies{Supctl: sess.Supctl(), Sandbox: args[0]}))
		return exitLike(sess, result, err)
	}
	return cmd
}

// parseSignal reads a number, or a name with or without SIG in any case.
func parseSignal(text string) (syscall.Signal, error) {
	if n, err := strconv.ParseUint(text, 10, 8); err == nil && n >= 1 && n <= 64 {
		return syscall.Signal(n), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("want a signal such as TERM, KILL or a number from 1 to 64, not %q", text)
}
