package quota

import (
	"sync"
	"time"
)

// Turns lets as many jobs run at once as it has capacity.
type Turns chan struct{}

// Take waits for a turn, which ends at done, or after longest.
func (t Turns) Take(longest time.Duration) (done func()) {
	t <- struct{}{}
	free := sync.OnceFunc(func() { <-t })
	stalled := time.AfterFunc(longest, free)
	return func() {
		stalled.Stop()
		free()
	}
}
