package volume

import "testing"

func TestChooseSizesAndWithholds(t *testing.T) {
	const m, g = 1 << 20, 1 << 30
	for name, c := range map[string]struct {
		space
		size, withheld int64
		refused        bool
	}{
		"new, with plenty of room":   {space: space{left: 64 * g}, size: 4 * g},
		"new, with less":             {space: space{left: 8 * g}, size: g},
		"new, with little":           {space: space{left: 64 * m}, size: 32 * m},
		"new, with none":             {space: space{left: 10 * m}, refused: true},
		"new, with a size":           {space: space{left: g, asked: g}, size: g},
		"new, with too large a size": {space: space{left: g, asked: 2 * g}, size: 2 * g, refused: true},
		"half empty":                 {space: space{size: 4 * g, held: 2 * g, free: 2 * g, usable: 2 * g, left: 60 * g}, size: 4 * g},
		"filling":                    {space: space{size: 4 * g, held: 3 * g, free: g, usable: g, left: 60 * g}, size: 7 * g},
		"out of inodes":              {space: space{size: 4 * g, held: g, free: 3 * g, left: 60 * g}, size: 8 * g},
		"near the ceiling":           {space: space{size: 15 * g, held: 15 * g, left: 40 * g}, size: 16 * g},
		"full, and fixed":            {space: space{size: g, held: g, left: 60 * g, fixed: true}, size: g},
		"full, with no room left":    {space: space{size: g, held: g}, size: g},
		"empty, on a host that fell": {space: space{size: 4 * g, free: 3900 * m, usable: 3900 * m, left: 2 * g}, size: 4 * g, withheld: 3584 * m},
		"ext4's reserve stays free":  {space: space{size: 4 * g, free: 3900 * m, usable: 3900 * m, left: 300 * m}, size: 4 * g, withheld: 3876 * m},
		"no room for its inodes":     {space: space{size: 4 * g, free: 3900 * m, usable: 3900 * m, left: 96 * m}, size: 4 * g, withheld: 4000 * m, refused: true},
	} {
		if size, withheld, ok := c.choose(); size != c.size || withheld != c.withheld || ok == c.refused {
			t.Errorf("%s: got %d MiB, %d MiB withheld, %v", name, size/m, withheld/m, ok)
		}
	}
}
