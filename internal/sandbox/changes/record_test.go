package changes

import (
	"reflect"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/changesmsg"
)

func TestRecordOfVersion1StaysReadable(t *testing.T) {
	record, err := readRecord("testdata/0123456789abcdef")
	if err != nil {
		t.Fatal(err)
	}
	want := Record{
		Version: 1, ID: "0123456789abcdef", Name: "dev", OwnerUID: 1000, UID: 1000, GID: 100, Workspace: "/home/ada/app",
		Directory: changesmsg.Directory{Inode: 4242, Birth: 1700000000123456789}, Created: time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC),
	}
	if !reflect.DeepEqual(record, want) {
		t.Errorf("read %+v, want %+v", record, want)
	}
}
