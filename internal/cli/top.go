package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os/signal"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

const (
	// topReaders is how many sandboxes are read at a time.
	topReaders = 8
	// topPatience bounds the reading of one sandbox, whose user can stop its gateway.
	topPatience      = 5 * time.Second
	shortestInterval = 100 * time.Millisecond
)

func (a *app) topCommand() *cobra.Command {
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
		Args: operands("[ID...]"),
	}
	t, asJSON := &top{interval: time.Second}, outputFlag(cmd)
	cmd.Flags().Var(setDuration(&t.interval), "interval", "take a sample every `DURATION` (default: 1s)")
	count := cmd.Flags().UintP("samples", "n", 0, "print `N` samples and exit")
	cmd.Flags().Var(flagFunc(func(value string) error {
		return applyEntry(&t.labels, parseLabel, value)
	}), "label", "only sandboxes labelled `K=V`; repeatable")
	cmd.RunE = func(cmd *cobra.Command, refs []string) error {
		switch {
		case t.interval < shortestInterval:
			return usagef("--interval must be at least %v", shortestInterval)
		case *count == 0 && cmd.Flags().Changed("samples"):
			return usagef("--samples must be above 0")
		}
		t.client = a.client
		for _, ref := range refs {
			record, err := a.client.Sandbox(ref).Get(cmd.Context())
			if err != nil {
				return err
			}
			t.ids = append(t.ids, record.GetId())
		}
		if *count == 0 && !*asJSON && terminalFD(a.stdout) >= 0 {
			return a.topOnScreen(cmd.Context(), t)
		}
		return a.printSamples(cmd.Context(), t, max(*count, 1), *asJSON)
	}
	return cmd
}

func (a *app) printSamples(ctx context.Context, t *top, count uint, asJSON bool) error {
	// Rates need a sample to start from.
	_, err := t.sample(ctx)
	for i := uint(0); i < count && err == nil; i++ {
		time.Sleep(t.interval)
		var now topSample
		switch now, err = t.sample(ctx); {
		case err != nil:
		case asJSON:
			err = writeJSONLine(a.stdout, now)
		default:
			_, err = io.WriteString(a.stdout, choose(i > 0, "\n", "")+now.text(0))
		}
	}
	return err
}

func (a *app) topOnScreen(ctx context.Context, t *top) error {
	ctx, quit := signal.NotifyContext(ctx, fatalSignals()...)
	defer quit()
	// The screen is to say that the supervisor is away, and not to wait for it in silence.
	var err error
	if t.client, err = client.New(a.socket, client.Reconnect(0)); err != nil {
		return err
	}
	defer t.client.Close()
	now, err := t.sample(ctx)
	if err != nil {
		return err
	}
	s, err := a.openScreen(ctx, quit)
	if err != nil {
		return err
	}
	defer s.close()
	ticks := time.NewTicker(t.interval)
	defer ticks.Stop()
	for ctx.Err() == nil {
		text := now.text
		switch {
		case errors.Is(err, client.ErrUnreachable):
			// It may be restarting.
			text = func(int) string { return escape(err.Error()) + "\n" }
		case err != nil:
			return err
		}
		if err := s.draw(text); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-s.resized:
		case <-ticks.C:
			now, err = t.sample(ctx)
		}
	}
	return nil
}

// top takes samples, and remembers the last in order to give rates.
type top struct {
	client   *client.Client
	interval time.Duration
	labels   map[string]string
	// ids is empty for every sandbox.
	ids  []string
	last map[string]*topSandbox
}

// topSample is also what -o json prints.
type topSample struct {
	Time      time.Time     `json:"time"`
	Sandboxes []*topSandbox `json:"sandboxes"`
}

type topSandbox struct {
	Sandbox protoJSON `json:"sandbox"`
	// Usage and Counters are null while they cannot be read.
	Usage      protoJSON `json:"usage"`
	Counters   protoJSON `json:"counters"`
	CPUPercent float64   `json:"cpuPercent"`
	// Rates has an entry for each of the hosts in Counters.
	Rates []topRate `json:"rates"`

	record   *cordonv1.Sandbox
	usage    *cordonv1.Usage
	counters *cordonv1.Counters
	read     time.Time
}

type topRate struct {
	Host string  `json:"host"`
	Tx   float64 `json:"txBytesPerSecond"`
	Rx   float64 `json:"rxBytesPerSecond"`
}

func (t *top) sample(ctx context.Context) (topSample, error) {
	now := topSample{Time: time.Now(), Sandboxes: []*topSandbox{}}
	records, err := t.client.List(ctx, &cordonv1.ListRequest{Labels: t.labels})
	if err != nil {
		return now, err
	}
	var reads errgroup.Group
	reads.SetLimit(topReaders)
	next := map[string]*topSandbox{}
	for _, record := range records {
		if len(t.ids) > 0 && !slices.Contains(t.ids, record.GetId()) {
			continue
		}
		s := &topSandbox{record: record, Sandbox: protoJSON{record}, Rates: []topRate{}}
		next[record.GetId()], now.Sandboxes = s, append(now.Sandboxes, s)
		reads.Go(func() error { return s.measure(ctx, t.client.Sandbox(record.GetId()), t.last[record.GetId()]) })
	}
	if err := reads.Wait(); err != nil {
		return now, err
	}
	t.last = next
	slices.SortStableFunc(now.Sandboxes, func(a, b *topSandbox) int { return cmp.Compare(b.CPUPercent, a.CPUPercent) })
	return now, nil
}

// measure fails only if the supervisor has gone: one sandbox that is ending or
// stuck must not hide the others.
func (s *topSandbox) measure(ctx context.Context, sandbox *client.Sandbox, before *topSandbox) (err error) {
	if s.record.GetState() == cordonv1.SandboxState_SANDBOX_STATE_STARTING {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, topPatience)
	defer cancel()
	s.usage, err = sandbox.Usage(ctx)
	if s.read = time.Now(); err == nil {
		s.counters, err = sandbox.Counters(ctx)
	}
	if errors.Is(err, client.ErrUnreachable) {
		return err
	}
	s.Usage, s.Counters = protoJSON{s.usage}, protoJSON{s.counters}
	if before == nil || before.counters == nil {
		// With nothing to compare with, the rates are those of its whole life.
		before = &topSandbox{read: s.record.GetCreateTime().AsTime()}
	}
	s.compare(before)
	return nil
}

func (s *topSandbox) compare(before *topSandbox) {
	seconds := max(s.read.Sub(before.read), time.Millisecond).Seconds()
	rate := func(now, then uint64) float64 { return float64(now-min(now, then)) / seconds }
	cpu := func(u *cordonv1.Usage) uint64 {
		return uint64(u.GetUserCpu().AsDuration() + u.GetSystemCpu().AsDuration())
	}
	s.CPUPercent = 100 * rate(cpu(s.usage), cpu(before.usage)) / float64(time.Second)
	earlier := map[string]*cordonv1.HostCounters{}
	for _, h := range before.counters.GetHosts() {
		earlier[h.GetHost()] = h
	}
	for _, h := range s.counters.GetHosts() {
		then := earlier[h.GetHost()]
		s.Rates = append(s.Rates, topRate{h.GetHost(), rate(h.GetTxBytes(), then.GetTxBytes()), rate(h.GetRxBytes(), then.GetRxBytes())})
	}
}
