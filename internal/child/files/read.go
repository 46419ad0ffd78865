package files

import (
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

func (w *worker) stat(req filesmsg.Request) ([]filesmsg.Info, error) {
	p, err := w.resolve(req.Path, lookup{follow: !req.NoFollow})
	if err != nil {
		return nil, err
	}
	defer p.close()
	info, err := w.describe(p.file, req.Path)
	return []filesmsg.Info{info}, err
}

// read sends the file up to the size that it had at first, so that one which
// keeps growing still has an end.
func (w *worker) read(req filesmsg.Request) error {
	p, err := w.resolve(req.Path, lookup{follow: true})
	if err != nil {
		return err
	}
	defer p.close()
	info, err := w.describe(p.file, req.Path)
	if err != nil {
		return err
	}
	file, err := w.openToRead(p.file)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := w.conn.Send(filesmsg.Reply{Infos: []filesmsg.Info{info}}); err != nil {
		return err
	}
	offset := min(req.Offset, info.Size)
	left := min(info.Size-offset, cmp.Or(req.Length, info.Size))
	for content := io.NewSectionReader(file, int64(offset), int64(left)); left > 0; { //nolint:gosec // They are within an off_t.
		chunk := w.buffer[:min(left, filesmsg.ChunkBytes)]
		if _, err := io.ReadFull(content, chunk); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return filesmsg.ErrShrank
		} else if err != nil {
			return err
		}
		if err := w.sendData(chunk); err != nil {
			return err
		}
		left -= uint64(len(chunk))
	}
	return nil
}

func (w *worker) sendData(chunk []byte) error {
	if err := w.conn.Send(filesmsg.Reply{Bytes: len(chunk)}); err != nil {
		return err
	}
	_, err := w.data.Write(chunk)
	return err
}

func (w *worker) openToRead(n *node) (*os.File, error) {
	if err := wantFile(n); err != nil {
		return nil, err
	}
	// Without O_NONBLOCK, a lease that the workload holds would stall the open.
	fd, err := w.reopen(n, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "file"), nil
}

// wantFile refuses what is neither a regular file nor a link.
func wantFile(n *node) error {
	switch n.kind() {
	case filesmsg.Directory:
		return unix.EISDIR
	case filesmsg.Special:
		return filesmsg.ErrSpecial
	}
	return nil
}
