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
func (b *fixture) inside(fn func() error) { check(b.t, b.ns.Do(fn)) }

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
		fixture := newFixture(b, allowing("a.test"))
		address := fixture.lookUp("a.test").String() + ":80"
		fixture.inside(func() error { return fetchEach(b, address, "/mb/256") })
	})
}

func BenchmarkNewConnection(b *testing.B) {
	world.Get(b)
	b.Run("direct", func(b *testing.B) { check(b, fetchEach(b, world.ServerA+":80", "/")) })
	b.Run("literal", func(b *testing.B) {
		newFixture(b, allowing(world.ServerA)).inside(func() error { return fetchEach(b, world.ServerA+":80", "/") })
	})
	for _, n := range []int{10, 10000} {
		b.Run(fmt.Sprint(n, " names"), func(b *testing.B) {
			fixture := newFixture(b, manyRules(n))
			address := fixture.lookUp("n9.wild.test").String() + ":80"
			fixture.inside(func() error { return fetchEach(b, address, "/") })
		})
	}
}

func BenchmarkSync(b *testing.B) {
	fixture := newFixture(b, allowing("a.test"))
	fixture.reaches("a.test:80", world.ServerA)
	for b.Loop() {
		fixture.Sync(b.Context())
	}
}

func BenchmarkInspect(b *testing.B) {
	fixture := newFixture(b, allowing("a.test"))
	for b.Loop() {
		fixture.expectIntact()
	}
}

func BenchmarkLifeCycle(b *testing.B) {
	for _, use := range []bool{false, true} {
		b.Run(fmt.Sprint("gateway=", use), func(b *testing.B) {
			fixture := &fixture{t: b, world: world.Get(b)}
			cfg := fixture.complete(allowing("a.test"))
			for b.Loop() {
				fixture.ns, fixture.Network = must(netns.New())(b), must(New(cfg))(b)
				check(b, fixture.Attach(fixture.namespaceFile()))
				if fixture.Serve(); use {
					fixture.lookUp("a.test")
				}
				fixture.stop()
			}
		})
	}
}

// BenchmarkSpare times what can be built ahead, and BenchmarkUse what cannot.
func BenchmarkSpare(b *testing.B) {
	builder := NewBuilder()
	world.Get(b)
	for b.Loop() {
		check(b, must(builder.NewSpare(TopologyOf(policy.Allowlist, netip.Prefix{}), nil))(b).Close())
	}
}

func BenchmarkUse(b *testing.B) {
	builder := NewBuilder()
	for name, last := range map[string]string{"names": "a.test", "address": world.ServerA} {
		b.Run(name, func(b *testing.B) {
			cfg := manyRules(19)
			cfg.Request.Allow = append(cfg.Request.Allow, rules(last)...)
			cfg = (&fixture{t: b, world: world.Get(b)}).complete(cfg)
			for b.Loop() {
				b.StopTimer()
				spare := must(builder.NewSpare(TopologyOf(policy.Allowlist, netip.Prefix{}), nil))(b)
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
