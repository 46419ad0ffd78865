// Command protocols talks to a host with one streaming protocol, and the token in TOKEN.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const rounds = 40

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	host, bearer := os.Args[2], "Bearer "+os.Getenv("TOKEN")
	map[string]func(host, bearer string){"grpc": callGRPC, "websocket": talk, "duplex": duplex}[os.Args[1]](host, bearer)
}

func callGRPC(host, bearer string) {
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", bearer)
	client := testpb.NewTestServiceClient(must(grpc.NewClient("passthrough:///"+host, grpc.WithTransportCredentials(credentials.NewTLS(nil)))))
	stream, quickest := must(client.FullDuplexCall(ctx)), time.Hour
	for range rounds {
		began := time.Now()
		must(0, stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: []byte("ends-in-a-word")}}))
		must(stream.Recv())
		quickest = min(quickest, time.Since(began))
	}
	must(0, stream.CloseSend())
	_, err := stream.Recv()
	fmt.Println("stream:", status.Code(err), status.Convert(err).Message(), stream.Trailer().Get("rounds"), "held back:", quickest > 40*time.Millisecond)
	_, err = client.EmptyCall(ctx, &testpb.Empty{})
	fmt.Println("empty:", status.Code(err))
	_, err = client.UnaryCall(ctx, &testpb.SimpleRequest{})
	fmt.Println("unary:", status.Code(err), status.Convert(err).Message())
}

func talk(host, bearer string) {
	config := must(websocket.NewConfig("wss://"+host+"/socket", "https://"+host))
	config.Header.Set("Authorization", bearer)
	ws := must(websocket.DialConfig(config))
	var reply string
	for i := range rounds {
		must(0, websocket.Message.Send(ws, fmt.Sprint(i)))
		must(0, websocket.Message.Receive(ws, &reply))
	}
	fmt.Println(reply)
}

// duplex sends each line of a request only once the reply has echoed the one before.
func duplex(host, bearer string) {
	body, feed := io.Pipe()
	request := must(http.NewRequest(http.MethodPost, "https://"+host+"/duplex", body))
	request.Header.Set("Authorization", bearer)
	reply := must(http.DefaultClient.Do(request))
	lines := bufio.NewScanner(reply.Body)
	for i := range rounds {
		must(fmt.Fprintln(feed, i))
		lines.Scan()
	}
	fmt.Println(reply.Proto, lines.Text())
}
