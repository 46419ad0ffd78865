package egress

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/test/world"
)

// inside runs fn on one thread in the sandbox, which saves a visit for each dial.
func (b *bed) inside(fn func() error) { check(b.t, b.ns.Do(fn)) }

func fetch(b *testing.B, address, path string, buf []byte) error {
	conn, err := new(net.Dialer).DialContext(b.Context(), "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, "GET "+path+" HTTP/1.0\r\n\r\n"); err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{conn}, buf)
	return err
}

func fetchEach(b *testing.B, address, path string) error {
	buf := make([]byte, 1<<20)
	for b.Loop() {
		if err := fetch(b, address, path, buf); err != nil {
			return err
		}
	}
	return nil
}

func BenchmarkDownload(b *testing.B) {
	world.Get(b)
	b.Run("direct", func(b *testing.B) {
		b.SetBytes(256 << 20)
		check(b, fetchEach(b, world.ServerA+":80", "/mb/256"))
	})
	b.Run("gateway", func(b *testing.B) {
		b.SetBytes(256 << 20)
		bed := newBed(b, allowing("a.test"))
		address := bed.lookUp("a.test").String() + ":80"
		bed.inside(func() error { return fetchEach(b, address, "/mb/256") })
	})
}

func BenchmarkNewConnection(b *testing.B) {
	world.Get(b)
	b.Run("direct", func(b *testing.B) { check(b, fetchEach(b, world.ServerA+":80", "/")) })
	b.Run("literal", func(b *testing.B) {
		newBed(b, allowing(world.ServerA)).inside(func() error { return fetchEach(b, world.ServerA+":80", "/") })
	})
	for _, n := range []int{10, 10000} {
		b.Run(fmt.Sprint(n, " names"), func(b *testing.B) {
			bed := newBed(b, manyRules(n))
			address := bed.lookUp("n9.wild.test").String() + ":80"
			bed.inside(func() error { return fetchEach(b, address, "/") })
		})
	}
}

func BenchmarkSync(b *testing.B) {
	bed := newBed(b, allowing("a.test"))
	bed.reaches("a.test:80", world.ServerA)
	for b.Loop() {
		bed.Sync(b.Context())
	}
}

func BenchmarkInspect(b *testing.B) {
	bed := newBed(b, allowing("a.test"))
	for b.Loop() {
		bed.expectIntact()
	}
}

func BenchmarkLifeCycle(b *testing.B) {
	for _, use := range []bool{false, true} {
		b.Run(fmt.Sprint("gateway=", use), func(b *testing.B) {
			bed := &bed{t: b, world: world.Get(b)}
			cfg := bed.complete(allowing("a.test"))
			for b.Loop() {
				bed.ns, bed.Network = must(netns.New())(b), must(New(cfg))(b)
				check(b, bed.Attach(bed.namespaceFile()))
				if bed.Serve(); use {
					bed.lookUp("a.test")
				}
				bed.stop()
			}
		})
	}
}

// BenchmarkSpare times what can be built ahead, and BenchmarkUse what cannot.
func BenchmarkSpare(b *testing.B) {
	workshop := NewWorkshop()
	world.Get(b)
	for b.Loop() {
		check(b, must(workshop.NewSpare(ShapeOf(policy.Allowlist, netip.Prefix{}), nil))(b).Close())
	}
}

func BenchmarkUse(b *testing.B) {
	workshop := NewWorkshop()
	for name, last := range map[string]string{"names": "a.test", "address": world.ServerA} {
		b.Run(name, func(b *testing.B) {
			cfg := manyRules(19)
			cfg.Request.Allow = append(cfg.Request.Allow, rules(last)...)
			cfg = (&bed{t: b, world: world.Get(b)}).complete(cfg)
			for b.Loop() {
				b.StopTimer()
				spare := must(workshop.NewSpare(ShapeOf(policy.Allowlist, netip.Prefix{}), nil))(b)
				b.StartTimer()
				n := must(New(cfg))(b)
				check(b, n.Use(spare))
				b.StopTimer()
				check(b, n.Close())
				b.StartTimer()
			}
		})
	}
}
