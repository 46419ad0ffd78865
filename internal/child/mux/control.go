package mux

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
)

// Messages is a session's control channel, which carries JSON values, each after its length.
type Messages struct {
	channel *Channel

	mu sync.Mutex
	// unsent is nil unless a goroutine is sending.
	unsent []byte
}

// Messages returns the session's control channel. Call it once.
func (s *Session) Messages() *Messages { return &Messages{channel: s.Channel(0)} }

// Send queues a message. It never waits, since the peer may be frozen for any length of time.
func (m *Messages) Send(message any) {
	body, err := json.Marshal(message)
	if err != nil {
		panic(err) // The messages are plain data.
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.unsent == nil {
		go m.flush()
	}
	m.unsent = append(binary.BigEndian.AppendUint32(m.unsent, uint32(len(body))), body...) //nolint:gosec // It came in a smaller message.
}

func (m *Messages) flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(m.unsent) > 0 {
		batch := m.unsent
		m.unsent = []byte{}
		m.mu.Unlock()
		_, _ = m.channel.Write(batch) // If the session is over, Receive says so.
		m.mu.Lock()
	}
	m.unsent = nil
}

// Backlog returns how many bytes are queued.
func (m *Messages) Backlog() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.unsent)
}

// Receive reads a message of at most limit bytes into the value that message points to.
func (m *Messages) Receive(message any, limit uint32) error {
	var header [4]byte
	if _, err := io.ReadFull(m.channel, header[:]); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(header[:])
	if size > limit {
		return fmt.Errorf("a message of %d bytes, over the limit of %d", size, limit)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(m.channel, body); err != nil {
		return err
	}
	return json.Unmarshal(body, message)
}
