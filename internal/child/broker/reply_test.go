package broker

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/cordon/cordon/internal/model/route"
)

const (
	opening = "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":70,\"output_tokens\":1}}}\n\n"
	closing = "event: message_delta\ndata: {\"usage\":{\"output_tokens\":30}}\n\n"
)

type compressor interface {
	io.WriteCloser
	Flush() error
}

// compress returns the bytes that a server sends for each part, when it flushes after each.
func compress(coding string, parts ...string) (wire []string) {
	var out bytes.Buffer
	var w compressor
	switch coding {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "deflate":
		w = zlib.NewWriter(&out)
	case "DEFLATE":
		w, _ = flate.NewWriter(&out, flate.BestSpeed)
	case "br":
		w = brotli.NewWriter(&out)
	case "zstd":
		w, _ = zstd.NewWriter(&out)
	default:
		return parts
	}
	for i, part := range parts {
		_, _ = io.WriteString(w, part) // a Buffer takes all
		if _ = w.Flush(); i == len(parts)-1 {
			_ = w.Close()
		}
		wire = append(wire, string(out.Next(out.Len())))
	}
	return wire
}

func codings() []string { return []string{"identity", "gzip", "deflate", "DEFLATE", "br", "zstd"} }

func TestEventsArriveOneByOneByteForByteAndCountedInEveryCoding(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		for _, coding := range codings() {
			wire, heard := compress(coding, opening, closing), make(chan struct{})
			b := newFixture(t, h2, 0, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				send(w, wire[0])
				<-heard
				send(w, wire[1])
			})
			res := b.post("{}")
			b.expect(res.Body, wire[0])
			b.wantTokens(70, 1, 0)
			close(heard)
			if got := b.text(res); got != wire[1] || res.Header.Get("Content-Encoding") != coding || res.Header["Content-Type"] != nil {
				t.Errorf("%s: the reply ended with %q, under %v", coding, got, res.Header)
			}
			b.wantTokens(70, 30, 0)
		}
	})
}

func TestLargeReplyIsCountedWhereverItsUsageStands(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		var text strings.Builder
		for text.Len() < 400_000 {
			text.WriteString(strings.Repeat(rand.Text(), 5))
		}
		for _, coding := range codings() {
			wire := compress(coding, `{"text":"`+text.String()+`","usage":{"prompt_tokens":7,"completion_tokens":3}}`)[0]
			b := newFixture(t, h2, 100, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				w.Header().Set("Content-Length", strconv.Itoa(len(wire)))
				send(w, wire)
			})
			if b.text(b.post("{}")) != wire {
				t.Errorf("%s: the reply was changed", coding)
			}
			b.wantTokens(7, 3, 0)
		}
	})
}

func TestReplyThatCannotBeDecodedPassesAsItIs(t *testing.T) {
	t.Parallel()
	for _, coding := range append(codings(), "compress") {
		whole := compress(coding, `{"other":"`+rand.Text()+`"}`)[0]
		for _, wire := range []string{"", "not compressed at all", whole[:len(whole)/2], whole + "and more"} {
			b := newFixture(t, true, 100, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				send(w, wire)
			})
			if got := b.text(b.post("{}")); got != wire {
				t.Errorf("%s: got %q, want %q", coding, got, wire)
			}
			b.wantTokens(0, 0, 0)
		}
	}
}

func TestStreamThatPausesInAWordIsNotHeldUp(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		for _, coding := range codings() {
			wire := compress(coding, "Password:", "")
			b := newFixture(t, h2, 0, func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				send(w, wire[0])
				<-r.Context().Done()
			})
			b.expect(b.post("").Body, wire[0])
		}
	})
}

func TestReplyCutShortUpstreamIsCutShortInside(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		for _, coding := range codings() {
			heard := make(chan struct{})
			b := newFixture(t, h2, 0, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				send(w, compress(coding, opening, closing)[0])
				<-heard
				panic(http.ErrAbortHandler)
			})
			res := b.post("{}")
			b.expect(res.Body, compress(coding, opening, closing)[0])
			close(heard)
			if _, err := io.ReadAll(res.Body); err == nil {
				t.Errorf("%s: it ended cleanly", coding)
			}
		}
	})
}

