package gitpush

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"crypto/sha1" //nolint:gosec // It is git's name for an object.
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strings"
)

// The types of a pack's entries.
const (
	typeCommit      = 1
	typeOffsetDelta = 6
	typeIDDelta     = 7
)

const (
	packHeaderBytes = 12
	// maxCommitBytes bounds the commits that are kept of one push, with commitCost for each.
	// A push with more counts as forced, unless the rest are not needed to tell.
	maxCommitBytes = 64 << 20
	commitCost     = 200
)

// A history is the commits of a pack, by id.
type history map[string][]byte

// parents returns the parents of a commit, which git reads only from the lines after its first.
func parents(commit []byte) (ids []string) {
	_, rest, _ := bytes.Cut(commit, []byte("\n"))
	for line := range bytes.Lines(rest) {
		id, ok := strings.CutPrefix(strings.TrimSuffix(string(line), "\n"), "parent ")
		if !ok || !isID(id) {
			break
		}
		ids = append(ids, id)
	}
	return ids
}

// A packReader passes on exactly the bytes that are read from it. It has ReadByte so that zlib
// reads no more than it needs.
type packReader struct {
	in     *bufio.Reader
	out    *bufio.Writer
	offset uint64
}

func (r *packReader) Read(p []byte) (int, error) {
	n, err := r.in.Read(p)
	r.offset += uint64(n)
	if _, err := r.out.Write(p[:n]); err != nil {
		return 0, err
	}
	return n, err
}

func (r *packReader) ReadByte() (byte, error) {
	c, err := r.in.ReadByte()
	if err != nil {
		return 0, err
	}
	r.offset++
	return c, r.out.WriteByte(c)
}

// objectCount reads a pack's header.
func objectCount(header []byte) (uint32, error) {
	if !bytes.HasPrefix(header, []byte("PACK")) {
		return 0, errMalformed
	}
	return binary.BigEndian.Uint32(header[8:]), nil
}

// copyObjects copies a pack up to its checksum, and returns its commits. idBytes is the size of an id.
func copyObjects(out io.Writer, in *bufio.Reader, idBytes int) (history, error) {
	r := &packReader{in: in, out: bufio.NewWriterSize(out, 64<<10)}
	var header [packHeaderBytes]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	count, err := objectCount(header[:])
	p := pack{packReader: r, idBytes: idBytes, commits: history{}, byOffset: map[uint64][]byte{}, room: maxCommitBytes}
	for ; count > 0 && err == nil; count-- {
		err = p.readEntry()
	}
	return p.commits, errors.Join(err, r.out.Flush())
}

type pack struct {
	*packReader
	idBytes  int
	inflater io.ReadCloser
	commits  history
	byOffset map[uint64][]byte
	room     int
}

// readEntry reads one entry, and keeps it if it is a commit, or a delta against one.
func (p *pack) readEntry() error {
	at := p.offset
	kind, base, err := p.readEntryHeader()
	if err == nil && p.inflater == nil {
		p.inflater, err = zlib.NewReader(p.packReader)
	} else if err == nil {
		err = p.inflater.(zlib.Resetter).Reset(p.packReader, nil)
	}
	var content []byte
	if err == nil && (kind == typeCommit || base != nil) {
		content, err = io.ReadAll(io.LimitReader(p.inflater, int64(p.room)))
	}
	var unread int64
	if err == nil {
		unread, err = io.Copy(io.Discard, p.inflater)
	}
	if base != nil {
		content = applyDelta(base, content, p.room)
	}
	if err != nil || unread > 0 || len(content) == 0 {
		return err
	}
	hash := sha1.New() //nolint:gosec // It is git's name for an object.
	if p.idBytes == sha256.Size {
		hash = sha256.New()
	}
	_, _ = fmt.Fprintf(hash, "commit %d\x00%s", len(content), content) // a hash takes every write
	p.commits[hex.EncodeToString(hash.Sum(nil))], p.byOffset[at] = content, content
	p.room = max(0, p.room-len(content)-commitCost)
	return nil
}

// readEntryHeader returns an entry's type, and for a delta against a commit that commit.
func (p *pack) readEntryHeader() (kind byte, base []byte, err error) {
	at := p.offset
	c, err := p.ReadByte()
	for kind = c >> 4 & 7; err == nil && c&0x80 != 0; {
		c, err = p.ReadByte() // the size, which the server checks
	}
	switch {
	case err != nil:
	case kind == typeIDDelta:
		id := make([]byte, p.idBytes)
		_, err = io.ReadFull(p, id)
		base = p.commits[hex.EncodeToString(id)]
	case kind == typeOffsetDelta:
		c, err = p.ReadByte()
		distance := uint64(c & 0x7f)
		for err == nil && c&0x80 != 0 {
			c, err = p.ReadByte()
			distance = (distance+1)<<7 | uint64(c&0x7f)
		}
		base = p.byOffset[at-distance]
	}
	return kind, base, err
}

// applyDelta returns what a delta makes of base, or nil if it is malformed or makes more than limit bytes.
func applyDelta(base, delta []byte, limit int) (result []byte) {
	in := bytes.NewReader(delta)
	for range 2 { // the sizes of the base and the result
		if _, err := binary.ReadUvarint(in); err != nil {
			return nil
		}
	}
	for op, err := in.ReadByte(); err == nil; op, err = in.ReadByte() {
		from, offset, size := delta, len(delta)-in.Len(), int(op)
		if op&0x80 == 0 {
			_, _ = in.Seek(int64(size), io.SeekCurrent) // the bounds are checked below
		} else {
			// The low bits say which bytes of an offset and a size follow.
			var fields [8]byte
			for bit := range 7 {
				if op&(1<<bit) != 0 {
					fields[bit], _ = in.ReadByte()
				}
			}
			from, offset, size = base, int(binary.LittleEndian.Uint32(fields[:])), int(binary.LittleEndian.Uint32(fields[4:]))
			if size == 0 {
				size = 1 << 16
			}
		}
		if offset+size > len(from) || len(result)+size > limit {
			return nil
		}
		result = append(result, from[offset:offset+size]...)
	}
	return result
}
