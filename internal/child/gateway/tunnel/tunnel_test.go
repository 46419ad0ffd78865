package tunnel

import (
	"io"
	"strings"
	"testing"
)

func FuzzAProxysReplyIsReadExactly(f *testing.F) {
	for reply, want := range map[string]int{
		"HTTP/1.1 200 OK\r\nVia: x\r\n\r\n":                200,
		"HTTP/1.0 403 No\n\n":                              403,
		"HTTP/1.1 100 Go on\r\n\r\nHTTP/1.1 200\r\n\r\n":   200,
		"SSH-2.0\r\n\r\n":                                  0,
		"HTTP/1.1 x\r\n\r\n":                               0,
		"HTTP/1.1 200 OK\r\n" + strings.Repeat("x", 20000): 0,
	} {
		r := strings.NewReader(reply + "greeting")
		status, err := readProxyReply(r)
		if rest, _ := io.ReadAll(r); status != want || (err == nil) != (want != 0) || err == nil && string(rest) != "greeting" {
			f.Errorf("%.40q: got %d, %v, and %.40q was left", reply, status, err, rest)
		}
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		r := strings.NewReader(reply)
		status, err := readProxyReply(r)
		if read := reply[:len(reply)-r.Len()]; len(read) > maxProxyReply || err == nil && (status < 200 || !strings.HasSuffix(read, "\n")) {
			t.Fatalf("got %d after %q", status, read)
		}
	})
}
