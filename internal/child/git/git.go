// Package git is the git helper: a child of the supervisor that serves one gitmsg.Request.
// It gives up root before it reads anything of a repository, and reaches the host's
// repositories only through directories that the supervisor has opened for it.
package git

import (
	"cmp"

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
		if err = twoway.Serve(supervisor, jobs); err == nil {
			reply.Result, err = export(jobs[0])
		}
	case request.Task == nil:
		reply.Changed = handback.FindChanged(dirs, bases, request.FindChanged)
	default:
		if reply.Result, err = run(jobs[0]); err == nil && request.Task.Action == gitmsg.Pin {
			reply.Result, err = exportIfAsked(supervisor, reply, jobs[0])
		}
	}
	if err != nil {
		reply = gitmsg.Reply{Error: gitmsg.OneLine(err.Error())}
	}
	return supervisor.Send(reply)
}

func run(job handback.Job) (*gitmsg.Result, error) {
	if job.Sync {
		return twoway.Run(job)
	}
	return handback.Run(job)
}

// export answers gitmsg.Round.Export. It reads both sides afresh, as a new helper would.
func export(job handback.Job) (*gitmsg.Result, error) {
	job.Action, job.Ended = gitmsg.Export, true
	return run(job)
}

// exportIfAsked sends the reply to a Pin, and waits for gitmsg.Round.Export.
func exportIfAsked(supervisor *ipc.Conn, pinned gitmsg.Reply, job handback.Job) (*gitmsg.Result, error) {
	if err := supervisor.Send(pinned); err != nil {
		return nil, err
	}
	var round gitmsg.Round
	if _, err := supervisor.Recv(&round); err != nil || !round.Export {
		return nil, cmp.Or(err, ipc.ErrProtocol)
	}
	return export(job)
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
