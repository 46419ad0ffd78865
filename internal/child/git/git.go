// Package git is the git helper: a short-lived child of the supervisor that serves one
// gitmsg.Request. It gives up root before it reads anything of a repository, and reaches
// the host's repositories only through directories that the supervisor has opened for it.
package git

import (
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/view"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(gitmsg.Role, serve) }

// serve reads the request, confines the process, and sends the final reply.
func serve(supervisor *ipc.Conn) error {
	var request gitmsg.Request
	files, err := supervisor.Recv(&request)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	var reply gitmsg.Reply
	switch err = confine(request, files); {
	case err != nil:
	case request.Prepare != nil:
		reply.View, err = view.Prepare(supervisor, request, files)
	case request.Task != nil:
		reply.Result, err = handback.Run(request, files)
	default:
		reply.Changed = handback.FindChanged(request, files)
	}
	if err != nil {
		reply = gitmsg.Reply{Error: gitmsg.OneLine(err.Error())}
	}
	return supervisor.Send(reply)
}

func confine(request gitmsg.Request, files ipc.Files) error {
	confinement := harden.Confinement{
		User:  request.User,
		Umask: 0o022, Filter: request.Filter,
		// The calling thread is the one that starts git.
		ThreadFilter: request.CommandFilter,
	}
	if request.Task != nil {
		confinement.Root = func() error { return handback.EnterRoot(request, files) }
	}
	return harden.Confine(confinement)
}
