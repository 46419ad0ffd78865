package native

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"
)

// A renamed field would be dropped in silence. The sample is never to be changed.
func TestInstanceOfVersion1StillReads(t *testing.T) {
	var bucket struct{ Parts json.RawMessage }
	text, err := os.ReadFile("../../sandbox/testdata/bucket-1.json")
	if err == nil {
		err = json.Unmarshal(text, &bucket)
	}
	var got struct {
		saved
		// These are the sandbox's own.
		Cookie, Notices, Image any
		StandIns               any `json:"stand_ins"`
	}
	if err == nil {
		decoder := json.NewDecoder(bytes.NewReader(bucket.Parts))
		decoder.DisallowUnknownFields()
		err = decoder.Decode(&got)
	}
	if err != nil || got.Root.Account.UID != 41001 || len(got.Mounts) == 0 || got.FirstID == 0 || got.UserNamespace.UIDMap == "" {
		t.Errorf("got %+v: %v", got, err)
	}
}
