package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
)

// A keeper outlives the release that started it, so every later supervisor must
// speak this protocol, or refuse its greeting.
//
// It runs on a SOCK_SEQPACKET socket, where a packet arrives whole or not at all.
// A packet is an operation's byte and a payload. The keeper sends opHello, an
// opPut for each entry and opWhole. After that only the supervisor sends.
const (
	// opHello's payload is the version.
	opHello = 'h'
	// opMore is the start of the next packet's payload.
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
	// wipe is set in the keeper, which allocates too little ever to reuse the memory
	// that a secret was in.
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

func (w *wire) send(op byte, payload []byte, fds []int) error {
	for ; len(payload) > maxPayload; payload = payload[maxPayload:] {
		if err := w.sendPacket(opMore, payload[:maxPayload], nil); err != nil {
			return err
		}
	}
	return w.sendPacket(op, payload, fds)
}

func (w *wire) sendPacket(op byte, payload []byte, fds []int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	var sendErr error
	err := w.raw.Write(func(fd uintptr) bool {
		for sendErr = unix.EINTR; errors.Is(sendErr, unix.EINTR); {
			_, sendErr = unix.SendmsgBuffers(int(fd), [][]byte{{op}, payload}, rights, nil, unix.MSG_NOSIGNAL)
		}
		return !errors.Is(sendErr, unix.EAGAIN)
	})
	if err != nil {
		return err
	}
	return os.NewSyscallError("sendmsg", sendErr)
}

// pin keeps each file's number from being reused while fn runs. It returns
// os.ErrClosed, without calling fn, if one is closed already.
func pin(files []*os.File, fds []int, fn func([]int) error) (err error) {
	if len(files) == 0 {
		return fn(fds)
	}
	raw, err := files[0].SyscallConn()
	if err != nil || raw.Control(func(fd uintptr) { err = pin(files[1:], append(fds, int(fd)), fn) }) != nil {
		return os.ErrClosed
	}
	return err
}

func (w *wire) sendEntry(name string, e *entry) error {
	return pin(e.files, e.fds, func(fds []int) error {
		payload := slices.Concat([]byte(name), []byte{0}, e.value)
		defer clear(payload)
		return w.send(opPut, payload, fds)
	})
}

func (w *wire) sendTable(t table) error {
	for _, bucket := range t {
		for name, e := range bucket.entries {
			// An entry with a closed file is one that its owner is about to delete.
			if err := w.sendEntry(name, e); err != nil && !errors.Is(err, os.ErrClosed) {
				return err
			}
		}
	}
	return w.send(opWhole, nil, nil)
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

// apply carries out messages on t until one that is not about an entry, and returns that.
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
