package config

import (
	"strings"
	"testing"
)

func TestImageLimitsAndIDsThatCannotWorkAreRefused(t *testing.T) {
	for _, keys := range []string{"max_size: 0", "pull_timeout: 0s", "first_id: 0", "first_id: 100000", "root_sandboxes: 2049"} {
		if _, err := Parse([]byte("images: {" + keys + "}")); err == nil || !strings.Contains(err.Error(), "images") {
			t.Errorf("%s: %v", keys, err)
		}
	}
	c, err := Parse([]byte("images: {first_id: 131072, root_sandboxes: 2}"))
	if err != nil {
		t.Fatal(err)
	}
	for id, want := range map[int]bool{131071: false, 131072: true, 262143: true, 262144: false} {
		if c.Images.Reserves(id) != want {
			t.Errorf("Reserves(%d) is not %v", id, want)
		}
	}
}
