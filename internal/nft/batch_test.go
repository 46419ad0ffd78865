package nft

import (
	"errors"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/test/testenv"
)

// BenchmarkCreate reports the median CPU time of installing a table, from a cached
// batch and through the library's own Flush. It is the reason for batch.go.
func BenchmarkCreate(b *testing.B) {
	testenv.RequireRoot(b)
	config := Config{Port: netns.ProxyPort}
	cached := NewTemplate(config).batch
	ways := map[string]func(*Table, *conn) error{
		"cached": func(_ *Table, c *conn) error {
			transaction, err := cached()
			return errors.Join(err, c.commit(transaction))
		},
		"library": func(t *Table, c *conn) error {
			return errors.Join(t.addTo(&encoder{Conn: c.reader}), c.reader.Flush())
		},
	}
	spent := map[string][]time.Duration{}
	for b.Loop() {
		for way, install := range ways {
			ns, err := netns.New()
			if err != nil {
				b.Fatal(err)
			}
			t, _, _ := newTable(ns, config, nil) // the config is valid
			err = t.do(func(c *conn) error {
				defer func(start time.Duration) { spent[way] = append(spent[way], cpuTime()-start) }(cpuTime())
				return install(t, c)
			})
			if err := errors.Join(err, t.Close(), ns.Close()); err != nil {
				b.Fatal(err)
			}
		}
	}
	for way, d := range spent {
		slices.Sort(d)
		b.ReportMetric(float64(d[len(d)/2].Microseconds()), way+"-cpu-µs")
	}
}

func cpuTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // every kernel has this clock
	return time.Duration(now.Nano())
}
