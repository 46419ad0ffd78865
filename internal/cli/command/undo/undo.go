// Package undo has `supctl undo`, which takes back what an agent's run did to a project. It runs
// with the user's rights.
package undo

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/undo"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// Command returns `supctl undo`.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "undo [RUN] [flags]",
		Short: "Put the project back as it was before an agent's run",
		Long: `Undo takes back what changed during a run of "supctl agent": files, the index, branches, tags,
stashes and a merge or rebase in progress. Without RUN it takes back the project's last run or undo,
so a second undo reverses the first. Ignored directories are left out.

If you have changed any of the same things since, it changes nothing, and exits with 1. It cannot
tell the edits that you made during the run from the agent's: leave those out with --keep.`,
		Example: "  supctl undo\n  supctl undo --list\n  supctl undo 5f3a9c01 --keep notes.md",
		Args:    cmdline.Operands("[RUN]"),
	}
	var options undo.Options
	flags := cmd.Flags()
	list := flags.BoolP("list", "l", false, "list the project's undo points, newest first")
	flags.BoolVarP(&options.DryRun, "dry-run", "n", false, "only say what would change")
	flags.Var(cmdline.AppendString(&options.Keep), "keep", "leave `PATH` as it is; .git stands for the index and the refs (repeatable)")
	flags.BoolVar(&options.Force, "force", false, "overwrite what has changed since the run; the next undo brings that back")
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		id := append(args, "")[0]
		if *list && (id != "" || options.DryRun || options.Force || len(options.Keep) > 0) {
			return cmdline.Usagef("--list takes no RUN, and no flag but -o")
		}
		// A signal stops the preparation, but not the writing of the project.
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
		defer stop()
		history, err := find(ctx, id)
		if err != nil {
			return err
		}
		history.Watch = undo.WatchThrough(sess.Client)
		if *list {
			return printPoints(ctx, sess, history, *asJSON)
		}
		if !history.Exists() {
			return fmt.Errorf("there is nothing to undo in %s: no agent has run there", history.Root)
		}
		if options.Keep, err = relativeTo(history.Root, options.Keep); err != nil {
			return err
		}
		result, err := history.Undo(ctx, id, options)
		if result == nil {
			return err
		}
		if err := printChanges(sess, result, options, *asJSON); err != nil {
			return err
		}
		if err != nil {
			return fmt.Errorf("the undo is incomplete: %w; once that is mended, `supctl undo %s` finishes it", err, result.Undone.ID)
		}
		return conclude(sess, history.Root, result, options)
	}
	return cmd
}

// find returns the history that has the point with this id. With "", it returns that of the nearest
// directory in which an agent has run, within the repository around the current one.
func find(ctx context.Context, id string) (*undo.History, error) {
	open := func(root string) (*undo.History, error) { return undo.Open(ctx, userenv.New(os.Environ(), root), root) }
	if id != "" {
		root, err := undo.RootOf(userenv.New(os.Environ()), id)
		if err != nil {
			return nil, err
		}
		return open(root)
	}
	here, err := project.At(".")
	if err != nil {
		return nil, err
	}
	around, err := project.Around(".")
	if err != nil {
		return nil, err
	}
	for dir := here.Root; dir != "/"; dir = filepath.Dir(dir) {
		if history, err := open(dir); err == nil && history.Exists() {
			return history, nil
		}
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			break
		}
	}
	return open(around.Root)
}

// relativeTo turns paths from the command line into paths within the project. Outside it, they are taken from its top.
func relativeTo(root string, names []string) (relative []string, err error) {
	here, err := project.At(".")
	if err != nil {
		return nil, err
	}
	start, err := filepath.Rel(root, here.Root)
	if err != nil || !filepath.IsLocal(start) {
		start = "."
	}
	for _, name := range names {
		inRoot := filepath.Join(start, name)
		if filepath.IsAbs(name) {
			dir, _ := userenv.FollowLinks("/", filepath.Dir(filepath.Clean(name)))
			inRoot, _ = filepath.Rel(root, filepath.Join(dir, filepath.Base(name)))
		}
		if !filepath.IsLocal(inRoot) {
			return nil, cmdline.Usagef("--keep %s: that is not in %s", name, root)
		}
		relative = append(relative, inRoot)
	}
	return relative, nil
}

