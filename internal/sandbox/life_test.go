package sandbox

import (
	"context"
	"errors"
	"strings"
	"testing"
)

func TestUndoRunsBackwardsAndGoesOnFromTheStepThatFailed(t *testing.T) {
	var stack undoStack
	var ran []string
	busy := errors.New("busy")
	stuck := busy
	for _, name := range []string{"a", "b", "c", "d"} {
		stack.push(name, func(context.Context) error {
			if ran = append(ran, name); name == "b" {
				return stuck
			}
			return nil
		})
	}
	if err := stack.run(nil); !errors.Is(err, busy) || err.Error() != "b: busy" {
		t.Errorf("first run: %v", err)
	}
	stuck = nil
	if err := errors.Join(stack.run(nil), stack.run(nil)); err != nil {
		t.Errorf("later runs: %v", err)
	}
	if got := strings.Join(ran, ""); got != "dcbba" {
		t.Errorf("ran %s", got)
	}
}
