// Package atomicfile writes files that a crash or a power failure leaves either
// whole or unchanged. It acts with the privilege of the calling process.
package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
)

// Write creates or replaces the file at path, with mode 0600. The file and its
// directory are synced before Write returns. A crash can leave a temporary file
// beside path, which [Target] recognises.
func Write(path string, data []byte) error {
	dir := filepath.Dir(path)
	file, err := renameio.TempFile(dir, path)
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // A temporary file that stays is never read.
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return SyncDir(dir)
}

// SyncDir makes the entries of a directory outlast a power failure.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Target returns the name of the file that [Write] was writing, if name is one of Write's temporary
// files. The target's name must not end in a digit.
func Target(name string) (target string, isTemp bool) {
	stem := strings.TrimRight(name, "0123456789")
	target, hidden := strings.CutPrefix(stem, ".")
	return target, hidden && stem != name
}
