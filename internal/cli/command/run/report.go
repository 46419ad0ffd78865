package run

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/output"
)

// report is what --report writes. Every key is always present.
type report struct {
	SandboxID string `json:"sandboxId"`
	// ExitCode is supctl's own.
	ExitCode int `json:"exitCode"`
	// Error is Cordon's own failure, if there was one.
	Error    string         `json:"error"`
	Result   json.Marshaler `json:"result"`
	Counters json.Marshaler `json:"counters"`
}

func newReport(end jobResult, code int, failure error) report {
	r := report{SandboxID: end.sandboxID, ExitCode: code, Result: output.Proto(end.result), Counters: output.Proto(end.counters)}
	if failure != nil {
		r.Error = failure.Error()
	}
	return r
}

// reportFile is the file of --report, opened before the command runs. It often lies in the
// workspace, where the command can fill it, remove it or put a link in its place, so its
// path is never opened a second time.
type reportFile struct {
	file *os.File
	// dir is the directory of a regular file, and nil for anything else, such as /dev/stderr.
	dir *os.File
}

func createReport(path string) (*reportFile, error) {
	flags := os.O_WRONLY | os.O_CREATE | os.O_TRUNC | os.O_APPEND
	// Under sudo, a link that came with a checkout must not lead root to another file.
	var link unix.Stat_t
	if os.Geteuid() == 0 && (unix.Lstat(path, &link) != nil || link.Uid != 0) {
		if link.Mode&unix.S_IFMT == unix.S_IFLNK {
			return nil, fmt.Errorf("--report: %s is a link of uid %d, which root does not follow; remove it, or name another file", path, link.Uid)
		}
		flags |= unix.O_NOFOLLOW
	}
	file, err := os.OpenFile(path, flags, 0o666)
	if err != nil {
		return nil, fmt.Errorf("--report: %w", err)
	}
	r := &reportFile{file: file}
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
		if r.dir, err = os.OpenFile(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
			return nil, errors.Join(fmt.Errorf("--report: %w", err), file.Close())
		}
	}
	return r, nil
}

// write writes the report and closes the file.
func (r *reportFile) write(content report) error {
	var err error
	if r.dir != nil {
		err = errors.Join(r.recreate(), r.dir.Close())
	}
	if err == nil {
		err = output.WriteJSON(r.file, content)
	}
	if err == nil && r.dir != nil && !r.isAt(unix.AT_FDCWD, r.file.Name()) {
		err = fmt.Errorf("a directory above %s was moved during the run, so that name no longer leads to the report; "+
			"keep the report outside the workspace", r.file.Name())
	}
	if err = errors.Join(err, r.file.Close()); err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return nil
}

// isAt reports whether name in dir is still the open file.
func (r *reportFile) isAt(dir int, name string) bool {
	var ours, there unix.Stat_t
	return unix.Fstat(int(r.file.Fd()), &ours) == nil && unix.Fstatat(dir, name, &there, unix.AT_SYMLINK_NOFOLLOW) == nil &&
		ours.Dev == there.Dev && ours.Ino == there.Ino
}

// recreate empties the file, or creates it afresh if the command has removed or replaced
// it.
func (r *reportFile) recreate() error {
	dir, name := int(r.dir.Fd()), filepath.Base(r.file.Name())
	if r.isAt(dir, name) {
		return r.file.Truncate(0)
	}
	if err := unix.Unlinkat(dir, name, 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &fs.PathError{Op: "replace", Path: r.file.Name(), Err: err}
	}
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o666)
	if err != nil {
		return &fs.PathError{Op: "create", Path: r.file.Name(), Err: err}
	}
	old := r.file
	r.file = os.NewFile(uintptr(fd), old.Name())
	return old.Close()
}
