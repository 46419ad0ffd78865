package journal

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
)

func FuzzAnyPathComesBackAsItWasWritten(f *testing.F) {
	f.Add("a b", uint64(1), int64(2))
	f.Add("\"\t\n\xff\nf\n", ^uint64(0), int64(-1))
	f.Fuzz(func(t *testing.T, path string, inode uint64, time int64) {
		version := Version{inode, 0o100644, 1, time}
		want := []Record{{Kind: Guarded}, {Call, []Change{{path, version, Version{}}, {path + "2", Version{}, version}}}}
		var got []Record
		// The last line has been cut short.
		text := append(want[1].Append(want[0].Append([]byte(Header))), "c\t\"half"...)
		if err := Read(bytes.NewReader(text), func(r Record) { got = append(got, r) }); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, %v; want %v", got, err, want)
		}
	})
}

func TestAJournalThatLacksChangesIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"": "no journal", "g\n": "no journal", Header: "no journal", "cordon-journal 2\ng\n": "no journal",
		Header + "g\nf\n": "full", Header + "g\nc\t\"a\" 1\n": "damaged",
	} {
		if err := Read(strings.NewReader(text), func(Record) {}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
