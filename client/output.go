package client

import (
	"fmt"
)

// LostOutputError reports output that could not be had after a restart of the
// supervisor. Wait returns it, together with any [*ExitError].
type LostOutputError struct {
	// Stdout and Stderr count the bytes that are missing.
	Stdout, Stderr uint64
}

func (e *LostOutputError) Error() string {
	return fmt.Sprintf("output was lost in a restart of the supervisor: %d bytes of stdout and %d of stderr", e.Stdout, e.Stderr)
}

func lostOutput(stdout, stderr uint64) error {
	if stdout == 0 && stderr == 0 {
		return nil
	}
	return &LostOutputError{stdout, stderr}
}
