package network

import (
	"testing"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func TestASuggestionIsASpecFile(t *testing.T) {
	for _, network := range []*cordonv1.Network{
		{},
		{Allow: []string{"*.a.test", "[2001:db8::7]:443", "no"}, AllowPrivate: []string{"fd00::/8"}},
	} {
		spec, err := specfile.Parse([]byte(suggestedSpec(network)), "/")
		if err != nil || !proto.Equal(spec.GetNetwork(), network) {
			t.Errorf("%v reads back as %v, %v", network, spec, err)
		}
	}
}

func TestForwardListensOnLoopbackUnlessToldOtherwise(t *testing.T) {
	for text, want := range map[string]string{
		"8080:3000": "127.0.0.1:8080", "0:3000": "127.0.0.1:0", "0.0.0.0:80:3000": "0.0.0.0:80", "[::1]:80:3000": "[::1]:80",
		"3000": "", ":80:3000": "", ":3000": "", "80:0": "", "http:3000": "", "70000:3000": "",
	} {
		address, port, err := parseForward(text)
		if (err != nil) != (want == "") || err == nil && (address != want || port != 3000) {
			t.Errorf("%q: got %q, %d, %v", text, address, port, err)
		}
	}
}
