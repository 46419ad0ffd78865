package caller

import "os"

// Dir returns the socket's pinned directory, which stays the Socket's.
func (s *Socket) Dir() *os.File { return s.dir }

// SocketIn takes over a directory that OpenSocket once pinned for this caller.
func (id Identity) SocketIn(dir *os.File, name string) *Socket {
	return &Socket{id: id, dir: dir, name: name, dialling: make(chan struct{}, 1)}
}
