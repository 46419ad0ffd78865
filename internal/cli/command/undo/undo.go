// Package undo has `supctl undo`, which takes back what an agent's run did to a project. It runs
// with the user's rights.
package undo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/detach"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/undo"
	"github.com/cordon/cordon/internal/cli/undo/snapshot"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/cli/worktree"
)

// Command returns `supctl undo`.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "undo [RUN] [flags]",
		Short: "Put the project back as it was before an agent's run",
		Long: `Undo takes back what changed during a run of "supctl agent": files, the index, branches, tags,
stashes and a merge or rebase in progress. Without RUN it takes back the project's last run or undo,
so a second undo reverses the first. Ignored directories are left out.

Your own edits stay. If you have changed any of the same things as the agent, during the run or
since, it changes nothing, and exits with 1.`,
		Example: "  supctl undo\n  supctl undo --list\n  supctl undo 5f3a9c01 --keep notes.md",
		Args:    cmdline.Operands("[RUN]"),
	}
	var options undo.Options
	flags := cmd.Flags()
	list := flags.BoolP("list", "l", false, "list the project's undo points, newest first")
	flags.BoolVarP(&options.DryRun, "dry-run", "n", false, "only say what would change")
	flags.Var(cmdline.AppendString(&options.Keep), "keep", "leave `PATH` as it is; .git stands for the index and the refs (repeatable)")
	flags.BoolVar(&options.Force, "force", false, "overwrite what you have changed too; the next undo brings that back")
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
		if id == "" {
			if err := checkWorktrees(ctx, history); err != nil {
				return err
			}
		}
		if !history.Exists() {
			return fmt.Errorf("there is nothing to undo in %s: no agent has run there", history.Root)
		}
		options.Dir = placeIn(history.Root)
		result, err := history.Undo(ctx, id, options)
		if running, ok := errors.AsType[undo.RunningError](err); ok {
			return fmt.Errorf("%w; %s", err, howToEnd(ctx, sess, running.Point))
		} else if result == nil {
			return err
		}
		if result.Redo != "" {
			detach.Retract("`supctl undo " + result.Undone.ID + "`")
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

// checkWorktrees fails if a run in one of the project's worktrees has ended later than the project's own last point.
// The user may mean either.
func checkWorktrees(ctx context.Context, history *undo.History) error {
	var last *undo.Point
	for _, dir := range worktree.Dirs(project.Project{Root: history.Root}) {
		other, err := undo.Open(ctx, userenv.New(os.Environ(), dir), dir)
		if err != nil {
			return err
		}
		other.Watch = history.Watch
		// A worktree whose points cannot be read is no reason to refuse.
		if points, _ := other.Points(ctx); len(points) > 0 && !points[0].Running && (last == nil || points[0].End.After(last.End)) {
			last = points[0]
		}
	}
	if last == nil {
		return nil
	}
	own, err := history.Points(ctx)
	if err != nil || len(own) > 0 && (own[0].Running || own[0].End.After(last.End)) {
		return err
	}
	advice := fmt.Sprintf("`supctl undo %s` undoes it", last.ID)
	if len(own) > 0 {
		advice += fmt.Sprintf(", and `supctl undo %s` the last one in %s", own[0].ID, history.Root)
	}
	return fmt.Errorf("the last run (%s) was in the worktree %s; %s", author(last), last.Root, advice)
}

// placeIn returns the current directory, relative to the project. Outside the project, it returns its top.
func placeIn(root string) string {
	if here, err := project.At("."); err == nil {
		if dir, err := filepath.Rel(root, here.Root); err == nil && filepath.IsLocal(dir) {
			return dir
		}
	}
	return "."
}

// howToEnd names the commands that reach the sandbox of a run that is still going.
func howToEnd(ctx context.Context, sess *session.Session, point *undo.Point) string {
	found, err := sess.Client.List(ctx, &cordonv1.ListRequest{Labels: map[string]string{undo.Label: point.ID}})
	if err != nil || len(found) == 0 {
		return "end it first"
	}
	id := found[0].GetId()
	advice := fmt.Sprintf("`%s teardown %s` ends it", sess.Supctl(), id)
	// Only a run on a terminal can be attached to.
	if slices.ContainsFunc(detach.Runs(ctx), func(run detach.Run) bool { return run.Sandbox == id }) {
		return fmt.Sprintf("`%s attach %s` goes back to it, and %s", sess.Supctl(), id, advice)
	}
	return advice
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
		Lost    string    `json:"lost"`
	}
	rows, table := []row{}, output.Table{}
	table.Row("RUN", "AGE", "BY", "CHANGED")
	for _, p := range points {
		rows = append(rows, row{p.ID, p.Agent, p.Undoes, p.Start, p.Running, p.Summary, p.Lost})
		changed := p.Summary
		if p.Lost != "" {
			changed = strings.TrimPrefix(changed+"; lost for good: "+p.Lost, "; ")
		}
		if p.Made != "" {
			changed = strings.TrimPrefix(changed+"; made the ignored "+p.Made, "; ")
		}
		table.Row(p.ID, output.Age(timestamppb.New(p.Start)), author(p), output.Choose(p.Running, "(still running)", changed))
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
			"run": result.Undone.ID, "refused": result.Refused, "changes": append([]undo.Change{}, result.Changes...),
			"lost": append([]string{}, result.Lost...), "undoneBy": result.Redo})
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

