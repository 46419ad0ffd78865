package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const (
	forbiddenName     = "forbidden.test"
	forbiddenAttempts = "exec 2>/dev/null; for to in tcp/" + forbiddenName + " tcp/" + world.Spare + " udp/" + world.Spare + "; do echo x >/dev/$to/80; done"
)

// client runs one life cycle after another, and repeats each call that a kill has cut off.
type client struct {
	conn    *grpc.ClientConn
	retries int64
}

func retry[Request, Response any](ctx context.Context, c *client, call func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request) (Response, error) {
	for ; ; c.retries++ {
		response, err := call(ctx, request, grpc.WaitForReady(true))
		if status.Code(err) != codes.Unavailable {
			if err != nil {
				err = fmt.Errorf("%T: %w", request, err)
			}
			return response, err
		}
	}
}

// cycle launches a sandbox, runs a detached command and an attached one, and tears it down.
func (c *client) cycle(ctx context.Context, n int) error {
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	api, key, host := cordonv1.NewSupervisorServiceClient(c.conn), keyOf(n), hostOf(n)

	spec := &cordonv1.Spec{Name: key, Env: map[string]string{"KEY": key}}
	script, want := "echo $KEY >>/tmp/runs; echo $KEY", key+"\n"
	if host != "" {
		spec.Network = &cordonv1.Network{Allow: []string{host + ":80"}}
		// The death of its gateway loses a lookup or resets a connection, and a first lookup waits for a supervisor.
		script += fmt.Sprintf(`; for _ in {1..6}; do (exec 3<>/dev/tcp/%s/80; printf 'GET / HTTP/1.0\r\nHost: %[1]s\r\n\r\n' >&3; read -r _ code _ <&3 && echo $code) 2>/dev/null && break; done`, host)
		want += "200\n"
	}
	launched, err := retry(ctx, c, api.Launch, &cordonv1.LaunchRequest{Spec: spec, RequestId: key})
	if err != nil {
		return err
	}
	id, code := launched.GetSandbox().GetId(), int32(1+n%100)

	started, err := retry(ctx, c, api.StartCommand, &cordonv1.StartCommandRequest{
		Sandbox: id, RequestId: "detached", Command: bash(fmt.Sprintf("%s; %s; exit %d", script, forbiddenAttempts, code)),
	})
	if err != nil {
		return err
	}
	waited, err := retry(ctx, c, api.WaitCommand, &cordonv1.WaitCommandRequest{Sandbox: id, CommandId: started.GetCommand().GetId()})
	if err != nil {
		return err
	}
	out, err := retry(ctx, c, c.readOutput, &cordonv1.AttachStart{Sandbox: id, CommandId: started.GetCommand().GetId()})
	if err != nil {
		return err
	}
	if waited.GetResult().GetExitCode() != code || out != want {
		return fmt.Errorf("the detached command wrote %q and ended with %v; want %q and code %d", out, waited.GetResult(), want, code)
	}

	// Either command would show here if it had been started twice.
	ran, err := retry(ctx, c, api.Run, &cordonv1.RunRequest{
		Sandbox: id, RequestId: "attached", Stdin: []byte("input\n"), Command: bash(fmt.Sprintf(`read -r line; echo $line >>/tmp/runs; echo "$(</tmp/runs)"; exit %d`, code+1)),
	})
	if err != nil {
		return err
	}
	if ran.GetResult().GetExitCode() != code+1 || string(ran.GetStdout()) != key+"\ninput\n" {
		return fmt.Errorf("the attached command gave %v; want code %d", ran, code+1)
	}

	ended, err := retry(ctx, c, api.Teardown, &cordonv1.TeardownRequest{Sandbox: id})
	if err != nil {
		return err
	}
	hosts := ended.GetCounters().GetHosts()
	if !strings.Contains(ended.GetSandbox().GetEndMessage(), "torn down") || host != "" && (len(hosts) != 1 || hosts[0].GetHost() != host || hosts[0].GetRxBytes() == 0) {
		return fmt.Errorf("it ended as %v", ended)
	}
	return nil
}

// hurried replaces gRPC's backoff, which would outlast most outages.
func hurried() grpc.DialOption {
	const delay = 20 * time.Millisecond
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: delay, Multiplier: 1, MaxDelay: delay}, MinConnectTimeout: testenv.Patience,
	})
}

func (c *client) readOutput(ctx context.Context, start *cordonv1.AttachStart, options ...grpc.CallOption) (out string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := cordonv1.NewSupervisorServiceClient(c.conn).Attach(ctx, options...)
	if err != nil {
		return "", err
	}
	// Recv says why a send has failed.
	if err := stream.Send(&cordonv1.AttachRequest{Request: &cordonv1.AttachRequest_Start{Start: start}}); err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	for {
		response, err := stream.Recv()
		if err != nil || response.GetResult() != nil {
			return out, err
		}
		out += string(response.GetStdout().GetData()) + string(response.GetStderr().GetData())
	}
}

func bash(script string) *cordonv1.Command {
	return &cordonv1.Command{Argv: [][]byte{[]byte("bash"), []byte("-c"), []byte(script)}}
}
