package files

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// failureAt returns err as a failure at path, unless it is nil or a failure already.
func failureAt(path string, err error) *filesmsg.Failure {
	f, ok := errors.AsType[*filesmsg.Failure](err)
	if ok || err == nil {
		return f
	}
	f = &filesmsg.Failure{Errno: unix.EIO, Path: []byte(path[:min(len(path), filesmsg.MaxPath)])}
	if !errors.As(err, &f.Refusal) {
		errors.As(err, &f.Errno)
	}
	return f
}
