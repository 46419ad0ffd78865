// Package top is `supctl top`, which samples the resource use and traffic of sandboxes. It
// runs with the user's rights.
package top

import (
	"context"
	"errors"
	"io"
	"os/signal"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/reword"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
)

const (
	// maxReaders is how many sandboxes are read at a time.
	maxReaders = 8
	// readTimeout bounds the reading of one sandbox, whose user can stop its gateway.
	readTimeout      = 5 * time.Second
	shortestInterval = 100 * time.Millisecond
)

// Command returns `supctl top`.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top [ID...] [flags]",
		Short: "Watch sandboxes' CPU, memory, traffic and refusals",
		Long: `Top shows live sandboxes, busiest first, then their traffic by host and their
refusals. Rates are over the last interval, and 100% is one processor.

On a terminal it redraws until you press q. Elsewhere, and with -o json, it prints
one sample, or as many as -n says.`,
		Example: `  supctl top
  supctl top dev --interval 5s
  supctl top --label job=42 -n 10 -o json | jq '.sandboxes[].cpuPercent'`,
		Args: cmdline.Operands("[ID...]"),
	}
	t, asJSON := &sampler{interval: time.Second}, cmdline.OutputFlag(cmd)
	cmd.Flags().Var(cmdline.SetDuration(&t.interval), "interval", "take a sample every `DURATION` (default: 1s)")
	count := cmd.Flags().UintP("samples", "n", 0, "print `N` samples and exit")
	cmd.Flags().Var(cmdline.Func(func(value string) error {
		return cmdline.AddEntry(&t.labels, cmdline.ParseLabel, value)
	}), "label", "only sandboxes labelled `K=V`; repeatable")
	cmd.RunE = func(cmd *cobra.Command, refs []string) error {
		switch {
		case t.interval < shortestInterval:
			return cmdline.Usagef("--interval must be at least %v", shortestInterval)
		case *count == 0 && cmd.Flags().Changed("samples"):
			return cmdline.Usagef("--samples must be above 0")
		}
		t.client = sess.Client
		for _, ref := range refs {
			record, err := sess.Client.Sandbox(ref).Get(cmd.Context())
			if err != nil {
				return err
			}
			t.ids = append(t.ids, record.GetId())
		}
		if *count == 0 && !*asJSON && terminal.Is(sess.Stdout) {
			return showOnScreen(cmd.Context(), sess, t)
		}
		return printSamples(cmd.Context(), sess, t, max(*count, 1), *asJSON)
	}
	return cmd
}

func printSamples(ctx context.Context, sess *session.Session, t *sampler, count uint, asJSON bool) error {
	// Rates need a sample to start from.
	_, err := t.sample(ctx)
	for i := uint(0); i < count && err == nil; i++ {
		time.Sleep(t.interval)
		var now sample
		switch now, err = t.sample(ctx); {
		case err != nil:
		case asJSON:
			err = output.WriteJSONLine(sess.Stdout, now)
		default:
			_, err = io.WriteString(sess.Stdout, output.Choose(i > 0, "\n", "")+now.text(0))
		}
	}
	return err
}

func showOnScreen(ctx context.Context, sess *session.Session, t *sampler) error {
	ctx, quit := signal.NotifyContext(ctx, terminal.FatalSignals()...)
	defer quit()
	// This client does not wait for a restart, so that the screen can say that the
	// supervisor is away.
	var err error
	if t.client, err = client.New(sess.Socket, client.Reconnect(0), reword.Option()); err != nil {
		return err
	}
	defer t.client.Close()
	now, err := t.sample(ctx)
	if err != nil {
		return err
	}
	s, err := terminal.OpenScreen(ctx, sess.Stdin, sess.Stdout, quit)
	if err != nil {
		return err
	}
	defer s.Close()
	ticks := time.NewTicker(t.interval)
	defer ticks.Stop()
	for ctx.Err() == nil {
		text := now.text
		switch {
		case errors.Is(err, client.ErrUnreachable):
			// It may be restarting.
			text = func(int) string { return output.Escape(err.Error()) + "\n" }
		case err != nil:
			return err
		}
		if err := s.Draw(text); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-s.Resized():
		case <-ticks.C:
			now, err = t.sample(ctx)
		}
	}
	return nil
}