// gitConflicts returns the flags that leave out each repository with a conflict, and names the parts among
// those conflicts that hold commits.
func gitConflicts(changes []undo.Change) (keeps, commits string) {
	var flags, parts []string
	for _, change := range changes {
		if change.Conflict == "" || change.GitDir == "" {
			continue
		}
		flags = output.AppendNew(flags, "--keep "+output.ShellQuote(change.GitDir))
		for _, kind := range []string{"branch ", "repository ", "HEAD", "the refs", "the stash"} {
			if strings.HasPrefix(change.What, kind) {
				parts = append(parts, change.What)
			}
		}
	}
	return strings.Join(flags, " "), undo.List(parts)
}

// conclude says what happened and what was left, and returns the command's exit.
func conclude(sess *session.Session, root string, result *undo.Result, options undo.Options) error {
	point := result.Undone
	name := fmt.Sprintf("%s (%s, %s)", point.ID, author(point), output.LocalTime(timestamppb.New(point.Start)))
	if len(result.Lost) > 0 {
		sess.Sayf("undo cannot bring back what the run deleted or overwrote, and was not saved: %s", undo.List(result.Lost))
	}
	keeps, commits := gitConflicts(result.Changes)
	if result.Refused {
		for _, other := range result.Overlapping {
			sess.Sayf("%s (%s) ran there at the same time, and what it changed meanwhile would be undone too", other.ID, author(other))
		}
		if point.Late && point.Authors == nil {
			sess.Sayf("supctl did not see the run end, so it cannot tell whether the agent changed what you have changed since")
		}
		sess.Sayf("nothing was changed in %s", root)
		if keeps != "" {
			sess.Sayf("`%s` restores only the files, and leaves the commits, branches and index as they are", keeps)
		}
		if slices.ContainsFunc(result.Changes, func(c undo.Change) bool { return c.Conflict != "" && c.GitDir == "" }) {
			sess.Sayf("`--keep PATH` leaves a file or a directory as it is")
		}
		sess.Sayf("`--force` undoes %s anyway, and %s; a second `supctl undo` brings that back", name,
			output.Choose(commits == "", "overwrites your own changes to those", "drops your own work, with your commits on "+commits))
		return cmdline.ExitStatus(cmdline.ExitCheckFailed)
	}
	reasons, paths := []string{}, map[string][]string{}
	isLost := func(path string) bool {
		return slices.Contains(result.Lost, path) || slices.Contains(result.Lost, path+"/")
	}
	isNamed := func(dir string) bool {
		return isLost(dir) || slices.ContainsFunc(result.Left, func(left snapshot.Leftover) bool { return left.Path+"/" == dir })
	}
	for _, left := range result.Left {
		if isLost(left.Path) {
			continue
		}
		reasons, paths[left.Why] = output.AppendNew(reasons, left.Why), append(paths[left.Why], left.Path)
	}
	for _, why := range reasons {
		sess.Sayf("not undone (%s): %s", why, undo.List(paths[why]))
	}
	if ignored := slices.DeleteFunc(result.Ignored, isNamed); len(ignored) > 0 {
		sess.Sayf("ignored, and so left out: %s", undo.List(ignored))
	}
	if point.Authors == nil && point.Undoes == "" && len(result.Changes) > 0 {
		sess.Sayf("the sandbox kept no journal of its changes, so the list includes any that you made during the run")
	}
	if len(result.Overwritten) > 0 && len(result.Changes) > 0 {
		sess.Sayf("your work on %s during the run has been overwritten or removed; any copy that the agent made goes with its other changes, "+
			"and a second `supctl undo` brings it back", undo.List(result.Overwritten))
	}
	if commits != "" && result.Redo != "" {
		sess.Sayf("any commits that you had made on %s are dropped; `supctl undo %s` brings them back", commits, result.Redo)
	}
	switch {
	case len(result.Changes) == 0 && point.Summary == "":
		sess.Sayf("nothing of %s can be undone in %s; `supctl undo --list` has the earlier runs", name, root)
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
