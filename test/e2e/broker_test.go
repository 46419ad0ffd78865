package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	callBrokerByPort   = `curl -sS "$CORDON_BROKER_URL/port"`
	callBrokerBySocket = "curl -sS --unix-socket /run/cordon/broker.sock http://broker/socket"
)

func TestBrokerAnswersOnItsPortAndItsSocketWithNoNetwork(t *testing.T) {
	s := harness.Start(t)
	socket := filepath.Join(s.TempDir(), "broker.sock")
	harness.ServeUnix(t, harness.Alice, socket, harness.Says("broker"))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	harness.Serve(t, listener, harness.Says("broker"))

	for _, upstream := range []string{"unix:" + socket, listener.Addr().String()} {
		box := s.Launch("--network", "none", "--broker", upstream)
		box.Sh("echo $CORDON_BROKER_URL").WantOut("http://127.0.0.1:8787\n")
		box.Sh(callBrokerByPort).WantOut("broker /port\n")
		box.Sh(callBrokerBySocket).WantOut("broker /socket\n")
		// The relay is the only way there.
		box.Sh("curl -sS http://" + listener.Addr().String()).WantCode(7)
	}
	s.Sh("curl -sS http://127.0.0.1:8787/").WantCode(7)
	s.Sh(callBrokerBySocket).WantCode(7)
}

func TestBrokerMayStartLateAndRestartAndAFailedDialIsAnEvent(t *testing.T) {
	s := harness.Start(t)
	socket := filepath.Join(s.TempDir(), "broker.sock")
	box := s.Launch("--broker", "unix:"+socket)
	box.Sh(callBrokerByPort).WantFailure()
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_BROKER_FAILED, "")

	for _, name := range []string{"first", "second"} {
		stop := harness.ServeUnix(t, harness.Alice, socket, harness.Says(name))
		box.Sh(callBrokerByPort).WantOut(name + " /port\n")
		stop()
		box.Sh(callBrokerBySocket).WantFailure()
	}
}

func TestFailedDialOfATCPBrokerIsAnEvent(t *testing.T) {
	s := harness.Start(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	stop := harness.Serve(t, listener, harness.Says("broker"))
	box := s.Launch("--broker", listener.Addr().String())
	box.Sh(callBrokerByPort).WantOut("broker /port\n")
	stop()
	box.Sh(callBrokerByPort).WantFailure()
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_BROKER_FAILED, "")
}

func TestBrokerIsDialledAsTheCallerEachTime(t *testing.T) {
	s := harness.Start(t)
	socket := filepath.Join(s.TempDir(), "broker.sock")
	listener, err := net.Listen("unix", socket)
	harness.Check(t, err)
	harness.Check(t, os.Chmod(socket, 0o666))
	type connKey struct{}
	server := &http.Server{
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if raw, err := r.Context().Value(connKey{}).(*net.UnixConn).SyscallConn(); err == nil {
				_ = raw.Control(func(fd uintptr) {
					if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
						_, _ = fmt.Fprintln(w, peer.Uid, peer.Gid)
					}
				})
			}
		}),
	}
	go server.Serve(listener) //nolint:errcheck // It ends with Close.
	defer server.Close()

	box := s.Launch("--broker", "unix:"+socket)
	box.Sh(callBrokerByPort).WantOut(fmt.Sprintln(harness.Alice.UID, harness.Alice.GID))
	harness.Check(t, os.Chmod(socket, 0o600))
	box.Sh(callBrokerByPort).WantFailure()
}

func TestLinkPlantedInPlaceOfTheBrokerIsNotFollowed(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	project, agent := s.TempDir(), filepath.Join(s.TempDir(), "agent.sock")
	harness.ServeUnix(t, harness.Alice, filepath.Join(project, "broker.sock"), harness.Says("broker"))
	harness.ServeUnix(t, harness.Alice, agent, harness.Says("agent"))
	s.Sh(callBrokerByPort, "--broker", "unix:"+agent).WantOut("agent /port\n")
	flags := []string{"--workspace", ".", "--broker", "unix:broker.sock"}

	box := s.In(project).Launch(flags...)
	box.Sh(callBrokerByPort).WantOut("broker /port\n")
	box.Sh("ln -sf " + agent + " broker.sock; ln -s " + filepath.Dir(agent) + " dir").OK()
	box.Sh(callBrokerByPort).WantFailure().WantNowhere("agent /port")
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_BROKER_FAILED, "")

	// Nor by the next sandbox.
	s.In(project).Sh(callBrokerByPort, flags...).WantCode(125).WantErr("symbolic link")
	s.In(project).Sh(callBrokerByPort, "--workspace", ".", "--broker", "unix:dir/agent.sock").WantCode(125).WantErr("symbolic link")
}

func TestBrokerCannotLeadToTheSupervisor(t *testing.T) {
	s := harness.Start(t)
	supctl := harness.Binary(t, "supctl")
	box := s.Launch("--broker", "unix:"+s.Socket, "--mount", supctl)
	box.Exec(supctl, "--socket", "/run/cordon/broker.sock", "launch").WantCode(125)
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_BROKER_FAILED, "")
	s.Supctl("ls", "-q").WantOut(box.ID + "\n")
	box.Supctl("events").WantOutHas("supervisor's own socket")
}
