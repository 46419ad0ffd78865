package output

import (
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func TestJSONHasZeroCountersAndFixedSpacing(t *testing.T) {
	var out strings.Builder
	err := WriteJSONLine(&out, &cordonv1.HostCounters{Host: "a.test", TxBytes: 5})
	want := `{"host":"a.test","txBytes":"5","rxBytes":"0","txPackets":"0","rxPackets":"0","quotaUsedBytes":"0"}` + "\n"
	if err != nil || out.String() != want {
		t.Errorf("got %s, %v", out.String(), err)
	}
}
