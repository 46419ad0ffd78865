package broker

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/route"
)

const testPlaceholder = "placeholder-0123456789"

func FuzzASwapMakesNoSpellingThatIsNotMasked(f *testing.F) {
	f.Add("Authorization", "Bearer "+testPlaceholder)
	f.Add("Authorization", "basic  "+base64.StdEncoding.EncodeToString([]byte("u:"+testPlaceholder)))
	f.Add("Referer", testPlaceholder)
	f.Fuzz(func(t *testing.T, name, value string) {
		e := &endpoint{Route: route.Route{Placeholder: testPlaceholder}}
		h := http.Header{name: {value}}
		found := e.placeholderIn(h, false) != ""
		secrets := newSecrets([]string{testSecret}).with(swap{e, testPlaceholder, testSecret}.apply(h))
		if changed := h[name][0] != value; changed != found {
			t.Fatalf("%s: %q: found %v, changed %v", name, value, found, changed)
		}
		secrets.maskHeader(h)
		if decoded, _ := basicLogin(name, h[name][0]); found && strings.Contains(decoded+h[name][0], testSecret) {
			t.Fatalf("%q is echoed as %q", value, h[name][0])
		}
	})
}

func FuzzGRPCBoundariesAreFoundHoweverTheBytesArrive(f *testing.F) {
	f.Add([]byte("a,,bcd"), uint8(3))
	f.Fuzz(func(t *testing.T, messages []byte, step uint8) {
		var stream []byte
		ends := map[int]bool{}
		for message := range bytes.SplitSeq(messages, []byte(",")) {
			stream = append(binary.BigEndian.AppendUint32(append(stream, 0), uint32(len(message))), message...)
			ends[len(stream)] = true
		}
		var framing grpcFraming
		for at := 0; at < len(stream); {
			end := min(at+int(step)+1, len(stream))
			if framing.endsMessage(stream[at:end]) != ends[end] {
				t.Fatalf("at %d of %q", end, stream)
			}
			at = end
		}
	})
}

func FuzzATokenReplyKeepsNoTokenThatWasReadFromIt(f *testing.F) {
	f.Add([]byte(`{"access_token":"a","refresh_token":"r","user":[{"access_token":"n"}],"expires_in":1e3}`))
	f.Add([]byte("access_token=a&access_token=b&refresh_token=r"))
	f.Fuzz(func(t *testing.T, body []byte) {
		reply, ok := parseFields(body)
		if !ok || reply.text("access_token") == "" {
			return
		}
		tokenTransport{endpoint: &endpoint{Route: route.Route{Placeholder: "P", Login: &login.Login{RefreshPlaceholder: "R"}}}}.hideTokens(reply.values)
		again, ok := parseFields(reply.encode())
		if refresh := again.text("refresh_token"); !ok || again.text("access_token") != "P" || refresh != "" && refresh != "R" {
			t.Fatalf("%q became %q", body, reply.encode())
		}
	})
}
