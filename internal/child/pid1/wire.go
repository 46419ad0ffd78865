package pid1

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Version names the messages in this file. An init outlives the release that
// started it, so a supervisor must go on speaking every version that it adopts.
const Version = 1

// The kinds of request.
const (
	// askStart comes with stdin, stdout, stderr, a cgroup v2 directory, any cgroup
	// v1 tasks files, and for a deadline the group's cgroup.kill.
	askStart = iota + 1
	// askSignal sends Number to the command's process group.
	askSignal
	// askDiscard comes with descriptors to read to their end.
	askDiscard
	// askRecall is a new supervisor's first. Init forgets all commands but IDs,
	// and repeats what it has said of those, between two reports that quote ID.
	askRecall
)

// request is any message to init after its set-up.
type request struct {
	Kind   uint64
	ID     uint64
	Number uint64
	// IDs are, except in askRecall, ended commands whose results are safe.
	IDs     []uint64
	Program Program
}

// The kinds of report. A command gets saidFailed, or saidStarted and then saidExited.
const (
	// saidStarted has the pid as its Number.
	saidStarted = iota + 1
	// saidFailed has the exit code as its Number, and the reason as its Text.
	saidFailed
	// saidExited has the wait status as its Number, and its time as At. Its Text names the
	// forbidden calls that the command made, with spaces between. An older init names none.
	saidExited
	saidRecalling
	// saidUnknown answers askRecall for a command that init was never asked to start.
	saidUnknown
	saidRecalled
)

// report is any message from init after its set-up.
type report struct {
	Kind   uint64
	ID     uint64
	Number uint64
	At     Instant
	Text   string
}

// A message is a run of unsigned varints, in which a length leads each list and text.

func (r *request) Pack(buf []byte) []byte {
	var terminal uint64
	if r.Program.Terminal {
		terminal = 1
	}
	buf = packNumbers(buf, r.Kind, r.ID, r.Number, terminal, uint64(r.Program.Deadline), uint64(len(r.IDs)))
	buf = packNumbers(buf, r.IDs...)
	return packText(packTexts(packTexts(buf, r.Program.Argv), r.Program.Env), r.Program.Dir)
}

func (r *request) Unpack(body []byte) error {
	u := unpacker{rest: body}
	r.Kind, r.ID, r.Number = u.number(), u.number(), u.number()
	r.Program.Terminal, r.Program.Deadline = u.number() != 0, Instant(u.number())
	r.IDs = unpackList(&u, u.number)
	r.Program.Argv = unpackList(&u, u.bytes)
	r.Program.Env = unpackList(&u, u.text)
	r.Program.Dir = u.text()
	return u.finish()
}

func (r *report) Pack(buf []byte) []byte {
	return packText(packNumbers(buf, r.Kind, r.ID, r.Number, uint64(r.At)), r.Text)
}

func (r *report) Unpack(body []byte) error {
	u := unpacker{rest: body}
	*r = report{Kind: u.number(), ID: u.number(), Number: u.number(), At: Instant(u.number()), Text: u.text()}
	if len(r.Text) > maxText {
		return fmt.Errorf("a text of %d bytes", len(r.Text))
	}
	return u.finish()
}

func packNumbers(buf []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		buf = binary.AppendUvarint(buf, n)
	}
	return buf
}

func packText[T string | []byte](buf []byte, text T) []byte {
	return append(packNumbers(buf, uint64(len(text))), text...)
}

func packTexts[T string | []byte](buf []byte, texts []T) []byte {
	buf = packNumbers(buf, uint64(len(texts)))
	for _, text := range texts {
		buf = packText(buf, text)
	}
	return buf
}

// unpacker yields zero values once it has met a fault, which finish reports.
type unpacker struct {
	rest   []byte
	broken bool
}

func (u *unpacker) number() uint64 {
	n, size := binary.Uvarint(u.rest)
	if size <= 0 {
		u.rest, u.broken = nil, true
		return 0
	}
	u.rest = u.rest[size:]
	return n
}

// length counts things of at least a byte each, so it cannot pass what is left.
func (u *unpacker) length() int {
	n := u.number()
	if n > uint64(len(u.rest)) {
		u.rest, u.broken = nil, true
		return 0
	}
	return int(n)
}

func (u *unpacker) bytes() (text []byte) {
	n := u.length()
	text, u.rest = u.rest[:n:n], u.rest[n:]
	return text
}

func (u *unpacker) text() string { return string(u.bytes()) }

func unpackList[T any](u *unpacker, next func() T) []T {
	list := make([]T, u.length())
	for i := range list {
		list[i] = next()
	}
	return list
}

func (u *unpacker) finish() error {
	if u.broken || len(u.rest) > 0 {
		return errors.New("a malformed message")
	}
	return nil
}
