package meter

import (
	"bufio"
	"bytes"
	"context"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/tap"
	"google.golang.org/grpc/test/bufconn"

	"github.com/cordon/cordon/internal/sandbox/quota"
)

// meteredListener meters the one connection that it accepts.
type meteredListener struct {
	net.Listener
	conn *Conn
}

func (l *meteredListener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	budget := Budget{Held: &quota.Counter{}, Limit: func() int { return 1 << 30 }, Log: slog.New(slog.DiscardHandler)}
	l.conn = NewConn(raw, bufio.NewReader(raw), budget, func() {})
	return l.conn, nil
}

func TestGRPCWithAReadBufferAdmitsEachCallOnItsOwnStreamAmongThoseThatItRefuses(t *testing.T) {
	pipe := bufconn.Listen(1 << 20)
	listener, admitted := &meteredListener{Listener: pipe}, make(chan [2]string, 16)
	server := grpc.NewServer(grpc.ReadBufferSize(1<<20), grpc.MaxHeaderListSize(1<<10),
		grpc.InTapHandle(func(ctx context.Context, info *tap.Info) (context.Context, error) {
			call, err := listener.conn.Admit()
			if err == nil {
				admitted <- [2]string{info.FullMethodName, "/s/" + strconv.Itoa(int(call.stream))}
			}
			return ctx, err
		}))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	// All streams are sent in one write. gRPC refuses every other one before the tap.
	sent, block := bytes.NewBufferString(http2.ClientPreface), &bytes.Buffer{}
	client, encoder := http2.NewFramer(sent, nil), hpack.NewEncoder(block)
	_ = client.WriteSettings()
	good := [2]string{"a", "b"}
	extras := [][2]string{good, {"grpc-timeout", "never"}, good, {"connection", "close"}, good, {"UPPER", "case"}, good, {"long", strings.Repeat("a", 900)}, good}
	for i, extra := range extras {
		stream := 2*i + 1
		block.Reset()
		for _, field := range [][2]string{
			{":method", "POST"}, {":scheme", "http"}, {":authority", "a.test"}, {":path", "/s/" + strconv.Itoa(stream)}, {"content-type", "application/grpc"}, extra,
		} {
			_ = encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
		}
		_ = client.WriteHeaders(http2.HeadersFrameParam{StreamID: uint32(stream), BlockFragment: block.Bytes(), EndHeaders: true})
	}
	conn, err := pipe.Dial()
	if err == nil {
		defer conn.Close()
		_, err = conn.Write(sent.Bytes())
	}
	if err != nil {
		t.Fatal(err)
	}
	for stream := 1; stream < 2*len(extras); stream += 4 {
		select {
		case got := <-admitted:
			if want := "/s/" + strconv.Itoa(stream); got != [2]string{want, want} {
				t.Fatalf("the call and its stream are %v, want %s", got, want)
			}
		case <-time.After(30 * time.Second):
			t.Fatalf("stream %d was never admitted", stream)
		}
	}
}
