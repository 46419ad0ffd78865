package undo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/cli/undo/snapshot"
)

// Options say how to undo a point.
type Options struct {
	// Keep lists paths to leave as they are, as the user wrote them. Dir is the user's directory, relative to the project.
	Keep []string
	Dir  string
	// Force overwrites what has changed since the run.
	Force bool
	// DryRun changes nothing.
	DryRun bool
}

// Result is what an undo did, or would do.
type Result struct {
	// Undone is the point that was taken back.
	Undone *Point
	// Refused is set if nothing was changed because of conflicts or of Overlapping.
	Refused bool
	// Overlapping lists the other runs that were going at the same time, if their changes cannot be told from this one's.
	Overlapping []*Point
	Changes     []Change
	Left        []snapshot.Leftover
	// Lost and Overwritten are as in snapshot.Plan.
	Lost, Overwritten []string
	// Ignored lists the directories that the point leaves out because they are ignored.
	Ignored []string
	// Redo is the id of the point that takes this undo back, if it changed anything.
	Redo string
}

// RunningError refuses an undo because a run is still going in the project.
type RunningError struct{ Point *Point }

func (e RunningError) Error() string {
	return fmt.Sprintf("%s is still at work in %s", e.Point.Agent, e.Point.Root)
}

// Undo takes back the point with this id, or with "", the newest. An error comes with a result if
// some steps were taken.
func (h *History) Undo(ctx context.Context, id string, options Options) (*Result, error) {
	unlock, err := h.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	points, err := h.settled(ctx)
	if err != nil {
		return nil, err
	}
	result, err := h.choose(points, id)
	if err != nil {
		return nil, err
	}
	request, err := h.request(ctx, result.Undone, options)
	if err != nil {
		return nil, err
	}
	plan, err := h.plan(ctx, request, options)
	if err != nil {
		return nil, err
	}
	result.Changes, result.Left, result.Lost, result.Ignored = Changes(plan), plan.Left, plan.Lost, ignoredTrees(request.Before)
	result.Overwritten = plan.Overwritten
	result.Refused = len(result.Changes) > 0 && len(result.Overlapping) > 0 && !options.Force ||
		slices.ContainsFunc(plan.Steps, func(s snapshot.Step) bool { return s.Blocked || s.Conflict != "" && !options.Force })
	if result.Refused || options.DryRun || len(result.Changes) == 0 {
		return result, nil
	}
	if err := plan.Stage(ctx); err != nil {
		return nil, fmt.Errorf("%w; nothing was changed", err)
	}
	// The record comes first, so that an undo that is cut short can be undone too.
	redo := &Point{ID: NewID(), Root: []byte(h.Root), Undoes: result.Undone.ID, Start: time.Now(), Before: request.Now.ID()}
	if err := h.write(redo); err != nil {
		return nil, err
	}
	applyErr := plan.Apply()
	redo.End = time.Now()
	kept, err := h.finish(context.WithoutCancel(ctx), redo, request.Now, request.Before)
	if kept {
		result.Redo = redo.ID
	}
	return result, errors.Join(applyErr, err, h.prune(true))
}

// choose finds the point to undo.
func (h *History) choose(points []*Point, id string) (*Result, error) {
	at := slices.IndexFunc(points, func(p *Point) bool { return id == "" || p.ID == id })
	if at < 0 && id == "" {
		return nil, fmt.Errorf("there is nothing to undo in %s: no run of an agent has changed it", h.Root)
	} else if at < 0 {
		return nil, fmt.Errorf("%s has no undo point %s", h.Root, id)
	}
	result := &Result{Undone: points[at]}
	for _, other := range points {
		if other.Running {
			return nil, RunningError{other}
		}
		if result.Undone.Authors == nil && other != result.Undone && other.Start.Before(result.Undone.End) && other.End.After(result.Undone.Start) {
			result.Overlapping = append(result.Overlapping, other)
		}
	}
	return result, nil
}

// request loads a point's snapshots, and takes one of the project as it is now.
func (h *History) request(ctx context.Context, point *Point, options Options) (r snapshot.Request, err error) {
	r.Overwrite, r.Authors = options.Force, point.Authors
	if point.Late {
		r.Ended = point.End
	}
	if r.Before, err = h.store.Load(point.Before); err == nil {
		r.After, err = h.store.Load(point.After)
	}
	if err != nil {
		return r, fmt.Errorf("the undo point %s is lost: %w", point.ID, err)
	}
	r.Now, err = h.store.Take(ctx, h.Root, r.Before, r.After)
	return r, err
}
