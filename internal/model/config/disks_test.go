package config

import (
	"strings"
	"testing"
)

func TestDiskSizesAreChecked(t *testing.T) {
	for text, want := range map[string]string{
		"{size: 8MiB, max_size_per_caller: 2TiB}": "",
		"{enabled: false}":                        "",
		"{size: 1MiB}":                            "disks.size",
		"{size: 2TiB}":                            "disks.size",
		"{size: 2GiB, max_size_per_caller: 1GiB}": "at least disks.size",
		"{enabled: false, size: 1GiB}":            "no effect",
	} {
		if _, err := Parse([]byte("disks: " + text)); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", text, err, want)
		}
	}
}
