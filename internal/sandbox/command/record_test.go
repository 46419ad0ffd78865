package command

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

func TestACommandKeptInTheFirstFormatStillReads(t *testing.T) {
	const sample = `{
		"number": 7, "argv": ["c2g="], "detached": true, "terminal": true, "request_id": "r", "fingerprint": "AQ==",
		"started": "2026-01-02T03:04:05Z", "began": 11, "timeout": 12, "leaf": 13, "hits_before": 14, "refused_before": {"1": 2},
		"pid": 15, "stdin_end": 0, "followers": 1, "drained": true, "dropped": true,
		"result": {"outcome": 2, "exit_code": 137, "signal": 9, "message": "m", "wall_time": 16, "usage": {
			"UserCPU": 1, "SystemCPU": 2, "PeakMemoryBytes": 3, "MemoryBytes": 4, "Pids": 5, "OOMKills": 6, "PidLimitHits": 7}},
		"streams": {"slot": 0, "head": 17, "terminal": true, "lengths": [1, 2, 3]}, "last_id": 8}`
	want := saved{
		origin: origin{
			Number: 7, Argv: [][]byte{[]byte("sh")}, Detached: true, Terminal: true, RequestID: "r", Fingerprint: []byte{1},
			Started: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Began: 11, Timeout: 12, Handle: backend.Handle{Group: 13, PidLimitHits: 14}, RefusedBefore: events.Mark{1: 2},
		},
		progress: progress{PID: 15, StdinEnd: new(uint64), Followers: 1, Drained: true, Dropped: true, Result: &Result{
			Outcome: Signaled, ExitCode: 137, Signal: 9, Message: "m", WallTime: 16,
			Usage: backend.Usage{Usage: cgroup.Usage{UserCPU: 1, SystemCPU: 2, PeakMemoryBytes: 3, MemoryBytes: 4, Pids: 5, OOMKills: 6}, PidLimitHits: 7},
		}},
		Streams: stdio.Kept{Slot: new(0), Head: 17, Terminal: true, Lengths: [3]uint64{1, 2, 3}}, LastID: 8,
	}
	var got saved
	if err := json.Unmarshal([]byte(sample), &got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v: %v", got, err)
	}
}
