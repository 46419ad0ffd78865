package ipc

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// maxSkipped bounds the incomplete messages that one Recv skips, counted in messages of the
// largest size. Each is left by a process that was killed while it sent or read one.
const maxSkipped = 8

// Recv reads one message into the value that message points to, and returns
// the descriptors that came with it. It returns io.EOF once the peer is gone.
func (c *Conn) Recv(message any) (Files, error) {
	var files []*os.File
	body, err := c.assemble(&files)
	if err == nil {
		err = decode(body, message)
	}
	if err != nil {
		CloseAll(files)
		return nil, err
	}
	return files, nil
}

func decode(body []byte, message any) (err error) {
	if unpacker, ok := message.(Unpacker); ok {
		err = unpacker.Unpack(body)
	} else {
		decoder := json.NewDecoder(bytes.NewReader(body))
		decoder.DisallowUnknownFields()
		if err = decoder.Decode(message); err == nil && len(bytes.TrimLeft(body[decoder.InputOffset():], " \t\r\n")) > 0 {
			err = errors.New("text after the message")
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %q", ErrProtocol, err.Error())
	}
	return nil
}

// assemble returns the next whole message. It skips incomplete ones: the first packets of a message
// whose sender died, and the last packets of one whose previous reader died.
func (c *Conn) assemble(files *[]*os.File) ([]byte, error) {
	var body []byte
	size := -1
	for budget := maxSkipped * (c.limits.Bytes + maxPacket); budget > 0; {
		packet, rights, err := c.readPacket()
		if err != nil {
			return nil, err
		}
		budget -= max(len(packet), maxPacket/2)
		if len(packet) < headerSize || packet[0] > continuing {
			CloseAll(rights)
			return nil, fmt.Errorf("%w: the peer wrote %q", ErrProtocol, c.crashReport(packet))
		}
		number, data := int(binary.BigEndian.Uint32(packet)&MaxBytes), packet[headerSize:]
		if packet[0] == opening {
			CloseAll(*files)
			*files, body, size = rights, data, number
		} else {
			CloseAll(rights)
			if size < 0 {
				continue
			}
			if number != len(body) || len(rights) > 0 {
				return nil, fmt.Errorf("%w: a packet out of place", ErrProtocol)
			}
			body = append(body, data...)
		}
		switch {
		case size > c.limits.Bytes:
			return nil, fmt.Errorf("%w: a message of %d bytes, over the limit of %d", ErrProtocol, size, c.limits.Bytes)
		case len(body) > size:
			return nil, fmt.Errorf("%w: a message longer than it said", ErrProtocol)
		case len(body) == size:
			return body, nil
		}
	}
	return nil, fmt.Errorf("%w: packets that make no message", ErrProtocol)
}

// crashReport collects text that is not a message. A child's stderr is this socket, so this is how
// its panic reaches the log.
func (c *Conn) crashReport(text []byte) []byte {
	const limit = 4096
	err := c.file.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	for err == nil && len(text) < limit {
		var more []byte
		var rights []*os.File
		more, rights, err = c.readPacket()
		CloseAll(rights)
		text = append(text, more...)
	}
	return text[:min(len(text), limit)]
}

func (c *Conn) readPacket() (packet []byte, files []*os.File, err error) {
	if waitErr := c.raw.Read(func(fd uintptr) bool {
		packet, files, err = c.takePacket(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return nil, nil, waitErr
	}
	return packet, files, err
}

func (c *Conn) takePacket(fd int) ([]byte, []*os.File, error) {
	size, err := peek(fd)
	if err == nil && size == 0 {
		// Peek again before reporting EOF: the kernel checks the queue and then the peer, which may
		// have sent its last packet and closed between the two checks.
		size, err = peek(fd)
	}
	switch {
	case err != nil:
		return nil, nil, err
	case size == 0:
		return nil, nil, io.EOF
	}
	// With no room for descriptors the kernel discards them and sets MSG_CTRUNC.
	if c.control == nil && c.limits.Files > 0 {
		c.control = make([]byte, unix.CmsgSpace(4*c.limits.Files))
	}
	packet := make([]byte, min(size, maxPacket))
	for {
		n, controlLen, flags, _, err := unix.Recvmsg(fd, packet, c.control, unix.MSG_CMSG_CLOEXEC)
		if shouldRetry(err) {
			continue
		}
		if err != nil {
			return nil, nil, os.NewSyscallError("recvmsg", err)
		}
		files, err := parseRights(c.control[:controlLen])
		if err == nil && (flags&unix.MSG_CTRUNC != 0 || len(files) > c.limits.Files) {
			err = fmt.Errorf("%w: more than %d descriptors, or no room for them", ErrProtocol, c.limits.Files)
		}
		if err != nil {
			CloseAll(files)
			return nil, nil, err
		}
		return packet[:n], files, nil
	}
}

// peek returns the size of the next packet.
func peek(fd int) (int, error) {
	for {
		size, _, _, _, err := unix.Recvmsg(fd, nil, nil, unix.MSG_PEEK|unix.MSG_TRUNC)
		if !shouldRetry(err) {
			return size, err
		}
	}
}

// shouldRetry reports whether a read should be repeated. A peer that closes with a message unread
// causes one ECONNRESET, after which its own messages can still be read.
func shouldRetry(err error) bool {
	return errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNRESET)
}

func parseRights(control []byte) (files []*os.File, err error) {
	messages, err := unix.ParseSocketControlMessage(control)
	for i := 0; err == nil && i < len(messages); i++ {
		var fds []int
		fds, err = unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "received"))
		}
	}
	return files, err
}
