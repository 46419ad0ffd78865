package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Launch a sandbox that may reach one host, and run a command in it.
func Example() {
	ctx := context.Background()
	c, err := client.New("")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	sandbox, err := c.Launch(ctx, &cordonv1.Spec{
		Workspace: &cordonv1.Workspace{Source: "/home/me/project"},
		Network:   &cordonv1.Network{Allow: []string{"modules.example"}},
		Lifetime:  &cordonv1.Lifetime{EndsWithClient: true},
	})
	if err != nil {
		log.Print(err)
		return
	}

	cmd := sandbox.Command(ctx, "go", "test", "./...")
	cmd.Stdout, cmd.Stderr, cmd.Timeout = os.Stdout, os.Stderr, 10*time.Minute
	if err := cmd.Run(); err != nil {
		fmt.Println("failed:", err)
	}
	for _, denial := range cmd.Result.GetDenials() {
		fmt.Println("refused:", denial.GetHost())
	}
}

// dev stands for a sandbox launched with `supctl launch --name dev`.
func dev() *client.Sandbox {
	c, err := client.New("")
	if err != nil {
		log.Fatal(err)
	}
	return c.Sandbox("dev")
}

func ExampleSandbox_Run() {
	resp, err := dev().Run(context.Background(), &cordonv1.RunRequest{
		Command:        &cordonv1.Command{Argv: client.Argv("wc", "-c")},
		Stdin:          []byte("hello"),
		MaxOutputBytes: 64 << 10,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s exit %d, truncated %v\n", resp.GetStdout(), resp.GetResult().GetExitCode(), resp.GetTruncated())
}

// Start a build, and follow its output.
func ExampleSandbox_Attach() {
	ctx, sandbox := context.Background(), dev()
	info, err := sandbox.Command(ctx, "make").StartDetached()
	if err != nil {
		log.Fatal(err)
	}
	attachment := sandbox.Attach(ctx, info.GetId())
	attachment.Stdout, attachment.Stderr = os.Stdout, os.Stderr
	attachment.Dropped = func(stream string, n uint64) { fmt.Printf("[%d bytes of %s lost]\n", n, stream) }
	err = attachment.Run()
	fmt.Println("read up to", attachment.StdoutOffset, "and ended with", err)
}

// Approve the held connections to one host, and reject the others.
func ExampleSandbox_Events() {
	ctx, sandbox := context.Background(), dev()
	for event, err := range sandbox.Events(ctx, client.EventOptions{Follow: true}) {
		if err == nil && event.GetType() == cordonv1.EventType_EVENT_TYPE_ASKED {
			err = sandbox.AnswerAsk(ctx, &cordonv1.AnswerAskRequest{Host: event.GetHost(), Approve: event.GetHost() == "index.example"})
		}
		if err != nil && !errors.Is(err, client.ErrAskNotFound) {
			log.Fatal(err)
		}
	}
}

// Speak HTTP to a server on port 3000 inside.
func ExampleSandbox_Dial() {
	sandbox := dev()
	web := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return sandbox.Dial(ctx, 3000) },
	}}
	resp, err := web.Get("http://localhost/")
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
}

// A run reaches the host only if it was bound to it.
func ExampleRuns() {
	ctx := context.Background()
	var runs client.Runs
	if err := runs.BindHost(client.RunKey{Run: "run-1", Conversation: "chat"}); err != nil {
		log.Fatal(err)
	}
	for _, run := range []string{"run-1", "run-2"} {
		executor, report := runs.Lookup(ctx, client.RunKey{Run: run, Conversation: "chat"})
		out, err := executor.Command(ctx, "echo", "hello").Output()
		fmt.Printf("%v %q refused=%v\n", report.GetStatus(), out, errors.Is(err, client.ErrIsolationUnknown))
	}
	// Output:
	// ISOLATION_STATUS_NONE "hello\n" refused=false
	// ISOLATION_STATUS_UNKNOWN "" refused=true
}
