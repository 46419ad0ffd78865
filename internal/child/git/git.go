// Package git is the git helper: a child of the supervisor that serves one gitmsg.Request.
// It gives up root before it reads anything of a repository, and reaches the host's
// repositories only through directories that the supervisor has opened for it.
package git

import (
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway"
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
	dirs, bases := gitdir.Dir{File: files.Get(request.Dirs)}, gitdir.Dir{File: files.Get(request.Bases)}
	var jobs []handback.Job
	if request.Task != nil {
		jobs = append(jobs, handback.Job{Task: *request.Task, Files: files, Dirs: dirs, Bases: bases})
	}
	for range request.Follow {
		job := handback.Job{Dirs: dirs, Bases: bases}
		if err := supervisor.Send(gitmsg.Reply{}); err != nil {
			return err
		}
		if job.Files, err = supervisor.Recv(&job.Task); err != nil {
			return err
		}
		if job.Action == gitmsg.Follow {
			jobs = append(jobs, job)
		}
	}

	var reply gitmsg.Reply
	switch err = confine(request, jobs); {
	case err != nil:
	case request.Prepare != nil:
		reply.View, err = view.Prepare(supervisor, request, files)
	case request.Follow > 0:
		err = twoway.Serve(supervisor, jobs)
	case request.Task == nil:
		reply.Changed = handback.FindChanged(dirs, bases, request.FindChanged)
	case request.Task.Sync:
		reply.Result, err = twoway.Run(jobs[0])
	default:
		reply.Result, err = handback.Run(jobs[0])
	}
	if err != nil {
		reply = gitmsg.Reply{Error: gitmsg.OneLine(err.Error())}
	}
	return supervisor.Send(reply)
}

func confine(request gitmsg.Request, jobs []handback.Job) error {
	confinement := harden.Confinement{
		User:  request.User,
		Umask: 0o022, Filter: request.Filter,
		// The calling thread is the one that starts git.
		ThreadFilter: request.CommandFilter,
	}
	if len(jobs) > 0 {
		confinement.Root = func() error { return handback.EnterRoot(request.User, jobs) }
	}
	return harden.Confine(confinement)
}
