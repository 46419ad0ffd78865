// Package gitssh serves git's ssh connections from a sandbox that has no key. It answers as an
// ssh server, and runs the same git command on the remote's real server as the user. It runs in
// the gateway, without privilege, and opens no socket itself.
package gitssh

import (
	"bufio"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/cordon/cordon/internal/child/gitpush"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/route"
)

const (
	handshakeTimeout = 30 * time.Second
	// failed is the status with which git's own commands end on an error.
	failed = 128
)

// A Gateway is what one connection needs of the gateway.
type Gateway interface {
	// Remote returns the ssh remote of that name, or nil.
	Remote(name string) *route.Route
	// Dial connects to a remote's server. It reports its own failures.
	Dial(*route.Route) (net.Conn, error)
	// DialAgent connects to the user's ssh agent.
	DialAgent(*route.Route) (net.Conn, error)
	// Report records a *gitpush.Refusal, or another failure.
	Report(*route.Route, error)
}

// Serve serves one connection, whose user is the name of a remote, and which may run one command.
func Serve(conn net.Conn, g Gateway) {
	defer conn.Close()
	config := &ssh.ServerConfig{NoClientAuth: true}
	// Nothing but the workload sees this connection, and it checks no key.
	key, err := ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	if err != nil {
		return
	}
	config.AddHostKey(key)
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout)) // it fails only once closed
	client, channels, requests, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return
	}
	go ssh.DiscardRequests(requests)
	first := <-channels
	if first == nil || first.ChannelType() != "session" {
		return
	}
	go func() {
		for other := range channels {
			_ = other.Reject(ssh.Prohibited, "one command at a time")
		}
	}()
	channel, requests, err := first.Accept()
	if err != nil {
		return
	}
	s := &session{Gateway: g, remote: g.Remote(client.User()), client: channel, gone: client.Wait}
	if !s.readCommand(requests) {
		return
	}
	_ = conn.SetDeadline(time.Time{})
	status := uint32(0)
	err = s.run()
	if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
		status = uint32(exit.ExitStatus()) //nolint:gosec // It arrived as a uint32.
	} else if err != nil {
		status = failed
		_, _ = fmt.Fprintln(channel.Stderr(), "cordon:", err)
	}
	_, _ = channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{status}))
	_ = channel.Close()
	// Let the client hang up, so that it has read all.
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	_ = client.Wait()
}

// A session is one git command.
type session struct {
	Gateway
	remote *route.Route
	client ssh.Channel
	// gone returns once the client has hung up.
	gone    func() error
	command string
	// version2 is set if git has asked for that version of its protocol.
	version2 bool
}

// readCommand waits for the client's command, and reports whether one came.
func (s *session) readCommand(requests <-chan *ssh.Request) bool {
	defer func() { go ssh.DiscardRequests(requests) }()
	for r := range requests {
		var exec struct{ Command string }
		var env struct{ Name, Value string }
		if r.Type == "exec" && ssh.Unmarshal(r.Payload, &exec) == nil {
			s.command = exec.Command
			return r.Reply(true, nil) == nil
		}
		if r.Type == "env" && ssh.Unmarshal(r.Payload, &env) == nil && env.Name == "GIT_PROTOCOL" {
			s.version2 = env.Value == "version=2"
		}
		_ = r.Reply(r.Type == "env", nil) // a failure ends the loop
	}
	return false
}

func (s *session) commandFor(service string) string {
	u, _ := gitremote.ParseSSH(s.remote.Git.URL) // the launch has accepted it
	return service + " '" + u.Path + "'"
}

func (s *session) fail(err error) error {
	s.Report(s.remote, err)
	return err
}

// run runs the command on the server. An *ssh.ExitError is the server's own.
func (s *session) run() error {
	if s.remote == nil {
		return errors.New("the sandbox has no such git remote")
	}
	isPush := s.command == s.commandFor("git-receive-pack")
	switch {
	case isPush && len(s.remote.Git.Push) == 0:
		return s.fail(gitpush.ErrOff)
	case !isPush && s.command != s.commandFor("git-upload-pack"):
		return s.fail(&gitpush.Refusal{Reason: "the user's ssh key is only for fetching and pushing " + s.remote.Git.URL})
	}
	server, err := s.connect()
	if err != nil {
		return err
	}
	defer server.Close()
	go func() { _, _ = s.gone(), server.Close() }()
	remote, err := server.NewSession()
	if err != nil {
		return s.fail(err)
	}
	input, _ := remote.StdinPipe() // it fails only after Start
	var refused atomic.Bool
	remote.Stdout, remote.Stderr = unless{&refused, s.client}, unless{&refused, s.client.Stderr()}
	if s.version2 && !isPush {
		_ = remote.Setenv("GIT_PROTOCOL", "version=2") // git falls back if the server does not take it
	}
	if err := remote.Start(s.command); err != nil {
		return s.fail(err)
	}
	var report []byte
	go func() {
		// At the end of its input, a server gives up on a push that is cut short.
		defer input.Close()
		if !isPush {
			_, _ = io.Copy(input, s.client)
		} else if report = s.push(input, server); report != nil {
			refused.Store(true)
		}
	}()
	if err = remote.Wait(); !refused.Load() {
		return err
	}
	// git reads no answer before it has sent its pack, and hangs up once it has the answer.
	sent := make(chan struct{})
	go func() { defer close(sent); _, _ = io.Copy(io.Discard, s.client) }()
	_, err = s.client.Write(report)
	_ = s.client.CloseWrite()
	<-sent
	return err
}

// An unless passes a server's output on until the push is refused.
type unless struct {
	refused *atomic.Bool
	to      io.Writer
}

func (u unless) Write(p []byte) (int, error) {
	if u.refused.Load() {
		return len(p), nil
	}
	return u.to.Write(p)
}

// push forwards a push, and returns the answer for git if it is refused. Any other failure leaves the
// server with a push that is cut short, and the server says so.
func (s *session) push(to io.Writer, server *ssh.Client) (report []byte) {
	in := bufio.NewReader(s.client)
	push, err := gitpush.Read(in)
	if err == nil {
		err = push.Check(s.remote.Git.Push)
	}
	if err == nil {
		err = push.Forward(to, in, func(request []byte) (io.ReadCloser, error) { return s.fetch(server, request) })
	}
	refusal, ok := errors.AsType[*gitpush.Refusal](err)
	if !ok {
		return nil
	}
	s.Report(s.remote, refusal)
	return push.Report(refusal)
}

// fetch implements gitpush.UploadPack.
func (s *session) fetch(server *ssh.Client, request []byte) (io.ReadCloser, error) {
	remote, err := server.NewSession()
	if err != nil {
		return nil, err
	}
	input, _ := remote.StdinPipe() // these fail only after Start
	output, _ := remote.StdoutPipe()
	if err = remote.Start(s.commandFor("git-upload-pack")); err == nil {
		err = gitpush.SkipAdvertisement(output)
	}
	if err == nil {
		_, err = input.Write(request)
	}
	if err != nil {
		return nil, errors.Join(err, remote.Close())
	}
	return struct {
		io.Reader
		io.Closer
	}{output, remote}, nil
}
