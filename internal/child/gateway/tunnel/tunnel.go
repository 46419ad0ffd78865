// Package tunnel asks the operator's proxy for connections. It runs in the gateway, without privilege.
package tunnel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
)

const maxProxyReply = 16 << 10

// A StatusError is the status of a proxy's refusal.
type StatusError int

func (e StatusError) Error() string {
	if e == http.StatusProxyAuthRequired {
		return "it did not accept the credentials (status 407)"
	}
	return fmt.Sprintf("it answered with status %d", int(e))
}

// IsForbidden reports whether err has a status that refuses CONNECT itself, so that the proxy may
// still forward plain HTTP.
func IsForbidden(err error) bool {
	e, _ := errors.AsType[StatusError](err)
	return e == http.StatusForbidden || e == http.StatusMethodNotAllowed || e == http.StatusNotImplemented
}

// Failed adds the proxy's address to an error. It quotes nothing from the proxy's
// response but the status.
func Failed(p *httpproxy.Proxy, err error) error {
	if status, ok := errors.AsType[StatusError](err); ok {
		return fmt.Errorf("the proxy at %s: %w", p.Server, status)
	}
	return fmt.Errorf("the proxy at %s: %s", p.Server, sock.ErrorText(err))
}

// Open asks the proxy at the other end of conn for a connection to t.
func Open(ctx context.Context, p *httpproxy.Proxy, conn *sock.Socket, t policy.Target) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	defer stop()

	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", t)
	if p.Authorization != "" {
		request += "Proxy-Authorization: " + p.Authorization + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return err
	}
	status, err := readProxyReply(conn)
	switch {
	case err != nil:
		return err
	case status/100 != 2:
		return StatusError(status)
	case !stop():
		return ctx.Err()
	}
	return nil
}

// readProxyReply returns the status of the proxy's reply to CONNECT. It reads a byte
// at a time, because what follows the reply belongs to the server. Its errors quote
// nothing, since a proxy may echo the credentials.
func readProxyReply(r io.Reader) (status int, err error) {
	var head []byte
	var b [1]byte
	for range maxProxyReply {
		if _, err := io.ReadFull(r, b[:]); err != nil {
			return 0, fmt.Errorf("no reply to CONNECT: %w", err)
		}
		head = append(head, b[0])
		if !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")) {
			continue
		}
		fields := strings.Fields(string(head))
		if len(fields) < 2 || !strings.HasPrefix(fields[0], "HTTP/1.") {
			break
		}
		if status, err = strconv.Atoi(fields[1]); err != nil || status < 100 || status > 999 {
			break
		}
		if status >= 200 {
			return status, nil
		}
		head = head[:0]
	}
	return 0, errors.New("its reply to CONNECT is not HTTP")
}
