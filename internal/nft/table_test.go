package nft_test

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

// inOwnNamespace reports whether the test is in a process and network namespace
// of its own. If not, it runs the test again in one.
func inOwnNamespace(t *testing.T) bool {
	t.Helper()
	testenv.RequireRoot(t)
	const marker = "CORDON_TEST_OWN_NETNS"
	if os.Getenv(marker) == t.Name() {
		return true
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"="+t.Name())
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	return false
}

// readRuleset lists what is in the calling thread's namespace.
func readRuleset(t *testing.T) ([]*nftables.Table, []*nftables.Chain) {
	var c nftables.Conn
	tables, tablesErr := c.ListTables()
	chains, chainsErr := c.ListChains()
	if err := errors.Join(tablesErr, chainsErr); err != nil {
		t.Error(err)
	}
	return tables, chains
}

func TestEveryHookDropsByDefault(t *testing.T) {
	b := newFixture(t, nft.Config{})
	var chains []*nftables.Chain
	ok(t, b.outer.Do(func() error {
		_, chains = readRuleset(t)
		return nil
	}))
	drops := make(map[nftables.ChainHook]bool)
	for _, c := range chains {
		if c.Hooknum != nil {
			drops[*c.Hooknum] = *c.Policy == nftables.ChainPolicyDrop
		}
	}
	for _, hook := range []*nftables.ChainHook{
		nftables.ChainHookPrerouting, nftables.ChainHookInput, nftables.ChainHookForward, nftables.ChainHookOutput,
	} {
		if !drops[*hook] {
			t.Errorf("hook %d does not drop by default", *hook)
		}
	}
}

func TestABadConfigIsRefused(t *testing.T) {
	testenv.RequireRoot(t)
	outer := closeLater(t, get(netns.NewOuter())(t))
	for want, config := range map[string]nft.Config{
		"no gateway port": {},
		"cannot count":    {Port: 1, MaxAddresses: 1 << 16},
		"cannot hold":     {Port: 1, Hold: -time.Second},
		"stand-in range":  {Port: 1, Hold: time.Second, StandIns: netip.Prefix{}},
	} {
		if _, err := create(outer, config, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Create(%+v) gave %v, want %q", config, err, want)
		}
	}
	closeLater(t, get(create(outer, nft.Config{Port: 1, MaxAddresses: 1<<16 - 1}, nil))(t))
}

func TestATableHoldsOneDescriptorAndLeaksNothing(t *testing.T) {
	if !inOwnNamespace(t) {
		return
	}
	descriptors := func() int { return len(get(os.ReadDir("/proc/self/fd"))(t)) }
	outer := closeLater(t, get(netns.NewOuter())(t))
	fds, goroutines := descriptors(), runtime.NumGoroutine()

	config := nft.Config{Port: netns.ProxyPort}
	table := get(create(outer, config, nft.Permanent(through(tcp("192.0.2.1:1"), "192.0.2.1", 9))))(t)
	if _, err := create(outer, config, nil); !errors.Is(err, os.ErrExist) {
		t.Errorf("a second table gave %v, want EEXIST", err)
	}
	if err := table.Add(nft.Permanent(tcp("192.0.2.1:5"))...); err == nil {
		t.Error("an overlapping element was added")
	}
	ok(t, get(table.Notifier())(t).Close())
	if held := descriptors() - fds; held != 1 {
		t.Errorf("a table holds %d descriptors, want 1", held)
	}

	ok(t, errors.Join(table.Close(), table.Close()))
	if _, err := table.Counters(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("a closed table gave %v", err)
	}
	if leaked := descriptors() - fds; leaked != 0 {
		t.Errorf("%d descriptors leaked", leaked)
	}
	testenv.Eventually(t, "goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutines })
}

func standIns(n int) []policy.Span {
	spans := make([]policy.Span, n)
	for i := range spans {
		spans[i] = tcp(standIn(i, 443))
	}
	return spans
}

// BenchmarkSetUp reports the median time of each step of a launch.
func BenchmarkSetUp(b *testing.B) {
	testenv.RequireRoot(b)
	allow := nft.Permanent(standIns(20)...)
	spent := make(map[string][]time.Duration)
	for b.Loop() {
		start := time.Now()
		lap := func(step string) {
			spent[step] = append(spent[step], time.Since(start))
			start = time.Now()
		}
		sandbox := get(netns.New())(b)
		lap("New")
		outer := get(netns.NewOuter())(b)
		lap("NewOuter")
		table := get(create(outer, nft.Config{Port: netns.ProxyPort}, allow))(b)
		lap("Create")
		get(netns.Connect(sandbox, outer, policy.DefaultStandIns()))(b)
		lap("Connect")
		ok(b, errors.Join(table.Close(), outer.Close(), sandbox.Close()))
		lap("Close")
	}
	for step, d := range spent {
		slices.Sort(d)
		b.ReportMetric(float64(d[len(d)/2].Microseconds()), step+"-µs")
	}
}

func BenchmarkAddAndRemove(b *testing.B) {
	testenv.RequireRoot(b)
	for name, n := range map[string]int{"20": 20, "10000": 10_000} {
		f := buildFixture(b, nft.Config{}, standIns(n))
		s := tcp("192.0.2.1:443")
		b.Run(name, func(b *testing.B) {
			var adding time.Duration
			for b.Loop() {
				start := time.Now()
				ok(b, f.Add(nft.Element{Span: s}))
				adding += time.Since(start)
				ok(b, f.Update([]policy.Span{s}, nil))
			}
			b.ReportMetric(float64(adding.Microseconds())/float64(b.N), "Add-µs")
		})
	}
}

// BenchmarkReplace times an update that has to rebuild the allowed set.
func BenchmarkReplace(b *testing.B) {
	testenv.RequireRoot(b)
	for name, n := range map[string]int{"20": 20, "10000": 10_000} {
		spans := standIns(n)
		f := buildFixture(b, nft.Config{}, spans)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				ok(b, f.Update(spans[:1], nft.Permanent(spans[0])))
			}
		})
	}
}

func BenchmarkDrainNoRefusals(b *testing.B) {
	testenv.RequireRoot(b)
	f := buildFixture(b, nft.Config{}, nil)
	for b.Loop() {
		get(f.DrainRefusals())(b)
	}
}
