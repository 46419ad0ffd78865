// Package eventstore keeps a sandbox's event log in the keeper. It needs no privilege.
package eventstore

import (
	"cmp"
	"strconv"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
)

// The tables of an event log's bucket.
var (
	eventRecords = keeper.Record[events.Event]{Name: "event/", Version: 1}
	tallyRecords = keeper.Record[events.SavedTally]{Name: "tally/", Version: 1}
)

// store implements events.Store on a bucket. It ignores errors from Save, which cannot fail for
// these records since they carry no descriptors.
type store struct{ bucket *keeper.Bucket }

// Restore loads into log the events that bucket holds, if any, and makes log save new ones there.
// After an error the log works, but lacks what could not be read.
func Restore(log *events.Log, bucket *keeper.Bucket) error {
	ring, ringErr := loadAll(eventRecords, bucket)
	tallies, talliesErr := loadAll(tallyRecords, bucket)
	log.Restore(store{bucket}, ring, tallies)
	return cmp.Or(ringErr, talliesErr)
}

func loadAll[T any](table keeper.Record[T], bucket *keeper.Bucket) (values []T, first error) {
	for _, key := range table.Keys(bucket) {
		if value, _, err := table.At(key).Load(bucket); err != nil {
			first = cmp.Or(first, err)
		} else {
			values = append(values, value)
		}
	}
	return values, first
}

func (s store) SaveEvent(slot uint64, e events.Event) {
	_ = eventRecords.At(strconv.FormatUint(slot, 10)).Save(s.bucket, e)
}

func (s store) SaveTally(t events.SavedTally) {
	_ = tallyRecords.At(strconv.FormatUint(t.Serial, 10)).Save(s.bucket, t)
}

func (s store) DeleteTally(serial uint64) {
	tallyRecords.At(strconv.FormatUint(serial, 10)).Delete(s.bucket)
}
