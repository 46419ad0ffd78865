package node

import (
	"context"
)

// Start is a template's start command. It is part of a stored format.
type Start struct {
	Command string `json:"command,omitzero"`
	// Ready exits with 0 once the sandbox can be used.
	Ready string `json:"ready,omitzero"`
}

// boot follows each launch, fork and start from disk.
func boot(context.Context, *Sandbox) error { return nil }
