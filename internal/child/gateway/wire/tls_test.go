package wire

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
)

func prefixed(lengthBytes int, body string) string {
	n := len(body)
	return string([]byte{byte(n >> 16), byte(n >> 8), byte(n)}[3-lengthBytes:]) + body
}

func serverName(names ...string) string {
	var list string
	for _, name := range names {
		list += "\x00" + prefixed(2, name)
	}
	return "\x00\x00" + prefixed(2, prefixed(2, list))
}

func helloStart() string {
	return "\x03\x03" + strings.Repeat("r", 32) + prefixed(1, "session") + prefixed(2, "\x13\x01") + prefixed(1, "\x00")
}

func clientHello(extensions ...string) string {
	return "\x01" + prefixed(3, helloStart()+prefixed(2, strings.Join(extensions, "")))
}

func records(handshake string, size int) (out string) {
	for piece := range slices.Chunk([]byte(handshake), size) {
		out += "\x16\x03\x01" + prefixed(2, string(piece))
	}
	return out
}

func serverHello(random string) []byte {
	return []byte(records("\x02"+prefixed(3, "\x03\x03"+random+"\x00\x13\x01\x00"), 512))
}

const (
	warning      = "\x15\x03\x03\x00\x02\x01\x5a"
	changeCipher = "\x14\x03\x03\x00\x01\x01"
	earlyData    = "\x17\x03\x03\x00\x03abc"
)

func goodTLS() map[string]string {
	decoy := "\xfe\x0d" + prefixed(2, "\x00"+serverName("b.test"))
	return map[string]string{
		"plain":         records(clientHello(serverName("a.test")), 512),
		"tiny records":  records(clientHello(serverName("a.test")), 1),
		"decoy ECH":     records(clientHello(decoy, serverName("a.test")), 512),
		"no name":       records(clientHello(decoy), 512),
		"no extensions": records("\x01"+prefixed(3, helloStart()), 512),
		"early data":    records(clientHello(serverName("a.test")), 512) + changeCipher + earlyData,
	}
}

func forbiddenTLS() map[string]string {
	good, bad := clientHello(serverName("a.test")), clientHello(serverName("b.test"))
	padding := "\x00\x15" + prefixed(2, strings.Repeat("\x00", 40000))
	return map[string]string{
		"plain":              records(bad, 512),
		"tiny records":       records(bad, 1),
		"after padding":      records(clientHello(padding, serverName("b.test")), 1<<14),
		"before the rest":    records(clientHello(serverName("b.test"), padding), 1<<14)[:200],
		"second in the list": records(clientHello(serverName("a.test", "b.test")), 512),
		"second extension":   records(clientHello(serverName("a.test"), serverName("b.test")), 512),
		"after a warning":    warning + records(bad, 512),
		"after empty record": "\x16\x03\x01\x00\x00" + records(bad, 512),
		"odd record version": "\x16\x00\x00" + prefixed(2, bad),
		"second hello":       records(good, 512) + changeCipher + earlyData + records(bad, 512),
		"in the same record": records(good+bad, 512),
	}
}

func TestAHelloForAnAllowedNameOrNonePasses(t *testing.T) { expect(t, passes, goodTLS()) }

func TestAForbiddenServerNameNeverPassesWhole(t *testing.T) {
	expect(t, forbidden, forbiddenTLS())
	for name, text := range forbiddenTLS() {
		if strings.Contains(string(newRun().send(text, 1).passed), "b.test") {
			t.Errorf("%s: the name passed", name)
		}
	}
}

func TestAMalformedHelloIsRefused(t *testing.T) {
	expect(t, refused, map[string]string{
		"huge":           records("\x01\xff\xff\xffx", 512),
		"short":          records("\x01\x00\x00\x02\x03\x03", 512),
		"trailing bytes": records("\x01"+prefixed(3, helloStart()+"\x00\x00"+serverName("b.test")), 512),
		"long extension": records(clientHello("\x00\x00\x00\x09x"), 512),
		"bad name list":  records(clientHello("\x00\x00"+prefixed(2, "\x00\x09b.test")), 512),
		"interrupted":    records(clientHello()[:9], 512) + badGet,
	})
}

func TestASecondHelloIsCheckedOnlyAfterARetryRequest(t *testing.T) {
	first := records(clientHello(serverName("a.test")), 512)
	for name, c := range map[string]struct {
		answer []byte
		second string
		want   outcome
	}{
		"retry, same name":  {serverHello(retryRandom), "a.test", passes},
		"retry, other name": {append([]byte(warning), serverHello(retryRandom)...), "b.test", forbidden},
		// This is ciphertext that happens to look like a hello.
		"no retry": {serverHello(strings.Repeat("s", 32)), "b.test", passes},
	} {
		r := newRun().send(first, 1)
		for _, b := range c.answer {
			r.Server([]byte{b})
		}
		r.send(changeCipher+records(clientHello(serverName(c.second)), 512)+earlyData, 1)
		if r.outcome() != c.want || c.want == passes && r.ClientUnseen() != Unlimited {
			t.Errorf("%s: it %s, and %d bytes may be skipped", name, r.outcome(), r.ClientUnseen())
		}
	}
}

// replay is a connection from which a recorded stream is read.
type replay struct {
	net.Conn
	io.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.Reader.Read(p) }
func (replay) Write(p []byte) (int, error)  { return len(p), nil }

// FuzzCryptoTLSFindsNoNameThatWasNotChecked compares the watcher with a real server's parser.
func FuzzCryptoTLSFindsNoNameThatWasNotChecked(f *testing.F) {
	nameIn := func(stream string) (name string) {
		config := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = hello.ServerName
			return nil, errors.New("that is all")
		}}
		_ = tls.Server(replay{Reader: strings.NewReader(stream)}, config).Handshake() //nolint:noctx // it cannot block
		return name
	}
	if got := nameIn(forbiddenTLS()["after a warning"]); got != "b.test" {
		f.Fatalf("unwatched, the server read %q", got)
	}
	for _, cases := range []map[string]string{goodTLS(), forbiddenTLS()} {
		for _, text := range cases {
			if len(text) < 4096 {
				f.Add(text)
			}
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		if name := nameIn(string(newRun().send(text, 1).passed)); name != "" && name != "a.test" {
			t.Fatalf("a hello for %q passed", name)
		}
	})
}
