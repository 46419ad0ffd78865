package gitdir

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

var errBadTable = errors.New("not a reftable that can be read")

// readTables decodes the refs in a stack of reftables. The tables themselves
// are never shown to a workload, because they also hold the reflog.
func readTables(d Dir) (refs Refs, err error) {
	// Git may compact the stack meanwhile, which removes tables.
	for range 8 {
		if refs, err = readStack(d); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return refs, err
}

func readStack(d Dir) (Refs, error) {
	list, err := d.Optional("reftable/tables.list", 64<<10)
	if err != nil {
		return nil, err
	}
	refs, left := Refs{}, int64(MaxRefBytes)
	for name := range strings.FieldsSeq(list) {
		table, err := d.Text("reftable/"+name, left)
		if err != nil {
			return nil, err
		}
		left -= int64(len(table))
		if err := refs.applyTable(table); err != nil {
			return nil, fmt.Errorf("reftable/%s: %w", name, err)
		}
	}
	return refs, nil
}

// applyTable applies a table's ref blocks, which come first in the table, to r.
func (r Refs) applyTable(table string) error {
	const footerFields, blockHeader = 44, 4
	header, idSize := 24, 20
	switch {
	case strings.HasPrefix(table, "REFT\x01"):
	case strings.HasPrefix(table, "REFT\x02") && len(table) >= 28:
		if header = 28; table[24:28] == "s256" {
			idSize = 32
		}
	default:
		return errBadTable
	}
	if len(table) < 2*header+footerFields {
		return errBadTable
	}
	rest := table[:len(table)-header-footerFields]
	// The first block's length includes the table's header.
	for skip := header; len(rest) > skip+blockHeader && rest[skip] == 'r'; skip = 0 {
		length := bigEndian(rest[skip+1 : skip+blockHeader])
		if length < skip+blockHeader+2 || length > len(rest) {
			return errBadTable
		}
		end := length - 2 - 3*bigEndian(rest[length-2:length]) // The restart offsets follow.
		if end < skip+blockHeader {
			return errBadTable
		}
		if err := r.applyRecords(&cursor{rest: rest[skip+blockHeader : end]}, idSize); err != nil {
			return err
		}
		rest = strings.TrimLeft(rest[length:], "\x00")
	}
	return nil
}

func (r Refs) applyRecords(c *cursor, idSize int) error {
	const deletion, direct, peeled, link = 0, 1, 2, 3
	for name := ""; c.rest != ""; {
		shared, tagged := c.varint(), c.varint()
		if shared > len(name) || shared+tagged>>3 > 4*maxNameBytes {
			return errBadTable
		}
		name = name[:shared] + c.take(tagged>>3)
		c.varint() // the update index
		switch kind := tagged & 7; kind {
		case deletion:
			delete(r, name)
		case direct, peeled:
			r.add(name, hex.EncodeToString([]byte(c.take(idSize))))
			c.take((kind - direct) * idSize)
		case link:
			r.add(name, symbolic+c.take(c.varint()))
		default:
			c.failed = true
		}
		if c.failed {
			return errBadTable
		}
		if len(r) > maxRefs {
			return errTooManyRefs
		}
	}
	return nil
}

// cursor reads through a block. Past the end it returns nothing, and sets failed.
type cursor struct {
	rest   string
	failed bool
}

func (c *cursor) take(n int) (taken string) {
	if n > len(c.rest) {
		c.rest, c.failed = "", true
		return ""
	}
	taken, c.rest = c.rest[:n], c.rest[n:]
	return taken
}

// varint reads git's offset encoding, in which each further byte also adds one.
func (c *cursor) varint() int {
	value := -1
	for range 8 {
		next := bigEndian(c.take(1))
		if value = (value+1)<<7 | next&0x7f; next < 0x80 {
			return value
		}
	}
	c.failed = true
	return 0
}

func bigEndian(bytes string) (value int) {
	for i := range len(bytes) {
		value = value<<8 | int(bytes[i])
	}
	return value
}
