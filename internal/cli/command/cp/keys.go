package cp

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/redact"
)

var errWouldLoseKey = errors.New("the sandbox's file has " + redact.Placeholder + ", which would replace a key; copy it under another name")

// checkKeysStay refuses to replace a file such as .env by the one at temp, if that has gained placeholders.
func (t *localTree) checkKeysStay(name, temp string) error {
	if !guardmsg.MayHoldKey(path.Base(name)) {
		return nil
	}
	if info, err := t.root.Lstat(name); errors.Is(err, fs.ErrNotExist) || err == nil && (!info.Mode().IsRegular() || info.Size() == 0) {
		return nil
	}
	after, err := t.countPlaceholders(temp)
	if err != nil || after == 0 {
		return err
	}
	before, err := t.countPlaceholders(name)
	if err == nil && after > before {
		return errWouldLoseKey
	}
	return err
}

func (t *localTree) countPlaceholders(name string) (int, error) {
	file, err := t.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, guardmsg.MaxBytes))
	return bytes.Count(text, []byte(redact.Placeholder)), err
}