func TestEchoedSecretNeverArrives(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		b := newFixture(t, h2, 0, func(w http.ResponseWriter, r *http.Request) {
			key, coding := r.Header.Get("X-Api-Key"), r.Header.Get("Accept-Encoding")
			w.Header().Set("Content-Encoding", coding)
			w.Header().Set("Set-Cookie", "session=1")
			w.Header().Set("Trailer", "X-Late")
			send(w, compress(coding, "bad key "+key+".")[0])
			w.Header().Set("X-Late", key)
		})
		stars := strings.Repeat("*", len(testSecret))
		res := b.post("", "Accept-Encoding", "identity")
		if got := b.text(res); got != "bad key "+stars+"." || res.Trailer.Get("X-Late") != stars || res.Header["Set-Cookie"] != nil {
			t.Errorf("got %q between %v and %v", got, res.Header, res.Trailer)
		}
		for _, coding := range codings()[1:] {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://inside/api", nil)
			check(t, err)
			req.Header.Set("Accept-Encoding", coding)
			var got []byte
			if res, err = b.client.Do(req); err == nil {
				got, err = io.ReadAll(res.Body)
				check(t, res.Body.Close())
			}
			if err == nil || len(got) > 0 {
				t.Errorf("%s: got %q, %v", coding, got, err)
			}
		}
	})
}

func TestMalformedReplyIsNotQuoted(t *testing.T) {
	t.Parallel()
	b := newFixture(t, false, 0, func(w http.ResponseWriter, r *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = fmt.Fprintf(conn, "HTTP/1.1 %s\r\n\r\n", r.Header.Get("X-Api-Key")[1:])
			_ = conn.Close()
		}
	})
	if got := b.text(b.post("")); !strings.Contains(got, "malformed") || strings.Contains(got+b.reports[0].Detail, testSecret[1:]) {
		t.Errorf("got %s and %v", got, b.reports)
	}
}

func TestOnlyReadableCodingsAreOffered(t *testing.T) {
	for offered, want := range map[string]string{
		"gzip, deflate, br, zstd": "gzip, deflate, br, zstd", "compress, gzip;q=0.5": "gzip;q=0.5", "*": "identity", "dcb": "identity",
	} {
		h := http.Header{"Accept-Encoding": {offered}}
		if narrowEncodings(h); h.Get("Accept-Encoding") != want {
			t.Errorf("%q became %q, want %q", offered, h, want)
		}
	}
}

func TestLinksLeadThroughTheRouteOnlyIfAsked(t *testing.T) {
	t.Parallel()
	const document = `{"a":"https://example.com/a.tgz","b":"https://example.com.test/b","c":"https://example.com"}`
	const want = `{"a":"http://inside/api/a.tgz","b":"https://example.com.test/b","c":"http://inside/api"}`
	b := newFixture(t, true, 0, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/vnd.npm.install-v1+json")
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = io.WriteString(w, compress("gzip", document)[0])
	})
	if b.text(b.post("")) != compress("gzip", document)[0] {
		t.Error("the reply was changed unasked")
	}
	b.route.RewriteURLs = true
	b.broker.Update([]route.Route{b.route}, false)
	if got := b.text(b.post("")); got != want {
		t.Errorf("got %s", got)
	}
	bytewise := &urlRewriter{ReadCloser: io.NopCloser(iotest.OneByteReader(strings.NewReader(document))), from: []byte(b.route.URL), to: []byte("http://inside/api")}
	check(t, iotest.TestReader(bytewise, []byte(want)))
}

func FuzzMaskerHidesTheSecretHoweverTheStreamIsCut(f *testing.F) {
	f.Add("a key: ", " and more", uint8(5))
	f.Add("sk-", "sk-test", uint8(0))
	f.Fuzz(func(t *testing.T, before, after string, size uint8) {
		stream := before + testSecret + after
		m, got := masker{secrets: newSecrets([]string{testSecret})}, ""
		for part := range slices.Chunk([]byte(stream), int(size)+1) {
			got += string(m.pass(part))
		}
		got += string(m.flush())
		if len(got) != len(stream) {
			t.Fatalf("%q became %q", stream, got)
		}
		// Only a secret's first few bytes can have gone before it was recognised.
		masked := strings.ReplaceAll(stream, testSecret, testSecret[:minHeld-1]+strings.Repeat("*", len(testSecret)-minHeld+1))
		for i := range len(got) {
			if got[i] != masked[i] && (got[i] != '*' || !strings.Contains(stream[max(0, i-minHeld):min(len(stream), i+len(testSecret))], testSecret)) {
				t.Fatalf("%q became %q", stream, got)
			}
		}
	})
}

func TestWhatIsHeldBackSaysNothingOfTheSecret(t *testing.T) {
	held := func(guess string) int {
		m := masker{secrets: newSecrets([]string{testSecret})}
		return len(guess) - len(m.pass([]byte(guess)))
	}
	if right, wrong := held("no such file: sk-test-01"), held("no such file: zz-test-0x"); right != wrong {
		t.Errorf("a right guess holds back %d bytes, and a wrong one %d", right, wrong)
	}
}
