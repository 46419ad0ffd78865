package ipc

import (
	"errors"
	"os"
)

// File returns the connection's socket, for handing to a keeper. It stays the Conn's.
func (c *Conn) File() *os.File { return c.file }

// FromFile takes ownership of a socket that File once returned.
func FromFile(file *os.File, limits Limits) (*Conn, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Conn{file: file, raw: raw, limits: limits}, nil
}
