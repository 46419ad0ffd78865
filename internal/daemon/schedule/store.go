package schedule

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/atomicfile"
)

// version is the format that this release writes.
const version = 1

const (
	recordFile = "schedule.json"
	asideDir   = "aside"
	// maxFileBytes is above the largest record and the largest report.
	maxFileBytes = 1 << 20
)

// store is the schedules on disk:
//
//	UID/NAME/schedule.json   a Record
//	UID/NAME/run-N.json      the report of a run
//	aside/                   schedules that could not be read
//
// Each file is synced, and appears whole, by a rename. Only one goroutine at a
// time may change a schedule's files.
type store struct{ dir string }

type storedReport struct {
	Version int             `json:"version"`
	Report  json.RawMessage `json:"report"`
}

func (s store) dirOf(key Key) string {
	return filepath.Join(s.dir, strconv.FormatUint(uint64(key.Owner), 10), key.Name)
}

func reportFile(number uint64) string { return fmt.Sprintf("run-%d.json", number) }

// create stores a new schedule, or leaves nothing of it.
func (s store) create(r Record) error {
	dir := s.dirOf(r.key())
	// An unreadable schedule that could not be set aside may be its owner's only copy.
	if _, err := os.Lstat(filepath.Join(dir, recordFile)); err == nil {
		return errdefs.New(errdefs.AlreadyExists, "name", "a schedule named %q is on disk and cannot be read; the supervisor's log says why", r.Name)
	}
	err := makeDir(dir)
	if err == nil {
		err = s.save(r)
	}
	if err != nil {
		_ = os.RemoveAll(dir) // Otherwise the next load does.
	}
	return diskError(err)
}

// makeDir is os.MkdirAll whose directories outlast a power failure.
func makeDir(dir string) error {
	err := os.Mkdir(dir, 0o700)
	if errors.Is(err, fs.ErrNotExist) {
		if err = makeDir(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o700)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(dir))
}

func (s store) save(r Record) error { return s.write(r.key(), recordFile, r) }

func (s store) saveReport(key Key, number uint64, report json.RawMessage) error {
	return s.write(key, reportFile(number), storedReport{version, report})
}

func (s store) write(key Key, name string, value any) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	// Escapes would take a job past the size at which it was accepted.
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	return diskError(atomicfile.Write(filepath.Join(s.dirOf(key), name), text.Bytes()))
}

func diskError(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return errdefs.New(errdefs.QuotaExceeded, "", "the supervisor's state directory is full; ask the operator to free some space")
	}
	return err
}

// report reads a run's report, or returns nil if the run has none.
func (s store) report(key Key, number uint64) (json.RawMessage, error) {
	var stored storedReport
	err := readVersioned(filepath.Join(s.dirOf(key), reportFile(number)), &stored)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return stored.Report, err
}

// prune removes the reports of runs that have left the record, and any temporary file. It is tried again after each run.
func (s store) prune(r Record) {
	dir := s.dirOf(r.key())
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		if name := file.Name(); name != recordFile && !slices.ContainsFunc(r.Runs, func(run Run) bool { return reportFile(run.Number) == name }) {
			_ = os.Remove(filepath.Join(dir, name))
		}
	}
}

// remove deletes a schedule, and needs no free space. The schedule is gone once its record is.
func (s store) remove(key Key) error {
	dir := s.dirOf(key)
	err := os.Remove(filepath.Join(dir, recordFile))
	if err == nil {
		err = atomicfile.SyncDir(dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	_ = os.RemoveAll(dir) // Otherwise the next load does.
	return nil
}

// load passes each record to accept, and sets aside those that cannot be read or are refused.
func (s store) load(log *slog.Logger, accept func(Record) error) error {
	owners, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = os.Chmod(s.dir, 0o700) //nolint:gosec // It is a directory.
	}
	if err != nil {
		return err
	}
	for _, owner := range owners {
		uid, notOwner := strconv.ParseUint(owner.Name(), 10, 32)
		if notOwner != nil {
			continue
		}
		names, err := os.ReadDir(filepath.Join(s.dir, owner.Name()))
		if err != nil {
			log.Error("cannot read an owner's schedules", "owner", uid, "error", err)
		}
		for _, name := range names {
			key := Key{uint32(uid), name.Name()}
			if err := s.loadOne(key, accept); err != nil {
				path, moveErr := s.setAside(key)
				log.Error("set aside a schedule that cannot be read", "owner", uid, "schedule", key.Name, "path", path, "error", errors.Join(err, moveErr))
			}
		}
	}
	return nil
}

func (s store) loadOne(key Key, accept func(Record) error) error {
	var r Record
	switch err := readVersioned(filepath.Join(s.dirOf(key), recordFile), &r); {
	case errors.Is(err, fs.ErrNotExist):
		return os.RemoveAll(s.dirOf(key)) // an addition or a removal that was cut short
	case err != nil:
		return err
	case r.key() != key || r.Settled.IsZero() || len(r.Runs) > KeptRuns:
		return errors.New("its owner, name, settled time or runs are missing or wrong")
	}
	return accept(r)
}

func readVersioned(path string, into any) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes))
	if err != nil {
		return err
	}
	// The version is read first, since a later version may give any other field another type.
	var head struct{ Version int }
	if err := json.Unmarshal(text, &head); err != nil {
		return err
	}
	if head.Version != version {
		return fmt.Errorf("it has version %d; this supervisor reads version %d", head.Version, version)
	}
	return json.Unmarshal(text, into)
}

// setAside moves an unreadable schedule's directory to aside/, and returns where it is afterwards.
func (s store) setAside(key Key) (string, error) {
	to := filepath.Join(s.dir, asideDir, fmt.Sprintf("%d-%s-%.8s", key.Owner, key.Name, rand.Text()))
	err := makeDir(filepath.Dir(to))
	if err == nil {
		err = os.Rename(s.dirOf(key), to)
	}
	if err != nil {
		return s.dirOf(key), err
	}
	return to, nil
}
