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
