package backend

import (
	"context"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// Files serves an instance's files with the workload's rights. Paths are absolute and
// clean. When a call's context ends, the call returns that context's cause at once.
type Files interface {
	// Stat describes the file at path, or with noFollow a link there.
	Stat(ctx context.Context, path string, noFollow bool) (filesmsg.Info, error)
	// Read passes a regular file's description to opened, and then its content to deliver.
	Read(ctx context.Context, path string, opened func(filesmsg.Info) error, deliver func([]byte) error) error
	// List passes what lies beneath path to deliver, in batches.
	List(ctx context.Context, path string, options filesmsg.ListOptions, deliver func([]filesmsg.Info) error) error
	Remove(ctx context.Context, path string, recursive bool) error
	// Write makes an entry. A regular file's content comes from next, until io.EOF.
	Write(ctx context.Context, entry filesmsg.Entry, next func() ([]byte, error)) (filesmsg.Info, error)
	// Close ends the calls in progress, and returns once nothing of them is left.
	Close()
}
