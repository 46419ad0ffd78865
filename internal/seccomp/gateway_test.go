package seccomp

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
)

func TestGoProgramRelaysUnderTheGatewayFilter(t *testing.T) {
	if out := output(t, child(t, asGateway, "relay")); out != "relayed" {
		t.Errorf("got %q", out)
	}
}

// relay does what a gateway does, with listeners made before it is confined.
func relay(confine func() error) error {
	ctx := context.Background()
	var config net.ListenConfig
	front, err := config.Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	back, err := config.Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	if err := errors.Join(os.WriteFile("hosts", []byte("x"), 0o600), os.Symlink("hosts", "link"), confine()); err != nil {
		return err
	}
	strainRuntime()
	if err := errors.Join(readFiles(), spliceStream(ctx, front, back), sendDatagram(ctx)); err != nil {
		return err
	}
	if addrs, err := net.InterfaceAddrs(); err != nil || len(addrs) == 0 {
		return errors.Join(errors.New("found no address of its own"), err)
	}
	fmt.Print("relayed")
	return nil
}

// strainRuntime needs new threads, and a signal to preempt a busy goroutine.
func strainRuntime() {
	const threads = 32
	var locked, done sync.WaitGroup
	locked.Add(threads)
	for range threads {
		done.Go(func() {
			runtime.LockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()

	var stop atomic.Bool
	spinning := make(chan struct{})
	done.Go(func() {
		close(spinning)
		for !stop.Load() { //nolint:revive // A call in the loop would let it yield without a signal.
		}
	})
	<-spinning
	runtime.GC()
	stop.Store(true)
	done.Wait()
}

func readFiles() error {
	_, read := os.ReadFile("hosts")
	_, stat := os.Stat("hosts")
	_, list := os.ReadDir(".")
	_, link := os.Readlink("link")
	_, name := os.Hostname()
	return errors.Join(read, stat, list, link, name)
}

func spliceStream(ctx context.Context, front, back net.Listener) error {
	pair := func(l net.Listener) (dialled, accepted net.Conn, err error) {
		if dialled, err = new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String()); err == nil {
			accepted, err = l.Accept()
		}
		return dialled, accepted, err
	}
	client, in, err := pair(front)
	if err != nil {
		return err
	}
	out, server, err := pair(back)
	if err != nil {
		return err
	}
	sent := make([]byte, 8<<20)
	rand.Read(sent)
	var g errgroup.Group
	g.Go(func() error {
		_, err := client.Write(sent)
		return errors.Join(err, client.Close())
	})
	g.Go(func() error {
		_, err := io.Copy(out, in)
		return errors.Join(err, out.Close())
	})
	got, err := io.ReadAll(server)
	if !bytes.Equal(got, sent) {
		err = errors.Join(err, fmt.Errorf("the %d bytes received differ from the %d sent", len(got), len(sent)))
	}
	return errors.Join(err, g.Wait())
}

func sendDatagram(ctx context.Context) error {
	conn, err := new(net.ListenConfig).ListenPacket(ctx, "udp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	if _, err := conn.WriteTo([]byte("x"), conn.LocalAddr()); err != nil {
		return err
	}
	_, _, err = conn.ReadFrom(make([]byte, 1))
	return err
}
