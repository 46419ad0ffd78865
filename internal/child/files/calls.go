package files

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/process/ipc"
)

// Stat describes the file at path, or with noFollow a link there.
func (h *Helper) Stat(path string, noFollow bool) (Info, error) {
	req := request{Op: opStat, Entry: Entry{Path: []byte(path)}, NoFollow: noFollow}
	h.send(req)
	return h.awaitInfo(req)
}

// Read passes a regular file's description to opened, and then its content to
// deliver, which must not keep the bytes.
func (h *Helper) Read(path string, opened func(Info) error, deliver func([]byte) error) error {
	var buffer []byte
	return h.call(request{Op: opRead, Entry: Entry{Path: []byte(path)}}, func(r reply) error {
		if len(r.Infos) > 0 {
			return opened(r.Infos[0])
		}
		if r.Bytes == 0 {
			return nil
		}
		buffer = slices.Grow(buffer[:0], r.Bytes)[:r.Bytes]
		if _, err := io.ReadFull(h.data, buffer); err != nil {
			return lost(err)
		}
		return deliver(buffer)
	})
}

// ListOptions widen a listing beyond regular files, and narrow it to one directory.
type ListOptions struct{ AllTypes, Shallow bool }

// List passes what lies beneath path to deliver, in batches.
func (h *Helper) List(path string, options ListOptions, deliver func([]Info) error) error {
	return h.call(request{Op: opList, Entry: Entry{Path: []byte(path)}, ListOptions: options}, func(r reply) error {
		if len(r.Infos) == 0 {
			return nil
		}
		return deliver(r.Infos)
	})
}

// Remove removes the file, link or directory at path.
func (h *Helper) Remove(path string, recursive bool) error {
	return h.call(request{Op: opRemove, Entry: Entry{Path: []byte(path)}, Recursive: recursive}, func(reply) error { return nil })
}

// Write makes an entry. For a regular file it calls next for the content, until
// io.EOF; after any other error the old file stays.
func (h *Helper) Write(entry Entry, next func() ([]byte, error)) (Info, error) {
	req := request{Op: opWrite, Entry: entry, Temp: ".cordon-" + rand.Text()}
	h.writing.Store(&req)
	h.send(req)
	if entry.Type == Regular {
		if err := h.feed(next); err != nil {
			return Info{}, err
		}
	}
	info, err := h.awaitInfo(req)
	if err == nil {
		h.writing.Store(nil)
	}
	return info, err
}

// feed returns only the errors of next. A helper that stops listening has said why.
func (h *Helper) feed(next func() ([]byte, error)) error {
	for {
		data, err := next()
		if errors.Is(err, io.EOF) {
			h.send(piece{End: true})
			return nil
		}
		if err != nil {
			return err
		}
		for chunk := range slices.Chunk(data, chunkSize) {
			h.send(piece{Bytes: len(chunk)})
			if _, err := h.data.Write(chunk); err != nil {
				return nil // Its reply has the cause.
			}
		}
	}
}

// send has no error to return: it fails only if the helper is gone, and what the
// helper said last is the better explanation.
func (h *Helper) send(message any) {
	h.busy = true
	if h.process.Conn.Send(message) != nil {
		// In case it is not quite gone, and would wait for the message for ever.
		_ = h.process.Conn.SetReadDeadline(time.Now().Add(sweepTimeout))
	}
}

func (h *Helper) call(req request, each func(reply) error) error {
	h.send(req)
	return h.await(req, each)
}

func (h *Helper) awaitInfo(req request) (info Info, err error) {
	err = h.await(req, func(r reply) error {
		if len(r.Infos) > 0 {
			info = r.Infos[0]
		}
		return nil
	})
	return info, err
}

func (h *Helper) await(req request, each func(reply) error) error {
	for {
		var r reply
		if _, err := h.process.Conn.Recv(&r); err != nil {
			return lost(err)
		}
		if !r.valid() {
			return lost(fmt.Errorf("%w: a reply is out of range", ipc.ErrProtocol))
		}
		if err := each(r); err != nil {
			return err
		}
		switch {
		case r.Failure != nil:
			// The helper exits after a failed write.
			h.busy = req.Op == opWrite
			return r.Failure.explain(req)
		case r.Done:
			h.busy = false
			return nil
		}
	}
}

func (r reply) valid() bool {
	return r.Bytes >= 0 && r.Bytes <= chunkSize && !slices.ContainsFunc(r.Infos, func(i Info) bool {
		return i.Type < Regular || i.Type > Special || i.Mode > fs.ModePerm || i.Nanos >= uint32(time.Second) ||
			max(len(i.Path), len(i.Target)) > MaxPath
	})
}

func lost(err error) error { return fmt.Errorf("%w: %w", ErrLost, err) }
