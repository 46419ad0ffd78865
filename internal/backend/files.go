package backend

import (
	"context"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// Files serves an instance's files with the workload's rights, or those of a request's User.
type Files interface {
	// Do carries out a request, whose paths are clean, and absolute unless it has a User. When ctx
	// ends, it returns that context's cause at once.
	Do(ctx context.Context, req filesmsg.Request, stream FileStream) error
	// Close ends the calls in progress, and returns once nothing of them is left.
	Close()
}

// FileStream is the caller's end of a file call.
type FileStream struct {
	// Content yields a regular file to write, until io.EOF. After any other error the old file stays.
	// Each piece is valid until the next call.
	Content func() ([]byte, error)
	// Reply, unless nil, takes each reply that neither announces data nor is only a failure.
	Reply func(filesmsg.Reply) error
	// Data takes the content of a file that is read, and must not keep the bytes.
	Data func([]byte) error
}
