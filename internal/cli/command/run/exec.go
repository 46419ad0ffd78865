package run

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// ExecCommand returns `supctl exec`.
func ExecCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exec ID [flags] -- PROGRAM [ARG...]",
		Short: "Run a command in a sandbox",
		Long:  "Exec runs a command in a sandbox that has been launched.\n\n" + exitCodesHelp,
		Example: `  supctl exec dev -- go test ./...
  supctl exec dev -t -- bash
  supctl exec dev --timeout 30s --env CI=true --cwd web -- npm test
  server=$(supctl exec dev --detach -- python3 -m http.server 3000)`,
	}
	flags := addExecFlags(cmd)
	var variables []string
	cmd.Flags().Var(cmdline.AppendString(&variables), "env", "set a variable: `K[=V]`, where K alone passes on its value here; repeatable")
	cmd.Flags().VarP(cmdline.SetString(&flags.user), "user", "u", "run as `USER[:GROUP]` of the image, by name or number, in a sandbox with --root")
	detach := cmd.Flags().BoolP("detach", "d", false, "print the command's id and leave it running")
	openStdin := cmd.Flags().Bool("open-stdin", false, "with --detach, keep the command's input open for attach --stdin")

	// Parsing stopped at the ID. The flags after it must be read before the
	// client is made, since --socket may be among them.
	var id string
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 || args[0] == "" || cmd.ArgsLenAtDash() == 0 {
			return cmdline.Usagef("missing ID")
		}
		id = args[0]
		return cmd.Flags().Parse(args[1:])
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		argv := cmd.Flags().Args()
		switch {
		case cmd.Flags().Changed("help"):
			return cmd.Help()
		case len(argv) == 0:
			return cmdline.Usagef("missing the program to run")
		case *detach && flags.report != "":
			return cmdline.Usagef("--report needs the command's end, which --detach does not wait for; use `supctl wait -o json`")
		case *detach && flags.failOnDenied:
			return cmdline.Usagef("--fail-on-denied needs the command's end, which --detach does not wait for")
		case *openStdin && !*detach:
			return cmdline.Usagef("--open-stdin needs --detach")
		}
		for _, variable := range variables {
			key, value, err := cmdline.ParseEnv(variable)
			if err != nil {
				name, _, _ := strings.Cut(variable, "=")
				return cmdline.Usagef("--env %s: %w", output.ShellQuote(name), err)
			}
			flags.env = append(flags.env, key+"="+value)
		}
		if *detach {
			return startDetached(cmd.Context(), sess, sess.Client.Sandbox(id), flags, *openStdin, argv)
		}
		return execInSandbox(cmd.Context(), sess, sess.Client.Sandbox(id), flags, argv)
	}
	return cmd
}

func execInSandbox(ctx context.Context, sess *session.Session, sandbox *client.Sandbox, flags *execFlags, argv []string) error {
	j, err := newJob(ctx, sess, flags)
	if err != nil {
		return err
	}
	defer j.close()
	end := j.execute(sandbox, argv)

	ctx, cancel := context.WithTimeout(ctx, session.CleanupTimeout)
	defer cancel()
	var record *cordonv1.Sandbox
	if end.result != nil && (flags.report != "" || explain.HitLimit(end.result) || end.result.GetExitCode() != 0) {
		record, err = sandbox.Get(ctx)
		if flags.report != "" {
			if err == nil {
				end.counters, err = sandbox.Counters(ctx)
			}
			end.sandboxID, end.cleanupErr = record.GetId(), err
		}
	}
	sess.SayAll(end.explain(record.GetSpec().GetLimits()))
	sess.SayAll(explain.MissingProgram(end.result, record.GetSpec(), argv[0], flags.cwd))
	sess.SayAll(explain.UnseenPaths(end.result, record.GetSpec(), argv[1:], flags.cwd))
	sess.SayAll(j.git.ReadOnlyGit(end.result, record.GetSpec(), argv))
	j.reportDenials(&end, end.result.GetDenials(), explain.Remedies{Supctl: sess.Supctl(), Sandbox: sandbox.ID()})
	return j.finish(end)
}

func startDetached(ctx context.Context, sess *session.Session, sandbox *client.Sandbox, flags *execFlags, openStdin bool, argv []string) error {
	cmd := newCmd(ctx, sess, sandbox, flags, argv)
	cmd.OpenStdin = openStdin
	info, err := cmd.StartDetached()
	if err != nil {
		return exitLike(sess, cmd.Result, err)
	}
	return sess.Println(info.GetId())
}
