package handback

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// lfsObjectsDir holds each object of Git LFS as AB/CD/ABCD..., after its SHA-256.
const lfsObjectsDir = "lfs/objects"

var errDamaged = errors.New("it is not a file with that hash")

// hostLFS returns the host's LFS object directory, as a path relative to the directory above.
func (t *transfer) hostLFS() (above gitdir.Dir, name string) {
	if t.lfs == nil {
		return t.host.Common, cmp.Or(t.Host.LFSObjects, lfsObjectsDir)
	}
	return gitdir.Dir{File: t.lfs}, t.Host.LFSObjects
}

// copyLFS adds the sandbox's LFS objects to the host's, and returns how many were new.
func (t *transfer) copyLFS(w *sandboxRepo) (count int, err error) {
	names := []string{"."}
	for range 3 {
		var deeper []string
		for _, dir := range names {
			entries, err := w.List(path.Join(lfsObjectsDir, dir))
			if err != nil {
				return 0, err
			}
			for _, entry := range entries {
				name := path.Join(dir, entry)
				if len(name) <= len("ab/cd") && len(entry) == 2 || len(entry) == 2*sha256.Size && gitmsg.IsID(entry) && dir == entry[:2]+"/"+entry[2:4] {
					deeper = append(deeper, name)
				}
			}
		}
		names = deeper
	}
	if len(names) == 0 {
		return 0, nil
	}
	var storage gitdir.Dir
	above, objects := t.hostLFS()
	if err = above.MkdirAll(objects); err == nil {
		storage, err = above.Sub(objects)
	}
	if err != nil {
		return 0, fmt.Errorf("the host's LFS store: %w", err)
	}
	for _, name := range names {
		if storage.Has(name) {
			continue
		}
		switch err := t.copyLFSObject(w, name, storage); {
		case errors.Is(err, errDamaged):
			t.damagedLFS = append(t.damagedLFS, path.Base(name))
		case err != nil:
			return count, fmt.Errorf("LFS object %s: %w", path.Base(name), err)
		default:
			count++
		}
	}
	return count, nil
}

// copyLFSObject copies one object and checks its hash. It hashes the bytes as it writes them,
// since a running workload could change the file.
func (t *transfer) copyLFSObject(w *sandboxRepo, name string, storage gitdir.Dir) error {
	source := path.Join(lfsObjectsDir, name)
	if info, err := w.Lstat(source); err != nil || !info.Mode().IsRegular() {
		return errDamaged
	}
	file, info, err := w.Open(source, math.MaxInt64)
	if err != nil {
		return err
	}
	defer file.Close()
	return storage.Replace(name, t.temporary(), func(to io.Writer) error {
		hash := sha256.New()
		_, err := io.Copy(io.MultiWriter(to, hash), io.LimitReader(file, info.Size()))
		if err == nil && hex.EncodeToString(hash.Sum(nil)) != path.Base(name) {
			return errDamaged
		}
		return err
	})
}

// checkLFS refuses revisions that add a pointer to a damaged object.
func (t *transfer) checkLFS(revisions string) error {
	for _, oid := range t.damagedLFS {
		found, err := t.output(t.git(t.allObjects(), revisions, "log", "--stdin", "-1", "-m", "--no-patch", "--format=%h", "-G^oid sha256:"+oid))
		if err != nil {
			return err
		}
		if commit, _, _ := strings.Cut(found, "\n"); commit != "" {
			return fmt.Errorf("commit %s needs the LFS object %s, and %w", commit, oid, errDamaged)
		}
	}
	return nil
}
