package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/cordon/cordon/test/harness"
)

type echoService struct {
	testpb.UnimplementedTestServiceServer
}

func (echoService) FullDuplexCall(stream grpc.BidiStreamingServer[testpb.StreamingOutputCallRequest, testpb.StreamingOutputCallResponse]) error {
	if got := metadata.ValueFromIncomingContext(stream.Context(), "authorization"); len(got) != 1 || got[0] != "Bearer "+realToken {
		return status.Error(codes.Unauthenticated, "wrong token")
	}
	for rounds := 0; ; rounds++ {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if err != nil {
			stream.SetTrailer(metadata.Pairs("rounds", fmt.Sprint(rounds)))
			return status.Error(codes.OutOfRange, "in a trailer")
		}
	}
}

// EmptyCall fails with trailers alone.
func (echoService) EmptyCall(context.Context, *testpb.Empty) (*testpb.Empty, error) {
	return nil, status.Error(codes.NotFound, "")
}

func TestGRPCStreamsBothWaysWithTrailersAndASecret(t *testing.T) {
	_, user := startTrusting(t)
	w := harness.World(t)
	listener, err := w.Listen("tcp", net.JoinHostPort("192.0.2.10", "8443"))
	harness.Check(t, err)
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(w.ServerTLS())))
	testpb.RegisterTestServiceServer(server, echoService{})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)

	const service = "/grpc.testing.TestService/"
	user.Run("--mount", harness.Build(t, "test/e2e/testdata/protocols")+":/protocols", "--secret", "env=TOKEN,host=a.test:8443,path="+service+"FullDuplexCall,path="+service+"EmptyCall",
		"--", "/protocols", "grpc", "a.test:8443").
		WantOutHas("stream: OutOfRange in a trailer [40] held back: false\nempty: NotFound\nunary: PermissionDenied cordon: POST " + service + "UnaryCall")
}

func TestWebSocketsEventsAndUploadsStreamWithASecret(t *testing.T) {
	_, user := startTrusting(t)
	next, mux := make(chan struct{}), http.NewServeMux()
	mux.Handle("/socket", websocket.Handler(func(ws *websocket.Conn) {
		for text := ""; websocket.Message.Receive(ws, &text) == nil; {
			_ = websocket.Message.Send(ws, text+" "+ws.Request().Header.Get("Authorization"))
		}
	}))
	mux.HandleFunc("/duplex", func(w http.ResponseWriter, r *http.Request) {
		for lines := bufio.NewScanner(r.Body); http.NewResponseController(w).Flush() == nil && lines.Scan(); {
			_, _ = fmt.Fprintln(w, "line", lines.Text())
		}
	})
	mux.HandleFunc("/events", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-next:
			_, _ = io.WriteString(w, "data: last\n\n")
		case <-r.Context().Done():
		}
	})
	up := routeServe(t, mux)
	box := user.Launch(up.secret(), "--mount", harness.Build(t, "test/e2e/testdata/protocols")+":/protocols")
	box.Exec("/protocols", "websocket", up.host).WantOut("39 Bearer " + strings.Repeat("*", len(realToken)) + "\n")
	box.Exec("/protocols", "duplex", up.host).WantOut("HTTP/2.0 line 39\n")
	for _, version := range []string{"--http1.1 ", "--http2 "} {
		events := box.Background("exec", "--", "sh", "-c", "curl -sSN "+version+withToken+up.url("/events"))
		events.AwaitOut("data: first\n\n")
		next <- struct{}{}
		events.Wait().WantOut("data: first\n\ndata: last\n\n")
		up.wantLast("Authorization", "Bearer "+realToken)
	}
}
