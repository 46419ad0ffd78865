package caller

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// ReadFile returns the content of a regular file of at most limit bytes, and the file's path with
// links resolved.
func (o *Opener) ReadFile(path string, limit int64) (content []byte, realPath string, err error) {
	place, info, err := o.Open(path)
	if err != nil {
		return nil, "", err
	}
	defer place.Close()
	if !info.Mode().IsRegular() {
		return nil, "", fmt.Errorf("%s is not a regular file", path)
	}
	// Reopening the O_PATH descriptor makes the kernel check the caller's right to read. O_NONBLOCK
	// avoids waiting for a lease, by which the file's owner could use up the supervisor's threads.
	file, err := os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(place.Fd())), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, "", fmt.Errorf("%s: another process has a lease on it; try again", path)
	} else if err != nil {
		return nil, "", fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	}
	defer file.Close()
	switch content, err = io.ReadAll(io.LimitReader(file, limit+1)); {
	case err != nil:
		return nil, "", fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	case int64(len(content)) > limit:
		return nil, "", fmt.Errorf("%s is longer than %d bytes", path, limit)
	}
	realPath, err = RealPath(place)
	return content, realPath, err
}

// OpenToAppend opens a regular file that exists, for appending. With empty, it must have no content yet.
func (o *Opener) OpenToAppend(path string, empty bool) (*os.File, error) {
	place, info, err := o.Open(path)
	if err != nil {
		return nil, err
	}
	defer place.Close()
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	} else if empty && info.Size() > 0 {
		return nil, fmt.Errorf("%s is not empty", path)
	}
	// As in ReadFile, reopening checks the caller's right, and waits for no lease.
	file, err := os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(place.Fd())), os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	}
	return file, nil
}
