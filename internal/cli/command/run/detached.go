package run

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/detach"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// recallRuns reports on the project's runs that have ended detached, and tells of those that
// are still going. With offer, it asks whether to attach to a detached one of the same program,
// and returns that run if so.
func recallRuns(ctx context.Context, sess *session.Session, project, name string, offer bool) (*detach.Run, error) {
	for _, ended := range detach.TakeEnded(func(info detach.Info) bool { return info.Project == project }) {
		sayEnded(sess, ended)
	}
	var offered *detach.Run
	for _, run := range detach.Runs(ctx) {
		if run.Project != project || run.Attached && run.Name != name {
			continue
		}
		sess.Sayf("%s; `supctl attach %s` %s", describeRun(run.Info), run.Sandbox, output.Choose(run.Attached, "takes it over", "goes back to it"))
		if offer && offered == nil && !run.Attached && run.Name == name {
			offered = &run
		}
	}
	for offered != nil {
		_, _ = fmt.Fprintf(sess.Stdout, "supctl: attach to %s? [Y]es, or [n]o to start another: ", offered.Sandbox)
		line, err := terminal.ReadLine(sess.Stdin, false)
		if err != nil {
			return nil, fmt.Errorf("no answer: %w", err)
		}
		switch strings.ToLower(strings.TrimSpace(line)) {
		case "", "y", "yes":
			return offered, nil
		case "n", "no":
			offered = nil
		}
	}
	return offered, nil
}

func describeRun(info detach.Info) string {
	return fmt.Sprintf("%s has been running in %s for %s, %s", info.Name, info.Project, output.Age(timestamppb.New(info.Started)),
		output.Choose(info.Attached, "and has a terminal", "and is detached"))
}

func sayEnded(sess *session.Session, e detach.Ended) {
	sess.Sayf("%s (sandbox %s) ended %s ago while it was detached, with exit code %d", e.Name, e.Sandbox, output.Age(timestamppb.New(e.Time)), e.ExitCode)
	for line := range strings.Lines(e.Said) {
		sess.Sayf("  %s", strings.TrimSuffix(line, "\n"))
	}
}

// attachToRun attaches the terminal to the agent in the sandbox ref, or if ref is "", to the
// user's only detached one. If that agent has ended, it gives its report and its exit code.
func attachToRun(ctx context.Context, sess *session.Session, ref string) error {
	runs := detach.Runs(ctx)
	if ref == "" {
		runs = slices.DeleteFunc(runs, func(run detach.Run) bool { return run.Attached })
		if len(runs) == 1 {
			return runs[0].Attach(ctx, sess)
		}
		for _, run := range runs {
			sess.Sayf("%s: %s", run.Sandbox, describeRun(run.Info))
		}
		return cmdline.Usagef("missing ID")
	}
	// The supervisor knows names and the starts of ids. A whole id works without it.
	id := ref
	if !slices.ContainsFunc(runs, func(run detach.Run) bool { return run.Sandbox == id }) {
		if record, err := sess.Client.Sandbox(ref).Get(ctx); err == nil {
			id = record.GetId()
		}
	}
	if i := slices.IndexFunc(runs, func(run detach.Run) bool { return run.Sandbox == id }); i >= 0 {
		return runs[i].Attach(ctx, sess)
	}
	if ended := detach.TakeEnded(func(info detach.Info) bool { return info.Sandbox == id }); len(ended) > 0 {
		sayEnded(sess, ended[0])
		return cmdline.ExitWith(ended[0].ExitCode)
	}
	return cmdline.Usagef("missing COMMAND: no agent of yours is running in %s", ref)
}