func printPoints(ctx context.Context, sess *session.Session, history *undo.History, asJSON bool) error {
	points, err := history.Points(ctx)
	if err != nil {
		return err
	}
	type row struct {
		ID      string    `json:"id"`
		Agent   string    `json:"agent"`
		Undoes  string    `json:"undoes"`
		Start   time.Time `json:"startTime"`
		Running bool      `json:"running"`
		Changed string    `json:"changed"`
	}
	rows, table := []row{}, output.Table{}
	table.Row("RUN", "AGE", "BY", "CHANGED")
	for _, p := range points {
		rows = append(rows, row{p.ID, p.Agent, p.Undoes, p.Start, p.Running, p.Summary})
		table.Row(p.ID, output.Age(timestamppb.New(p.Start)), author(p), output.Choose(p.Running, "(still running)", p.Summary))
	}
	if asJSON {
		return output.WriteJSON(sess.Stdout, map[string]any{"points": rows})
	}
	return table.Print(sess.Stdout)
}

func author(p *undo.Point) string { return output.Choose(p.Undoes == "", p.Agent, "undo of "+p.Undoes) }

// printChanges lists the changes on stdout. After a refusal, the text has only the conflicts.
func printChanges(sess *session.Session, result *undo.Result, options undo.Options, asJSON bool) error {
	if asJSON {
		return output.WriteJSON(sess.Stdout, map[string]any{
			"run": result.Undone.ID, "refused": result.Refused, "changes": append([]undo.Change{}, result.Changes...), "undoneBy": result.Redo})
	}
	var table output.Table
	for _, change := range result.Changes {
		if change.Conflict != "" && (result.Refused || options.DryRun) {
			table.Row("conflict", change.What+" "+change.Conflict)
		} else if !result.Refused || options.DryRun {
			table.Row(change.Action, change.What)
		}
	}
	return table.Print(sess.Stdout)
}

// conclude says what happened and what was left, and returns the command's exit.
func conclude(sess *session.Session, root string, result *undo.Result, options undo.Options) error {
	point := result.Undone
	name := fmt.Sprintf("%s (%s, %s)", point.ID, author(point), output.LocalTime(timestamppb.New(point.Start)))
	if result.Refused {
		for _, other := range result.Overlapping {
			sess.Sayf("%s (%s) ran there at the same time, and what it changed meanwhile would be undone too", other.ID, author(other))
		}
		if point.Late {
			sess.Sayf("supctl did not see the run end, so it cannot tell whether the agent changed what you have changed since")
		}
		sess.Sayf("nothing was changed in %s; `--keep PATH` leaves a path out, and `--force` undoes %s anyway, after saving what is there", root, name)
		return cmdline.ExitStatus(cmdline.ExitCheckFailed)
	}
	reasons, paths := []string{}, map[string][]string{}
	for _, left := range result.Left {
		reasons, paths[left.Why] = output.AppendNew(reasons, left.Why), append(paths[left.Why], left.Path)
	}
	for _, why := range reasons {
		sess.Sayf("not undone (%s): %s", why, undo.List(paths[why]))
	}
	if len(result.Ignored) > 0 {
		sess.Sayf("ignored, and so left out: %s", undo.List(result.Ignored))
	}
	switch {
	case len(result.Changes) == 0:
		sess.Sayf("nothing of %s is left to undo in %s", name, root)
	case options.DryRun:
		sess.Sayf("that would undo %s in %s", name, root)
	case result.Redo == "":
		sess.Sayf("undid %s in %s", name, root)
	default:
		sess.Sayf("undid %s in %s; `supctl undo %s` reverses that", name, root, result.Redo)
	}
	return nil
}
