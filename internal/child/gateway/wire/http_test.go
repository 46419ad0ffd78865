package wire

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	goodGet = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	badGet  = "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	post    = "POST / HTTP/1.1\r\nHost: a.test\r\n"
	chunked = post + "Transfer-Encoding: chunked\r\n\r\n"
	upgrade = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n"

	switching = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
)

func goodHTTP() map[string]string {
	return map[string]string{
		"pipelined":         goodGet + "\r\n" + goodGet,
		"port and spaces":   "GET / HTTP/1.1\r\nhOsT: \ta.test:8080 \r\n\r\n",
		"no host":           "GET / HTTP/1.0\r\n\r\nOPTIONS * HTTP/1.1\r\nHost:\r\n\r\n",
		"bare line feeds":   "GET / HTTP/1.1\nHost: a.test\n\n" + goodGet,
		"request in a body": post + fmt.Sprintf("Content-Length: %d\r\n\r\n", len(badGet)) + badGet + goodGet,
		"request in chunk":  chunked + fmt.Sprintf("%X;x=y\r\n%s\r\n0\r\nSum: 1\r\n\r\n", len(badGet), badGet) + goodGet,
		"absolute URL":      "GET http://a.test?q HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"URL in a path":     "GET //b.test/?to=http://b.test/\xc3\xa0 HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"many headers":      post + strings.Repeat("Cookie: "+strings.Repeat("c", 4000)+"\r\n", 40) + "\r\n",
		"many requests":     strings.Repeat(goodGet, 2*maxUnanswered),
	}
}

func forbiddenHTTP() map[string]string {
	return map[string]string{
		"first":              badGet,
		"second":             goodGet + badGet,
		"after a body":       post + "Content-Length: 3\r\n\r\nabc" + badGet,
		"after chunks":       chunked + "3\r\nabc\r\n0\r\n\r\n" + badGet,
		"in a trailer":       chunked + "0\r\nHost: b.test\r\n\r\n",
		"second Host":        post + "host: b.test\r\n\r\n",
		"leading blanks":     "\r\n\n \t" + badGet,
		"lower case":         "get / http/1.1\r\nhost:b.test\r\n\r\n",
		"tabs":               "GET\t/  HTTP/1.1\r\nHost: b.test\r\n\r\n",
		"long method":        strings.Repeat("M", 9000) + badGet,
		"absolute URL":       "GET HTTP://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"CONNECT":            "connect b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"IPv6":               "GET / HTTP/1.1\r\nHost: [2001:db8::1]:80\r\n\r\n",
		"HTTP/0.9 URL":       "GET http://b.test/\r\n",
		"HTTP/0.9 with Host": "GET /\r\nX: y\r\nHost: b.test\r\n\r\n",
		"after RTSP":         "GET / RTSP/1.0\r\n\r\nGET http://b.test/ HTTP/1.1\r\n\r\n",
		"after many":         strings.Repeat(goodGet, 2*maxUnanswered) + upgrade + badGet,
	}
}

func ambiguousHTTP() map[string]string {
	return map[string]string{
		"space before colon":  post + "Host : b.test\r\n\r\n",
		"folded":              post + "X: y\r\n Host: b.test\r\n\r\n",
		"bare CR":             post + "X: y\rHost: b.test\r\n\r\n",
		"bare LF":             post + "X: y\nContent-Length: 40\r\n\r\n",
		"NUL":                 post + "X: \x00\r\n\r\n",
		"both lengths":        post + "Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n",
		"two lengths":         post + "Content-Length: 3\r\nContent-Length: 4\r\n\r\n",
		"signed length":       post + "Content-Length: +3\r\n\r\n",
		"huge length":         post + "Content-Length: 18446744073709551619\r\n\r\n",
		"underscore":          post + "Transfer_Encoding: chunked\r\n\r\n",
		"odd coding":          post + "Transfer-Encoding: xchunked\r\n\r\n",
		"Kelvin sign":         post + "Transfer-Encoding: chun\u212aed\r\n\r\n",
		"two codings":         post + "Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n\r\n",
		"chunks in HTTP/1.0":  "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
		"0x size":             chunked + "0x3\r\n",
		"LF in an extension":  chunked + "3;x\nabc\r\n",
		"long chunk":          chunked + "3\r\nabcd\r\n",
		"user in a URL":       "GET http://a.test@b.test/ HTTP/1.1\r\n\r\n",
		"user after a query":  "GET http://a.test?@b.test/ HTTP/1.1\r\n\r\n",
		"user in Host":        "GET / HTTP/1.1\r\nHost: a.test:80@b.test\r\n\r\n",
		"empty authority":     "GET http:///b.test/ HTTP/1.1\r\n\r\n",
		"no slashes":          "GET http:b.test/ HTTP/1.1\r\n\r\n",
		"odd blank":           "GET\v/ HTTP/1.1\r\nHost: b.test\r\n\r\n",
		"junk after version":  "GET / HTTP/1.1 x\r\nHost: b.test\r\n\r\n",
		"odd version":         "GET / HTTP/1.01\r\nHost: b.test\r\n\r\n",
		"long URL":            "GET /" + strings.Repeat("x", 2*maxLine) + " HTTP/1.1\r\nHost: b.test\r\n\r\n",
		"padded version":      "GET / HTTP/1.1" + strings.Repeat(" ", 2*maxLine) + "\r\nHost: b.test\r\n\r\n",
		"long header":         post + "X: " + strings.Repeat("x", maxLine) + "\r\n\r\n",
		"then something else": goodGet + "\x00\x01\r\n",
		"CONNECT with a body": "CONNECT a.test:1 HTTP/1.1\r\nContent-Length: 9\r\n\r\n",
		"false preface":       prefaceLine + "Host: b.test\r\n\r\n",
	}
}

