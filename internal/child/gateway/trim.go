package gateway

import (
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"
)

// trimAfter is how long a gateway must go without a lookup or the end of a flow
// before it gives its spare memory back.
const trimAfter = 2 * time.Second

// worthTrimming is the smallest heap that is worth a collection. The collector's own
// tables take over a megabyte from its first run on.
const worthTrimming = 5 << 19

// A trimmer shrinks a gateway that has fallen idle. The runtime would sit on
// megabytes of garbage, and most sandboxes are idle most of the time.
type trimmer struct {
	active, armed atomic.Bool
}

// touch records activity, and starts the idle timer unless it is running.
func (t *trimmer) touch() {
	if t.active.Store(true); !t.armed.Swap(true) {
		t.active.Store(false)
		time.AfterFunc(trimAfter, t.check)
	}
}

func (t *trimmer) check() {
	if t.active.Swap(false) {
		time.AfterFunc(trimAfter, t.check)
		return
	}
	t.armed.Store(false)
	var memory runtime.MemStats
	if runtime.ReadMemStats(&memory); memory.HeapSys-memory.HeapReleased < worthTrimming {
		return
	}
	debug.FreeOSMemory()
	debug.FreeOSMemory() // a sync.Pool lets go only at the second collection
}
