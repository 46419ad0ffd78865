package guestproc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/files"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/trustmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// trustTimeout bounds the helper, which reads files that a workload may have written.
const trustTimeout = 30 * time.Second

// startHelper has the guest start a helper, and returns its connection and its stdin. It does not wait: if
// the helper cannot start, they end.
func (g *Guest) startHelper(role string, limits ipc.Limits) (conn *ipc.Conn, stdin *os.File, err error) {
	ours, theirs, err := socketPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, nil, err
	}
	defer theirs.Close()
	stdin, theirStdin, err := socketPair(unix.SOCK_STREAM)
	defer theirStdin.Close()
	if err == nil {
		err = g.post(guestmsg.Request{Op: guestmsg.Helper, Role: role}, theirs, theirStdin)
	}
	if err == nil {
		conn, err = ipc.FromFile(ours, limits)
	}
	if err != nil {
		ipc.CloseAll([]*os.File{ours, stdin})
	}
	return conn, stdin, err
}

// Files returns the service for the guest's files. It takes over enclosure, which serves their ACLs.
func (g *Guest) Files(enclosure backend.Files) backend.Files {
	setup := filesmsg.Setup{InGuest: true, User: g.config.Setup.User}
	if setup.User.UID == 0 {
		// gVisor would take any id, but only these can own a file.
		setup.UIDs = filesmsg.IDMap{{Size: account.BlockSize}}
	}
	return files.NewService(files.Target{
		Setup: setup, FixedMounts: true, Enclosure: enclosure,
		StartInGuest: func() (*ipc.Conn, *os.File, error) {
			return g.startHelper(filesmsg.Role, ipc.Limits{Bytes: filesmsg.MaxReplyBytes})
		},
	})
}

// Trust implements backend.Running.
func (g *Guest) Trust(ctx context.Context, certificatePEM []byte, env map[string]string) (map[string]string, error) {
	if g.paused.Load() {
		return nil, errdefs.New(errdefs.SandboxNotRunning, "", "under gVisor that cannot be done while it is paused; resume it first")
	}
	g.trusting.Lock()
	defer g.trusting.Unlock()
	ctx, cancel := context.WithTimeout(ctx, trustTimeout)
	defer cancel()
	helper, stdin, err := g.startHelper(trustmsg.Role, ipc.Limits{Bytes: trustmsg.MaxReplyBytes})
	if err != nil {
		return nil, err
	}
	hangUp := func() { _, _ = helper.Close(), stdin.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	setup := g.config.Setup
	request := trustmsg.Request{InGuest: true, User: setup.User, Root: setup.Root, Workspace: g.config.Workspace, Certificate: certificatePEM, Env: env}
	if setup.Root.Image != nil {
		request.HostBundle, _ = os.ReadFile(cacerts.Bundle()) // A host may have none.
	}
	var reply trustmsg.Reply
	if err = helper.Send(request); err == nil {
		_, err = helper.Recv(&reply)
	}
	if err == nil && reply.Error != "" {
		err = refusal(printable(reply.Error))
	}
	if err != nil {
		return nil, fmt.Errorf("install the sandbox's CA certificate: %w", errors.Join(context.Cause(ctx), err))
	}
	if reply.Skipped != "" {
		g.config.Notice("some programs will not trust the sandbox's CA: %.1000s", printable(reply.Skipped))
	}
	return reply.Env, nil
}