func TestRequestsForAnAllowedHostPass(t *testing.T) { expect(t, passes, goodHTTP()) }
func TestEveryRequestsHostIsChecked(t *testing.T)   { expect(t, forbidden, forbiddenHTTP()) }
func TestAmbiguousRequestsAreRefused(t *testing.T)  { expect(t, refused, ambiguousHTTP()) }
func TestEveryHTTP2RequestIsChecked(t *testing.T)   { expect(t, forbidden, forbiddenHTTP2()) }

func TestAVersionIsFoundWhereverALongLineIsCut(t *testing.T) {
	for pad := maxLine - 20; pad < maxLine+20; pad++ {
		for _, size := range []int{1, maxLine / 2} {
			if r := newRun().send("GET /"+strings.Repeat("x", pad)+" HTTP/1.1\r\nA: b\r\n", size); len(r.passed) > maxLine+40 || r.outcome() == passes && pad >= maxLine {
				t.Fatalf("a path of %d bytes in pieces of %d %s", pad, size, r.outcome())
			}
		}
	}
}

func TestOnlyTheRequestsBeforeARefusedOnePass(t *testing.T) {
	if r := newRun().send(goodGet+badGet, 4096); string(r.passed) != goodGet {
		t.Errorf("%q passed", r.passed)
	}
}

func TestAProxyRequestClaimsItsTargetsPort(t *testing.T) {
	r := newRun().send("GET https://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n"+goodGet+"CONNECT a.test:22 HTTP/1.1\r\n\r\n", 1)
	want := []Claim{{"a.test", 443, "HTTP URL"}, {"a.test", 443, "HTTP host"}, {"a.test", 0, "HTTP host"}, {"a.test", 22, "CONNECT target"}}
	if !slices.Equal(r.claims, want) {
		t.Errorf("got %v", r.claims)
	}
}

