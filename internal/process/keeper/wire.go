package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
)

// A keeper outlives the release that started it, so every later supervisor must speak this
// protocol, or refuse its greeting. That is why it does not use package ipc's protocol.
//
// It runs on a SOCK_SEQPACKET socket, where a packet arrives whole or not at all.
// A packet is an operation's byte and a payload. The keeper sends opHello, an
// opPut for each entry and opWhole. After that only the supervisor sends.
const (
	// opHello's payload is the version.
	opHello = 'h'
	// opMore carries a leading part of a long payload, which the next packet continues.
	opMore = 'm'
	// opPut is a name, a zero byte and a value, with any descriptors.
	opPut    = 'p'
	opDelete = 'd'
	// opClear deletes the names that start with its payload.
	opClear = 'c'
	// opWhole ends a copy of the sender's table. A keeper whose supervisor dies
	// before it has sent one forgets the part that it has.
	opWhole = 'w'
	// opQuit ends the keeper.
	opQuit = 'q'

	version = "1"

	// maxPayload is well within a socket's default buffer.
	maxPayload = 32 << 10
)

// wire is one end of a connection between a supervisor and its keeper.
type wire struct {
	file *os.File
	raw  syscall.RawConn
	// packet and control are the buffers of receive.
	packet, control []byte
	// wipe marks received entries to be zeroed on removal. It is set in the keeper, which allocates
	// so little that a freed secret might never be overwritten.
	wipe bool
}

// newWire takes over a socket.
func newWire(fd int) *wire {
	w := &wire{
		file:   os.NewFile(uintptr(fd), "keeper"),
		packet: make([]byte, 1+maxPayload), control: make([]byte, unix.CmsgSpace(4*ipc.MaxFiles)),
	}
	w.raw, _ = w.file.SyscallConn() // It fails only for a nil file.
	return w
}

// trySend sends payload from offset *sent on, and advances *sent. It returns EAGAIN if the socket
// is full.
func (w *wire) trySend(op byte, payload []byte, fds []int, sent *int) error {
	for ; len(payload)-*sent > maxPayload; *sent += maxPayload {
		if err := w.sendPacket(opMore, payload[*sent:][:maxPayload], nil); err != nil {
			return err
		}
	}
	return w.sendPacket(op, payload[*sent:], fds)
}

func (w *wire) sendPacket(op byte, payload []byte, fds []int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	var err error = unix.EINTR
	if w.raw.Control(func(fd uintptr) {
		for errors.Is(err, unix.EINTR) {
			_, err = unix.SendmsgBuffers(int(fd), [][]byte{{op}, payload}, rights, nil, unix.MSG_NOSIGNAL)
		}
	}) != nil {
		return io.ErrClosedPipe
	}
	return os.NewSyscallError("sendmsg", err)
}

// send waits until the whole message has been sent.
func (w *wire) send(m message) (err error) {
	waitErr := w.raw.Write(func(uintptr) bool {
		err = m.send(w)
		return !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(err, waitErr)
}

// introduce sends the keeper's greeting: its protocol version, and every entry of t.
func (w *wire) introduce(t table) error {
	if err := w.send(message{op: opHello, name: version}); err != nil {
		return err
	}
	for name, e := range t.all {
		if err := w.send(message{op: opPut, name: name, entry: e}); err != nil {
			return err
		}
	}
	return w.send(message{op: opWhole})
}

// receive returns the next whole message, or io.EOF.
func (w *wire) receive() (op byte, payload []byte, fds []int, err error) {
	for {
		var n, controlLen, flags int
		var recvErr error
		if err := w.raw.Read(func(fd uintptr) bool {
			n, controlLen, flags, _, recvErr = unix.Recvmsg(int(fd), w.packet, w.control, unix.MSG_CMSG_CLOEXEC)
			return !errors.Is(recvErr, unix.EAGAIN)
		}); err != nil {
			return 0, nil, nil, err
		}
		switch {
		// A reset is reported once, ahead of what is still queued.
		case errors.Is(recvErr, unix.EINTR), errors.Is(recvErr, unix.ECONNRESET):
			continue
		case recvErr != nil:
			return 0, nil, nil, os.NewSyscallError("recvmsg", recvErr)
		case n == 0:
			return 0, nil, nil, io.EOF
		}
		if fds, err = rightsIn(w.control[:controlLen]); err == nil && flags&(unix.MSG_CTRUNC|unix.MSG_TRUNC) != 0 {
			err = fmt.Errorf("a message was cut short: %w", unix.EMFILE)
		}
		if err != nil {
			closeAll(fds)
			return 0, nil, nil, err
		}
		earlier := payload
		if payload = append(payload, w.packet[1:n]...); cap(payload) != cap(earlier) {
			clear(earlier)
		}
		if clear(w.packet[1:n]); w.packet[0] != opMore {
			return w.packet[0], payload, fds, nil
		}
	}
}

func rightsIn(control []byte) ([]int, error) {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return nil, err
	}
	return unix.ParseUnixRights(&messages[0])
}

// apply receives messages and applies them to t. It returns the operation of the first one that is
// not a put, a delete or a clear.
func (w *wire) apply(t table) (op byte, err error) {
	for {
		op, payload, fds, err := w.receive()
		switch op {
		case opPut:
			name, value, _ := bytes.Cut(payload, []byte{0})
			t.put(string(name), &entry{value: value, fds: fds, wipe: w.wipe})
		case opDelete:
			t.delete(string(payload))
		case opClear:
			t.clear(string(payload))
		default:
			closeAll(fds)
			return op, err
		}
	}
}
