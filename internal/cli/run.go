package cli

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// cleanupTimeout bounds the calls that follow a command, which no signal cancels.
const cleanupTimeout = time.Minute

const exitCodesHelp = `Stdin and signals are passed on, and stdout is the command's alone. The exit
code is the command's: 128+N if signal N ended it, 124 for a timeout, 125 for a
failure of Cordon's own, 126 if it cannot be executed, 127 if it is not found.`

// execFlags are the EXEC flags that run and exec share.
type execFlags struct {
	terminal bool
	timeout  time.Duration
	cwd      string
	report   string
	env      []string

	failOnDenied bool
}

func addExecFlags(cmd *cobra.Command) *execFlags {
	f, flags := &execFlags{}, cmd.Flags()
	flags.SortFlags = false
	// Flags after the program's name are the program's.
	flags.SetInterspersed(false)
	flags.BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	flags.Var(setDuration(&f.timeout), "timeout", "kill the command and its descendants after `DURATION`")
	flags.Var(setString(&f.cwd), "cwd", "start in `DIR` (default: the workspace)")
	flags.Var(setString(&f.report), "report", "write how the command ended, its resource use and its traffic to `FILE`, as JSON")
	flags.BoolVar(&f.failOnDenied, "fail-on-denied", false, "exit with 123 if the command succeeds but anything was refused")
	return f
}

func (a *app) runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- PROGRAM [ARG...]",
		Short: "Run a command in a new sandbox, then remove it",
		Long:  "Run launches a sandbox, runs a command in it and tears it down.\n\n" + exitCodesHelp,
		Example: `  supctl run --workspace . -- make test
  supctl run --workspace . --allow registry.example --memory 2GiB -- npm ci
  supctl run -t --workspace . --ask -- bash
  supctl run -f sandbox.yaml --timeout 10m --report report.json -- ./build.sh
  sudo supctl run --standalone --workspace . --allow modules.example --fail-on-denied -- make`,
	}
	specFlags, execFlags, standalone := addSpecFlags(cmd), addExecFlags(cmd), addStandaloneFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, argv []string) error {
		if len(argv) == 0 {
			return usagef("missing the program to run")
		}
		spec, err := specFlags.spec()
		if err != nil {
			return err
		}
		if err := standalone.check(a.socket, spec); err != nil {
			return err
		}
		// However supctl ends, its connection closes.
		ensure(&spec.Lifetime).EndsWithClient = true
		// A terminal brings a TERM, which must not replace one that was asked for.
		if term, ok := spec.GetEnv()["TERM"]; ok {
			execFlags.env = append(execFlags.env, "TERM="+term)
		}
		return a.run(cmd.Context(), spec, execFlags, standalone, argv)
	}
	return cmd
}

func (a *app) run(ctx context.Context, spec *cordonv1.Spec, flags *execFlags, standalone *standaloneFlags, argv []string) error {
	j, err := a.newEarlyJob(ctx, flags)
	if err != nil {
		return err
	}
	defer j.close()
	// A sandbox ends with its client, but a report or a private supervisor would be left.
	if standalone.wanted || j.report != nil {
		j.relay.awaitCatching()
	}
	if !standalone.wanted {
		return j.finish(j.inNewSandbox(ctx, spec, argv, a.supctl()))
	}
	stop, err := a.startSupervisor(j.ctx, standalone.config)
	if err != nil {
		return j.finish(ending{err: j.cause(err)})
	}
	end := j.inNewSandbox(ctx, spec, argv, "")
	end.cleanupErr = errors.Join(end.cleanupErr, stop())
	return j.finish(end)
}

// inNewSandbox launches, executes and tears down. supctl is how the user can ask
// about the sandbox afterwards, and is empty if they cannot.
func (j *job) inNewSandbox(ctx context.Context, spec *cordonv1.Spec, argv []string, supctl string) ending {
	sandbox, err := j.launch(j.ctx, spec, false)
	j.relay.awaitCatching()
	if err != nil {
		return ending{err: j.cause(err)}
	}
	j.ask = spec.GetNetwork().GetAsk()
	end := j.execute(sandbox, argv)

	ctx, cancel := context.WithTimeout(ctx, cleanupTimeout)
	defer cancel()
	final, err := sandbox.Teardown(ctx)
	if !errors.Is(end.err, client.ErrUnreachable) {
		end.cleanupErr = err
	}
	end.sandboxID, end.counters = sandbox.ID(), final.GetCounters()
	// The end of a sandbox can add to the notices of its launch.
	notices := final.GetSandbox().GetNotices()
	j.sayAll(notices[min(len(notices), len(sandbox.Notices())):])
	j.sayAll(end.explain(final.GetSandbox().GetSpec().GetLimits()))
	j.sayAll(explainMissing(end.result, final.GetSandbox().GetSpec(), argv[0], j.flags.cwd))
	j.sayAll(explainUnseen(end.result, final.GetSandbox().GetSpec(), argv[1:], j.flags.cwd))
	// The sandbox's refusals include those of jobs that outlived the command.
	denials := end.result.GetDenials()
	if len(end.counters.GetDenials()) > 0 {
		denials = end.counters.GetDenials()
	}
	j.reportDenials(&end, denials, remedies{supctl: supctl, sandbox: sandbox.ID(), ended: true})
	return end
}

