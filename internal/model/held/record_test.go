package held

import "testing"

func TestRecordIsReadAsItWasStored(t *testing.T) {
	const origin = "7 100644 3 1.000000002"
	tracked := Record{Origin: origin, HasSecrets: true, Tracking: Tracking{CheckedOut: true, Entry: "100644 ab", Host: Nothing}}
	for text, want := range map[string]Record{
		"":                              {Origin: Nothing},
		"secrets " + origin:             {Origin: origin, HasSecrets: true},
		Record{Origin: origin}.String(): {Origin: origin},
		tracked.String():                tracked,
	} {
		if got := ParseRecord(text); got != want {
			t.Errorf("%q is read as %+v, want %+v", text, got, want)
		}
	}
}
