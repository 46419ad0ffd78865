package wire

import (
	"encoding/binary"
	"strings"

	"golang.org/x/net/http2/hpack"
)

const (
	prefaceLine = "PRI * HTTP/2.0\r\n"
	prefaceRest = "\r\nSM\r\n\r\n"

	frameHeaderSize   = 9
	frameHeaders      = 1
	frameContinuation = 9

	flagEndHeaders = 0x04
	flagPadded     = 0x08
	flagPriority   = 0x20
	prioritySize   = 5

	maxHeaderBlock = 256 << 10
	// The HPACK dynamic table starts at its default size, and may grow to what servers offer.
	firstTableSize, maxTableSize = 4096, 64 << 10
	// maxHostFields is one :authority and one Host.
	maxHostFields = 2
)

// frames is the scanner for unencrypted HTTP/2, such as gRPC without TLS.
type frames struct {
	preface []byte
	frame   []byte // the header, and for a frame of headers the payload too
	block   []byte
	inBlock bool
	decoder *hpack.Decoder
}

func startHTTP2(w *Watcher) {
	f := &frames{decoder: hpack.NewDecoder(firstTableSize, nil)}
	f.decoder.SetAllowedMaxDynamicTableSize(maxTableSize)
	w.client.scanner, w.server = f, side{}
}

func (f *frames) scan(w *Watcher, p []byte) (n int, err error) {
	if len(f.preface) < len(prefaceRest) {
		if n = fill(&f.preface, p, len(prefaceRest)); !strings.HasPrefix(prefaceRest, string(f.preface)) {
			return 0, unreadable("the HTTP/2 preface is malformed")
		}
		return n, nil
	}
	if len(f.frame) < frameHeaderSize {
		if n = fill(&f.frame, p, frameHeaderSize); len(f.frame) < frameHeaderSize {
			return n, nil
		}
	}
	size, kind, flags := int(binary.BigEndian.Uint32(f.frame)>>8), f.frame[3], f.frame[4]
	switch {
	case f.inBlock != (kind == frameContinuation):
		return 0, unreadable("the frames of HTTP/2 headers are out of order")
	case kind != frameHeaders && kind != frameContinuation:
		f.frame, w.client.skip = f.frame[:0], int64(size)
		return n, nil
	case len(f.block)+size > maxHeaderBlock:
		return 0, unreadable("the headers of an HTTP/2 request are over %d bytes", maxHeaderBlock)
	}
	if n += fill(&f.frame, p[n:], frameHeaderSize+size); len(f.frame) < frameHeaderSize+size {
		return n, nil
	}

	fragment := f.frame[frameHeaderSize:]
	if kind == frameHeaders {
		var ok bool
		if fragment, ok = unwrapHeaders(fragment, flags); !ok {
			return 0, unreadable("a frame of HTTP/2 headers is malformed")
		}
	}
	f.block, f.frame = append(f.block, fragment...), nil
	if f.inBlock = flags&flagEndHeaders == 0; f.inBlock {
		return n, nil
	}
	w.boundary = true
	return n, f.endBlock(w)
}

// unwrapHeaders strips the padding and the priority.
func unwrapHeaders(payload []byte, flags byte) ([]byte, bool) {
	start, end := 0, len(payload)
	if flags&flagPadded != 0 {
		if len(payload) == 0 {
			return nil, false
		}
		start, end = 1, end-int(payload[0])
	}
	if flags&flagPriority != 0 {
		start += prioritySize
	}
	if start > end {
		return nil, false
	}
	return payload[start:end], true
}

func (f *frames) endBlock(w *Watcher) error {
	var hosts []string
	var connect, extended, badPath bool
	f.decoder.SetEmitFunc(func(field hpack.HeaderField) {
		switch {
		case strings.EqualFold(field.Name, ":authority"), strings.EqualFold(field.Name, "host"):
			hosts = append(hosts[:min(len(hosts), maxHostFields)], field.Value)
		case field.Name == ":method":
			connect = connect || strings.EqualFold(field.Value, "CONNECT")
		case field.Name == ":protocol":
			extended = true
		case field.Name == ":path" && field.Value != "*" && !strings.HasPrefix(field.Value, "/"):
			badPath = true // some servers would take the host from a URL here
		}
	})
	_, err := f.decoder.Write(f.block)
	if f.block = nil; err != nil || f.decoder.Close() != nil || badPath || len(hosts) > maxHostFields {
		return unreadable("the headers of an HTTP/2 request are malformed")
	}
	for _, authority := range hosts {
		var port uint16
		if connect && !extended {
			if _, port, err = splitAuthority(authority); err != nil {
				return err
			}
		}
		if err := w.claimHeader(authority, port); err != nil {
			return err
		}
	}
	return nil
}