// reportDenials explains them, and applies --fail-on-denied. A command's own
// failure says more, so it stands.
func (j *job) reportDenials(end *ending, denials []*cordonv1.Denial, r remedies) {
	j.sayAll(explainDenials(denials, r))
	if j.flags.failOnDenied && len(denials) > 0 && end.err == nil {
		j.sayf("the command succeeded, but something was refused (--fail-on-denied)")
		end.err = exitStatus(exitDenied)
	}
}

func (a *app) execCommand() *cobra.Command {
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
	cmd.Flags().Var(appendString(&variables), "env", "set a variable: `K[=V]`, where K alone passes on its value here; repeatable")
	detach := cmd.Flags().BoolP("detach", "d", false, "print the command's id and leave it running")
	openStdin := cmd.Flags().Bool("open-stdin", false, "with --detach, keep the command's input open for attach --stdin")

	// Parsing stopped at the ID. The flags after it must be read before the
	// client is made, since --socket may be among them.
	var id string
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 || args[0] == "" || cmd.ArgsLenAtDash() == 0 {
			return usagef("missing ID")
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
			return usagef("missing the program to run")
		case *detach && flags.report != "":
			return usagef("--report needs the command's end, which --detach does not wait for; use `supctl wait -o json`")
		case *detach && flags.failOnDenied:
			return usagef("--fail-on-denied needs the command's end, which --detach does not wait for")
		case *openStdin && !*detach:
			return usagef("--open-stdin needs --detach")
		}
		for _, variable := range variables {
			key, value, err := parseEnv(variable)
			if err != nil {
				name, _, _ := strings.Cut(variable, "=")
				return usagef("--env %s: %w", shellQuote(name), err)
			}
			flags.env = append(flags.env, key+"="+value)
		}
		if *detach {
			return a.detach(cmd.Context(), a.client.Sandbox(id), flags, *openStdin, argv)
		}
		return a.exec(cmd.Context(), a.client.Sandbox(id), flags, argv)
	}
	return cmd
}

func (a *app) exec(ctx context.Context, sandbox *client.Sandbox, flags *execFlags, argv []string) error {
	j, err := a.newJob(ctx, flags)
	if err != nil {
		return err
	}
	defer j.close()
	end := j.execute(sandbox, argv)

	ctx, cancel := context.WithTimeout(ctx, cleanupTimeout)
	defer cancel()
	var record *cordonv1.Sandbox
	if end.result != nil && (flags.report != "" || hitLimit(end.result) || end.result.GetExitCode() != 0) {
		record, err = sandbox.Get(ctx)
		if flags.report != "" {
			if err == nil {
				end.counters, err = sandbox.Counters(ctx)
			}
			end.sandboxID, end.cleanupErr = record.GetId(), err
		}
	}
	a.sayAll(end.explain(record.GetSpec().GetLimits()))
	a.sayAll(explainMissing(end.result, record.GetSpec(), argv[0], flags.cwd))
	a.sayAll(explainUnseen(end.result, record.GetSpec(), argv[1:], flags.cwd))
	j.reportDenials(&end, end.result.GetDenials(), remedies{supctl: a.supctl(), sandbox: sandbox.ID()})
	return j.finish(end)
}

func (a *app) detach(ctx context.Context, sandbox *client.Sandbox, flags *execFlags, openStdin bool, argv []string) error {
	cmd := a.command(ctx, sandbox, flags, argv)
	cmd.OpenStdin = openStdin
	info, err := cmd.StartDetached()
	if err != nil {
		return a.exitLike(cmd.Result, err)
	}
	return a.println(info.GetId())
}

// exitLike explains how a command ended, and ends supctl in the same way.
func (a *app) exitLike(result *cordonv1.Result, err error) error {
	a.sayAll(explainEnd(result, nil))
	code, own := exitCode(err)
	if own != nil {
		return own
	}
	return exitWith(code)
}
