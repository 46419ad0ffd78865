package layer

import "github.com/cordon/cordon/internal/model/unpackmsg"

// blockSize is the unit to which an entry's size is rounded up. An empty entry counts as one block.
const blockSize = 4096

// budget counts what is written against the operator's limits. Call its methods before writing.
type budget struct {
	unpackmsg.Summary
	limits unpackmsg.Limits
	// used is what the lower layers have.
	used unpackmsg.Summary
	room uint64
	// copying is set while the plain copies are made. They take room, but do not make the image larger.
	copying bool
}

// admit counts an entry of a size.
func (b *budget) admit(size int64) error {
	if !b.copying {
		b.Entries++
	}
	return b.grow(max(1, size))
}

// grow counts more bytes of the latest entry.
func (b *budget) grow(size int64) error {
	if blocks := (uint64(size) + blockSize - 1) / blockSize; b.copying {
		b.CopiedBytes += blocks * blockSize
	} else {
		b.Bytes += blocks * blockSize
	}
	switch {
	case b.used.Entries+b.Entries > b.limits.Entries:
		return b.limits.TooMany()
	case b.used.Bytes+b.Bytes > b.limits.Bytes:
		return b.limits.TooLarge()
	case b.Bytes+b.CopiedBytes > b.room:
		return unpackmsg.ErrNoRoom
	}
	return nil
}
