package disk

import "testing"

func TestRoomIsSharedAsDocumented(t *testing.T) {
	const mib, gib = 1 << 20, 1 << 30
	for name, c := range map[string]struct {
		space
		Limits
		size int64
		join bool
	}{
		"a first disk":             {space: space{free: 40 * gib}, size: 10 * gib},
		"a large host":             {space: space{free: 4000 * gib}, size: 16 * gib},
		"tmpfs":                    {space: space{free: 12 * gib, inMemory: true}, size: 512 * mib},
		"a second":                 {space: space{free: 30 * gib, held: 10 * gib, emptiest: 9 * gib}, size: 5 * gib},
		"a third would be small":   {space: space{free: 25 * gib, held: 15 * gib, emptiest: 9 * gib}, join: true},
		"the others are full":      {space: space{free: 25 * gib, held: 15 * gib}, size: 2560 * mib},
		"the caller has its half":  {space: space{free: 20 * gib, held: 20 * gib}},
		"the host is nearly full":  {space: space{free: 12 * mib}},
		"the operator's size":      {space: space{free: 400 * gib}, Limits: Limits{Size: 50 * gib}, size: 50 * gib},
		"the operator's total":     {space: space{free: 400 * gib, held: gib}, Limits: Limits{Size: gib, Total: gib}},
		"more than the host has":   {space: space{free: 8 * gib}, Limits: Limits{Size: 50 * gib, Total: 50 * gib}, size: 7 * gib},
		"a total that was lowered": {space: space{free: 400 * gib, held: 9 * gib, emptiest: gib}, Limits: Limits{Total: gib}, join: true},
	} {
		if size, join := c.choose(c.Limits); size != c.size || join != c.join {
			t.Errorf("%s: size %d, join %v; want %d, %v", name, size, join, c.size, c.join)
		}
	}
}
