package cli

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func (a *app) launchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "launch [flags]",
		Short: "Launch a sandbox and print its id",
		Long:  "Launch builds a sandbox that lasts until it is torn down, and prints its id alone.",
		Example: `  id=$(supctl launch --workspace . --allow modules.example)
  supctl launch --name dev -f sandbox.yaml --idle-timeout 30m`,
		Args: operands(),
	}
	flags := addSpecFlags(cmd)
	noWait := cmd.Flags().Bool("no-wait", false, "return while the sandbox is still starting; commands wait for it")
	var requestID string
	cmd.Flags().Var(setString(&requestID), "request-id", "make the launch safe to retry: the same `KEY` gives the same sandbox")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		spec, err := flags.spec()
		if err != nil {
			return err
		}
		if spec.GetLifetime().GetEndsWithClient() {
			return usagef("%s: ends_with_client would end the sandbox as soon as launch returns; remove it, or use run", flags.file)
		}
		sandbox, err := a.launch(cmd.Context(), spec, *noWait, client.RequestID(requestID))
		if err != nil {
			return err
		}
		return a.println(sandbox.ID())
	}
	return cmd
}

// launch also shows the progress of a pull that it waits for, and the sandbox's notices.
func (a *app) launch(ctx context.Context, spec *cordonv1.Spec, noWait bool, options ...client.LaunchOption) (*client.Sandbox, error) {
	spec, err := client.ResolveSecrets(spec)
	if err != nil {
		return nil, err
	}
	if noWait {
		options = append(options, client.NoWait())
	} else if err := a.pullWithProgress(ctx, spec); err != nil {
		return nil, err
	}
	if spec.GetLifetime().GetEndsWithClient() {
		// So that it outlasts a restart. The caller's own id, if any, comes later and wins.
		options = append([]client.LaunchOption{client.RequestID(rand.Text())}, options...)
	}
	sandbox, err := a.client.Launch(ctx, spec, options...)
	if err == nil {
		a.sayAll(sandbox.Notices())
	}
	return sandbox, err
}

// forEach makes a command that does something to each sandbox named. A failure
// does not keep it from the others.
func (a *app) forEach(cmd *cobra.Command, do func(*client.Sandbox, context.Context) error) *cobra.Command {
	cmd.Args = operands("ID...")
	cmd.RunE = func(cmd *cobra.Command, ids []string) (exit error) {
		for _, id := range ids {
			if err := do(a.client.Sandbox(id), cmd.Context()); err != nil {
				a.sayf("%v", err)
				exit = exitStatus(exitFailure)
			}
		}
		return exit
	}
	return cmd
}

func (a *app) teardownCommand() *cobra.Command {
	return a.forEach(&cobra.Command{
		Use:        "teardown ID...",
		Short:      "Kill everything in sandboxes and remove them",
		Long:       "Teardown kills everything in each sandbox and removes it. It is safe to repeat.\nThe sandbox's record, counters and events stay readable for a while.",
		Example:    "  supctl teardown dev\n  supctl ls -q --label job=42 | xargs -r supctl teardown",
		SuggestFor: []string{"rm", "stop", "delete"},
	}, func(sandbox *client.Sandbox, ctx context.Context) error {
		final, err := sandbox.Teardown(ctx)
		// They say where its commits and changes have gone.
		a.sayAll(final.GetSandbox().GetNotices())
		return err
	})
}

func (a *app) pauseCommand() *cobra.Command {
	return a.forEach(&cobra.Command{
		Use:     "pause ID...",
		Short:   "Freeze the commands in sandboxes",
		Long:    "Pause freezes each sandbox's commands, and refuses new ones until resume.\nTimeouts and lifetimes keep running.",
		Example: "  supctl pause dev",
	}, (*client.Sandbox).Pause)
}

func (a *app) resumeCommand() *cobra.Command {
	return a.forEach(&cobra.Command{
		Use:     "resume ID...",
		Short:   "Let paused sandboxes go on",
		Example: "  supctl resume dev",
	}, (*client.Sandbox).Resume)
}

func (a *app) lsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "ls [flags]",
		Short:      "List sandboxes",
		Example:    "  supctl ls\n  supctl ls -q --label job=42\n  supctl ls --all -o json",
		SuggestFor: []string{"list"},
		Args:       operands(),
	}
	filter, asJSON := &cordonv1.ListRequest{}, outputFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only ids")
	cmd.Flags().BoolVarP(&filter.IncludeEnded, "all", "a", false, "include ended and failed sandboxes that are still on record")
	cmd.Flags().Var(flagFunc(func(value string) error {
		return applyEntry(&filter.Labels, parseLabel, value)
	}), "label", "only sandboxes labelled `K=V`; repeatable")
	cmd.MarkFlagsMutuallyExclusive("quiet", "output")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		sandboxes, err := a.client.List(cmd.Context(), filter)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, &cordonv1.ListResponse{Sandboxes: sandboxes})
		default:
			return sandboxTable(sandboxes, *quiet).writeTo(a.stdout)
		}
	}
	return cmd
}

func sandboxTable(sandboxes []*cordonv1.Sandbox, quiet bool) *table {
	t := &table{}
	if !quiet {
		t.row("ID", "NAME", "STATE", "AGE", "OWNER", "NETWORK", "WORKSPACE", "LABELS")
	}
	for _, s := range sandboxes {
		if quiet {
			t.row(s.GetId())
			continue
		}
		t.row(s.GetId(), s.GetName(), enumName(s.GetState()), age(s.GetCreateTime()), s.GetOwnerUid(),
			enumName(s.GetSpec().GetNetwork().GetMode()), s.GetSpec().GetWorkspace().GetSource(), labelList(s.GetLabels()))
	}
	return t
}

func (a *app) statsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "stats ID [flags]",
		Short:   "Show a sandbox's CPU, memory and process figures",
		Example: "  supctl stats dev\n  supctl stats dev -o json | jq -r .peakMemoryBytes",
		Args:    operands("ID"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		usage, err := a.client.Sandbox(args[0]).Usage(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return writeJSON(a.stdout, usage)
		}
		var t table
		t.row("USER-CPU", "SYSTEM-CPU", "MEMORY", "PEAK", "PIDS", "OOM-KILLS", "PID-LIMIT-HITS")
		t.row(usage.GetUserCpu().AsDuration().Round(time.Millisecond), usage.GetSystemCpu().AsDuration().Round(time.Millisecond),
			specfile.FormatSize(usage.GetMemoryBytes()), specfile.FormatSize(usage.GetPeakMemoryBytes()),
			usage.GetPids(), usage.GetOomKills(), usage.GetPidLimitHits())
		return t.writeTo(a.stdout)
	}
	return cmd
}
