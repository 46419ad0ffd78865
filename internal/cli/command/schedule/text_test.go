package schedule

import (
	"testing"
	"time"
	_ "time/tzdata"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func TestNextRunIsShownInTheSchedulesZone(t *testing.T) {
	s := &cordonv1.Schedule{Enabled: true, TimeZone: "Asia/Tokyo", NextTime: timestamppb.New(time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC))}
	if got := nextSlot(s); got != "2030-01-02T09:00:00+09:00" {
		t.Errorf("got %s", got)
	}
}
