package ipc

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"testing"
)

// wholeMessages returns what each opening packet and its direct continuations spell.
func wholeMessages(packets [][]byte) (messages []string) {
	for i, first := range packets {
		if len(first) < headerSize || first[0] != opening {
			continue
		}
		size, body := int(binary.BigEndian.Uint32(first)), string(first[headerSize:])
		for _, next := range packets[i+1:] {
			if len(body) >= size || !bytes.HasPrefix(next, []byte{continuing, 0, 0, byte(len(body))}) {
				break
			}
			body += string(next[headerSize:])
		}
		if len(body) == size && json.Valid([]byte(body)) {
			messages = append(messages, string(bytes.TrimSpace([]byte(body))))
		}
	}
	return messages
}

func FuzzOnlyWholeMessagesArriveAndInTheirOrder(f *testing.F) {
	// A bar divides the packets.
	for _, seed := range []string{
		"\x00\x00\x00\x0c{\"Text\"|\x01\x00\x00\x07:\"a\"}|\x00\x00\x00\x011", "\x00\x00\x00\x02{|\x00\x00\x00\x02[|\x01\x00\x00\x01]",
		"\x00\x00\x00\x04{}{}", "\x00\x00\x00\x03{}]", "\x00\x00\x00\x03{} ", "\x01\x00\x00\x01}", "\x00\x00\x00\x41", "panic: \x1b[2J",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		// Few enough that the socket takes them all before anything is read.
		packets := bytes.SplitN(data[:min(len(data), 1024)], []byte("|"), 16)
		packets = slices.Insert(packets, 0, []byte("\x00\x00\x00\x010"))
		packets = slices.DeleteFunc(packets, func(p []byte) bool { return len(p) == 0 })
		conn, peer := pair(t, Limits{Bytes: 64})
		for _, packet := range packets {
			_, _ = peer.file.Write(packet)
		}
		_ = peer.Close()
		for left, n := wholeMessages(packets), 0; ; n++ {
			var got json.RawMessage
			if _, err := conn.Recv(&got); n > 0 && (errors.Is(err, io.EOF) || errors.Is(err, ErrProtocol)) {
				return
			} else if err != nil {
				t.Fatal(err)
			}
			if len(left) == 0 || left[0] != string(got) || len(got) > 64 {
				t.Fatalf("got %q, with %q still to come", got, left)
			}
			left = left[1:]
		}
	})
}
