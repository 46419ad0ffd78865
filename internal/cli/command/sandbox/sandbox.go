// Package sandbox has the supctl commands for a sandbox's life cycle: launch, teardown,
// stop, start, fork, pause, resume, update, ls, inspect and stats. It runs with the user's rights.
package sandbox

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// LaunchCommand returns `supctl launch`.
func LaunchCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "launch [flags]",
		Short: "Launch a sandbox and print its id",
		Long:  "Launch builds a sandbox that lasts until it is torn down, and prints its id alone.",
		Example: `  id=$(supctl launch --workspace . --allow modules.example)
  supctl launch --name dev -f sandbox.yaml --idle-timeout 30m`,
		Args: cmdline.Operands(),
	}
	flags := specflag.Add(sess, cmd)
	noWait := cmd.Flags().Bool("no-wait", false, "return while the sandbox is still starting; commands wait for it")
	var requestID string
	cmd.Flags().Var(cmdline.SetString(&requestID), "request-id", "make the launch safe to retry: the same `KEY` gives the same sandbox")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		spec, err := flags.Spec(cmd.Context())
		if err != nil {
			return err
		}
		if spec.GetLifetime().GetEndsWithClient() {
			return cmdline.Usagef("%s: ends_with_client would end the sandbox as soon as launch returns; remove it, or use run", flags.File())
		}
		sandbox, err := sess.Launch(cmd.Context(), spec, *noWait, client.RequestID(requestID))
		if err != nil {
			return err
		}
		return sess.Println(sandbox.ID())
	}
	return cmd
}

// TeardownCommand returns `supctl teardown`.
func TeardownCommand(sess *session.Session) *cobra.Command {
	return sess.ForEach(&cobra.Command{
		Use:        "teardown ID...",
		Short:      "Kill everything in sandboxes and remove them",
		Long:       "Teardown kills everything in each sandbox and removes it, with its disk. It is safe to repeat.\nThe sandbox's record, counters and events stay readable for a while.",
		Example:    "  supctl teardown dev\n  supctl ls -q --label job=42 | xargs -r supctl teardown",
		SuggestFor: []string{"rm", "delete"},
	}, func(sandbox *client.Sandbox, ctx context.Context) error {
		final, err := sandbox.Teardown(ctx)
		// The notices say where the sandbox's commits and changes have gone.
		sess.SayAll(final.GetSandbox().GetNotices())
		return err
	})
}

// PauseCommand returns `supctl pause`.
func PauseCommand(sess *session.Session) *cobra.Command {
	return sess.ForEach(&cobra.Command{
		Use:     "pause ID...",
		Short:   "Freeze the commands in sandboxes",
		Long:    "Pause freezes each sandbox's commands, and refuses new ones until resume.\nTimeouts and lifetimes keep running, but for --end-time.",
		Example: "  supctl pause dev",
	}, (*client.Sandbox).Pause)
}

// ResumeCommand returns `supctl resume`.
func ResumeCommand(sess *session.Session) *cobra.Command {
	return sess.ForEach(&cobra.Command{
		Use:     "resume ID...",
		Short:   "Let paused sandboxes go on",
		Example: "  supctl resume dev",
	}, (*client.Sandbox).Resume)
}

// LsCommand returns `supctl ls`.
func LsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "ls [flags]",
		Short:      "List sandboxes",
		Example:    "  supctl ls\n  supctl ls -q --label job=42\n  supctl ls --all -o json",
		SuggestFor: []string{"list"},
		Args:       cmdline.Operands(),
	}
	filter, asJSON := &cordonv1.ListRequest{}, cmdline.OutputFlag(cmd)
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only ids")
	cmd.Flags().BoolVarP(&filter.IncludeEnded, "all", "a", false, "include ended and failed sandboxes that are still on record")
	specflag.AddLabels(cmd, &filter.Labels, "only sandboxes labelled `K=V`; repeatable")
	cmd.MarkFlagsMutuallyExclusive("quiet", "output")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		sandboxes, err := sess.Client.List(cmd.Context(), filter)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, &cordonv1.ListResponse{Sandboxes: sandboxes})
		default:
			return sandboxTable(sandboxes, *quiet).Print(sess.Stdout)
		}
	}
	return cmd
}

func sandboxTable(sandboxes []*cordonv1.Sandbox, quiet bool) *output.Table {
	t := &output.Table{}
	if !quiet {
		t.Row("ID", "NAME", "STATE", "AGE", "OWNER", "NETWORK", "WORKSPACE", "LABELS")
	}
	for _, s := range sandboxes {
		if quiet {
			t.Row(s.GetId())
			continue
		}
		t.Row(s.GetId(), s.GetName(), output.EnumName(s.GetState()), output.Age(s.GetCreateTime()), s.GetOwnerUid(),
			output.EnumName(s.GetPolicy().GetMode()), s.GetSpec().GetWorkspace().GetSource(), output.LabelList(s.GetLabels()))
	}
	return t
}

// StatsCommand returns `supctl stats`.
func StatsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "stats ID [flags]",
		Short:   "Show a sandbox's CPU, memory and process figures",
		Example: "  supctl stats dev\n  supctl stats dev -o json | jq -r .peakMemoryBytes",
		Args:    cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		usage, err := sess.Client.Sandbox(args[0]).Usage(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, usage)
		}
		var t output.Table
		t.Row("USER-CPU", "SYSTEM-CPU", "MEMORY", "PEAK", "PIDS", "OOM-KILLS", "PID-LIMIT-HITS")
		t.Row(usage.GetUserCpu().AsDuration().Round(time.Millisecond), usage.GetSystemCpu().AsDuration().Round(time.Millisecond),
			specfile.FormatSize(usage.GetMemoryBytes()), specfile.FormatSize(usage.GetPeakMemoryBytes()),
			usage.GetPids(), usage.GetOomKills(), usage.GetPidLimitHits())
		return t.Print(sess.Stdout)
	}
	return cmd
}