func TestOnlyTheServersOwnAnswerEndsTheChecks(t *testing.T) {
	sized := func(body string) string {
		return fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	}
	const frame = "\x81\x00" + badGet
	for name, c := range map[string]struct {
		requests, responses, then string
		want                      outcome
	}{
		"no answer yet":     {upgrade, "", frame, waits},
		"101":               {upgrade, switching, frame, passes},
		"100, then 101":     {upgrade, "HTTP/1.1 100 Continue\r\n\r\n" + switching, frame, passes},
		"after others":      {"HEAD / HTTP/1.1\r\n\r\n" + goodGet + goodGet + upgrade, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n" + sized("x") + "HTTP/1.1 304 Same\r\n\r\n" + switching, frame, passes},
		"declined":          {upgrade, sized(""), badGet, forbidden},
		"not asked for":     {goodGet, switching, badGet, forbidden},
		"101 in a body":     {goodGet + upgrade, sized(switching) + sized(""), badGet, forbidden},
		"101 in a chunk":    {goodGet + upgrade, fmt.Sprintf("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(switching), switching) + sized(""), badGet, forbidden},
		"101 in endless":    {goodGet + upgrade, "HTTP/1.1 200 OK\r\n\r\n" + switching, badGet, forbidden},
		"101 after head":    {"head / HTTP/1.1\r\n\r\n" + upgrade, sized("") + switching, badGet, forbidden},
		"tunnel":            {"CONNECT a.test:22 HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\nSSH-2.0\r\n", "SSH-2.0\r\n" + badGet, passes},
		"TLS in the tunnel": {"CONNECT a.test:443 HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n", records(clientHello(serverName("b.test")), 512), forbidden},
		"h2c after the 101": {upgrade, switching, forbiddenHTTP2()["first"], forbidden},
	} {
		for _, size := range []int{1, 4096} {
			r := newRun().send(c.requests, size)
			for piece := range slices.Chunk([]byte(c.responses), size) {
				r.Server(piece)
			}
			if got := r.send(c.then, size).outcome(); got != c.want {
				t.Errorf("%s, in pieces of %d: it %s (%v), but it %s", name, size, got, r.err, c.want)
			}
		}
	}
}

func TestBodiesNeedNotBeSeen(t *testing.T) {
	r := newRun().send(post+"Content-Length: 1000\r\n\r\nabc", 4096)
	r.Server([]byte("HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n"))
	if r.ClientUnseen() != 997 || r.ServerUnseen() != 500 {
		t.Fatalf("%d and %d bytes may be skipped", r.ClientUnseen(), r.ServerUnseen())
	}
	r.SkipClient(997)
	r.SkipServer(500)
	r.send(upgrade, 4096).Server([]byte(switching))
	if r.send("\x81", 1).outcome() != passes || r.ClientUnseen() != Unlimited || r.ServerUnseen() != Unlimited {
		t.Errorf("after the upgrade it %s, and %d bytes may be skipped", r.outcome(), r.ClientUnseen())
	}
}

// FuzzNetHTTPFindsNoHostThatWasNotChecked compares the watcher with a real server's parser.
func FuzzNetHTTPFindsNoHostThatWasNotChecked(f *testing.F) {
	for _, cases := range []map[string]string{goodHTTP(), forbiddenHTTP(), ambiguousHTTP()} {
		for _, text := range cases {
			if len(text) < 4096 {
				f.Add(text)
			}
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		stream := bufio.NewReader(bytes.NewReader(newRun().send(text, 1).passed))
		for {
			request, err := http.ReadRequest(stream)
			if err != nil {
				return
			}
			if host, _, _ := strings.Cut(request.Host, ":"); host != "" && host != "a.test" {
				t.Fatalf("a request for %q passed", request.Host)
			}
			if _, err := io.Copy(io.Discard, request.Body); err != nil {
				return
			}
		}
	})
}

// http2Requests has a request for each list of fields. Their blocks are padded,
// continued, and refer to the table that earlier ones have filled.
func http2Requests(requests ...[]string) string {
	var out, block bytes.Buffer
	out.WriteString(http2.ClientPreface)
	framer, encoder := http2.NewFramer(&out, nil), hpack.NewEncoder(&block)
	_ = framer.WriteSettings()
	for i, fields := range requests {
		block.Reset()
		for pair := range slices.Chunk(fields, 2) {
			_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
		}
		id, half := uint32(2*i+1), block.Len()/2
		_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes()[:half], PadLength: 3, Priority: http2.PriorityParam{Weight: 1}})
		_ = framer.WriteContinuation(id, true, block.Bytes()[half:])
		_ = framer.WriteData(id, true, []byte(badGet))
	}
	return out.String()
}

func forbiddenHTTP2() map[string]string {
	good := []string{":path", "/", ":authority", "a.test:50051"}
	return map[string]string{
		"first": http2Requests([]string{":authority", "b.test"}),
		"third": http2Requests(good, good, []string{":authority", "b.test"}),
		"Host":  http2Requests(append(good, "host", "b.test")),
	}
}

func TestHTTP2PassesOnlyIfItCanBeRead(t *testing.T) {
	good := []string{":path", "/", ":authority", "a.test"}
	expect(t, passes, map[string]string{"two requests": http2Requests(good, good)})
	expect(t, refused, map[string]string{
		"URL as the path":    http2Requests([]string{":path", "http://b.test/"}),
		"bad index":          http2Requests() + "\x00\x00\x01\x01\x04\x00\x00\x00\x01\xbf",
		"too much padding":   http2Requests() + "\x00\x00\x01\x01\x0c\x00\x00\x00\x01\x09",
		"stray continuation": http2Requests() + "\x00\x00\x00\x09\x04\x00\x00\x00\x01",
		"huge block":         http2Requests() + "\xff\x00\x00\x01\x04\x00\x00\x00\x01",
	})
	r := newRun().send(http2Requests([]string{":method", "CONNECT", ":authority", "a.test:22"}), 1)
	if len(r.claims) != 1 || r.claims[0].Port != 22 {
		t.Errorf("CONNECT claimed %v", r.claims)
	}
}
