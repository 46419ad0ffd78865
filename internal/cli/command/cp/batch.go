package cp

import (
	"context"
	"iter"
	"slices"

	"github.com/cordon/cordon/client"
)

// loaded is an entry with its whole content, if it is a regular file.
type loaded struct {
	entry
	content []byte
}

// goesAlone reports whether e needs more than a batch can do.
func (e entry) goesAlone() bool {
	return e.size > client.MaxBatchBytes || e.sparse || e.mode.IsDir() && e.mode&ownerAll != ownerAll
}

// batches cuts entries into runs that each fit in one call, or have one entry.
func batches(entries []entry) iter.Seq[[]entry] {
	return func(yield func([]entry) bool) {
		for len(entries) > 0 {
			n, size := 1, entries[0].size
			for ; !entries[0].goesAlone() && n < min(len(entries), client.MaxBatchFiles); n++ {
				if size += entries[n].size; entries[n].goesAlone() || size > client.MaxBatchBytes {
					break
				}
			}
			if !yield(entries[:n]) {
				return
			}
			entries = entries[n:]
		}
	}
}

// copyBatch copies what it can with one call, and returns the rest, in order. It reports
// no error: copying those entries one by one does.
func (c *copier) copyBatch(ctx context.Context, from source, to target, entries []entry) (rest []entry) {
	if entries[0].goesAlone() {
		return entries
	}
	c.progress.current.Store(&entries[0].name)
	batch, copied := make([]loaded, len(entries)), map[string]bool{}
	for i, e := range entries {
		batch[i].entry = e
	}
	if batch = from.readAll(ctx, batch); len(batch) == 0 {
		return entries
	}
	for _, e := range to.writeAll(ctx, batch) {
		if copied[e.name] = true; !e.mode.IsDir() {
			c.progress.files.Add(1)
			c.progress.bytes.Add(uint64(len(e.content)))
		}
	}
	return slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return copied[e.name] })
}
