package undo

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// bounds say which of a project's points are kept.
type bounds struct {
	points int
	age    time.Duration
	// bytes does not apply to the newest two points, so that an undo can always be undone.
	bytes int64
}

func defaultBounds() bounds { return bounds{points: 20, age: 30 * 24 * time.Hour, bytes: 2 << 30} }

// prune drops the points that exceed the bounds, and what only they needed. grown says that a
// point has just been added. The caller holds the lock.
func (h *History) prune(grown bool) error {
	points, err := h.records()
	if err != nil {
		return err
	}
	// Runs that are under way go first, and are never dropped.
	var open, ended []*Point
	for _, point := range points {
		switch {
		case point.After == "":
			open = append(open, point)
		case len(ended) < h.bounds.points && time.Since(point.End) < h.bounds.age:
			ended = append(ended, point)
		default:
			err = errors.Join(err, h.drop(point))
		}
	}
	points = slices.Concat(open, ended)
	var groups [][]string
	for _, point := range points {
		groups = append(groups, slices.DeleteFunc([]string{point.Before, point.After}, func(id string) bool { return id == "" }))
	}
	// After a run that changed nothing, there is seldom anything to remove.
	if err == nil && (h.store.HasOthers(groups) || grown) {
		var kept int
		kept, err = h.store.Sweep(groups, len(open)+2, h.bounds.bytes)
		if err != nil {
			return err
		}
		for _, point := range points[kept:] {
			err = errors.Join(err, h.drop(point))
		}
	}
	return errors.Join(err, h.pruneOtherProjects())
}

// pruneOtherProjects removes the directories of the projects in which nothing has run for too long.
func (h *History) pruneOtherProjects() error {
	parent := filepath.Dir(h.store.Dir)
	projects, err := os.ReadDir(parent)
	for _, other := range projects {
		dir := filepath.Join(parent, other.Name())
		if info, err := os.Stat(filepath.Join(dir, pointsDir)); err != nil || time.Since(info.ModTime()) < h.bounds.age {
			continue
		}
		if lock, lockErr := tryLock(dir); lockErr == nil {
			if !h.hasPulse(dir) {
				err = errors.Join(err, os.RemoveAll(dir))
			}
			_ = lock.Close()
		}
	}
	return err
}

// hasPulse reports whether a project's directory has a run that has been alive recently.
func (h *History) hasPulse(dir string) bool {
	files, _ := os.ReadDir(filepath.Join(dir, pointsDir))
	return slices.ContainsFunc(files, func(file os.DirEntry) bool {
		info, err := file.Info()
		return err == nil && time.Since(info.ModTime()) < h.bounds.age
	})
}
