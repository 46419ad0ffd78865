package initmsg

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
	// RequestStart comes with these descriptors, in an order that Version fixes: stdin, stdout,
	// stderr, a cgroup v2 directory, any cgroup v1 tasks files, and for a deadline the group's cgroup.kill.
	RequestStart = iota + 1
	// RequestSignal sends Number to the command's process group.
	RequestSignal
	// RequestDiscard comes with descriptors to read to their end.
	RequestDiscard
	// RequestRecall is a new supervisor's first request. Init forgets all commands but IDs,
	// and repeats its reports on those between a ReportRecalling and a ReportRecalled.
	RequestRecall
	// RequestTell carries a Refusal. It comes with a descriptor, which init closes when it has told it.
	RequestTell
)

// Request is any message to init after its set-up.
type Request struct {
	Kind   uint64
	ID     uint64
	Number uint64
	// IDs are, except in RequestRecall, ended commands whose results the supervisor has stored.
	IDs     []uint64
	Program Program
}

// The kinds of report. A command gets ReportFailed, or ReportStarted and then ReportExited.
const (
	// ReportStarted has the pid as its Number.
	ReportStarted = iota + 1
	// ReportFailed has the exit code as its Number, and the reason as its Text.
	ReportFailed
	// ReportExited has the wait status as its Number, and its time as At. Its Text names the
	// forbidden calls that the command made, with spaces between. An older init names none.
	ReportExited
	// ReportRecalling begins the answer to a RequestRecall, and has that request's ID.
	ReportRecalling
	// ReportUnknown answers RequestRecall for a command that init was never asked to start.
	ReportUnknown
	// ReportRecalled ends that answer, and has the same ID.
	ReportRecalled
)

// Report is any message from init after its set-up.
type Report struct {
	Kind   uint64
	ID     uint64
	Number uint64
	At     Instant
	Text   string
}

// A message is a run of unsigned varints, in which a length leads each list and text.

// Pack implements ipc.Packer.
func (r *Request) Pack(buf []byte) []byte {
	var terminal uint64
	if r.Program.Terminal {
		terminal = 1
	}
	buf = packNumbers(buf, r.Kind, r.ID, r.Number, terminal, uint64(r.Program.Deadline), uint64(len(r.IDs)))
	buf = packNumbers(buf, r.IDs...)
	buf = packText(packTexts(packTexts(buf, r.Program.Argv), r.Program.Env), r.Program.Dir)
	// An older init takes this last field for a fault, so it is sent only to one that knows it.
	if r.Program.User != "" {
		buf = packText(buf, r.Program.User)
	}
	return buf
}

// Unpack implements ipc.Unpacker.
func (r *Request) Unpack(body []byte) error {
	u := unpacker{rest: body}
	r.Kind, r.ID, r.Number = u.number(), u.number(), u.number()
	r.Program.Terminal, r.Program.Deadline = u.number() != 0, Instant(u.number())
	r.IDs = unpackList(&u, u.number)
	r.Program.Argv = unpackList(&u, u.bytes)
	r.Program.Env = unpackList(&u, u.text)
	if r.Program.Dir, r.Program.User = u.text(), ""; len(u.rest) > 0 {
		r.Program.User = u.text()
	}
	return u.finish()
}

// Pack implements ipc.Packer.
func (r *Report) Pack(buf []byte) []byte {
	return packText(packNumbers(buf, r.Kind, r.ID, r.Number, uint64(r.At)), r.Text)
}

// Unpack implements ipc.Unpacker.
func (r *Report) Unpack(body []byte) error {
	u := unpacker{rest: body}
	*r = Report{Kind: u.number(), ID: u.number(), Number: u.number(), At: Instant(u.number()), Text: u.text()}
	if len(r.Text) > MaxText {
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

// length reads the length of a list or text. Each element takes at least a byte, so a length over
// what is left is malformed.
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
