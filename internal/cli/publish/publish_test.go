package publish

import "testing"

func TestAPortListensOnLoopbackUnlessToldOtherwise(t *testing.T) {
	for text, want := range map[string]string{
		"8080:3000": "127.0.0.1:8080", "0:3000": "127.0.0.1:0", "0.0.0.0:80:3000": "0.0.0.0:80", "[::1]:80:3000": "[::1]:80",
		"3000": "127.0.0.1:3000", "0": "", ":80:3000": "", ":3000": "", "80:0": "", "http:3000": "", "70000:3000": "",
	} {
		address, port, err := Parse(text)
		if (err != nil) != (want == "") || err == nil && (address != want || port != 3000) {
			t.Errorf("%q: got %q, %d, %v", text, address, port, err)
		}
	}
}
