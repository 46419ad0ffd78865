package node

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"
)

// keptSamples, at one for each round of Run, make an hour.
const keptSamples = 360

// Sample is what a sandbox was using at one time.
type Sample struct {
	Time time.Time
	// CPUPercent is of all its processors, since the sample before.
	CPUPercent                             float64
	Memory, PageCache, DiskUsed, DiskTotal uint64

	cpu time.Duration
}

// history is a sandbox's samples, oldest first.
type history struct {
	mu      sync.Mutex
	samples []Sample
}

// Usage returns a sandbox's samples, with one from now unless it is stopped.
func (s *Sandbox) Usage(ctx context.Context) ([]Sample, error) {
	var fresh []Sample
	if !s.stopped() {
		sample, err := s.sample(ctx)
		if err != nil {
			return nil, err
		}
		fresh = append(fresh, sample)
	}
	s.entry.history.mu.Lock()
	defer s.entry.history.mu.Unlock()
	return slices.Concat(s.entry.history.samples, fresh), nil
}

func (s *Sandbox) sample(ctx context.Context) (Sample, error) {
	h := &s.entry.history
	before := Sample{Time: s.Info.GetCreateTime().AsTime()}
	h.mu.Lock()
	if len(h.samples) > 0 {
		before = h.samples[len(h.samples)-1]
	}
	h.mu.Unlock()
	usage, err := s.Box.Usage(ctx)
	if err != nil {
		return Sample{}, err
	}
	sample := Sample{
		Time: time.Now(), cpu: usage.GetUserCpu().AsDuration() + usage.GetSystemCpu().AsDuration(),
		Memory: usage.GetMemoryBytes(), PageCache: usage.GetPageCacheBytes(), DiskUsed: usage.GetDiskUsedBytes(), DiskTotal: usage.GetDiskTotalBytes(),
	}
	// The count begins again when a stopped sandbox starts.
	if used, elapsed := sample.cpu-before.cpu, sample.Time.Sub(before.Time); used > 0 && elapsed > 0 {
		sample.CPUPercent = min(100, math.Round(1e4*used.Seconds()/elapsed.Seconds()/s.Info.GetSpec().GetLimits().GetCpus())/100)
	}
	return sample, nil
}

func (s *Sandbox) keepSample(ctx context.Context) {
	sample, err := s.sample(ctx)
	if err != nil {
		return // It has stopped running since it was listed.
	}
	h := &s.entry.history
	h.mu.Lock()
	defer h.mu.Unlock()
	h.samples = append(h.samples[max(0, len(h.samples)+1-keptSamples):], sample)
}
