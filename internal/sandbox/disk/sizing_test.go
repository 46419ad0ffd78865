package disk

import "testing"

func TestChooseSizesAndWithholds(t *testing.T) {
	const m, g = 1 << 20, 1 << 30
	for name, c := range map[string]struct {
		Sizing
		size, withheld int64
		refused        bool
	}{
		"new, with plenty of room":   {Sizing: Sizing{Left: 64 * g}, size: 4 * g},
		"new, with less":             {Sizing: Sizing{Left: 8 * g}, size: g},
		"new, with little":           {Sizing: Sizing{Left: 64 * m}, size: 32 * m},
		"new, with none":             {Sizing: Sizing{Left: 10 * m}, refused: true},
		"new, with a size":           {Sizing: Sizing{Left: g, Asked: g}, size: g},
		"new, with too large a size": {Sizing: Sizing{Left: g, Asked: 2 * g}, size: 2 * g, refused: true},
		"half empty":                 {Sizing: Sizing{Size: 4 * g, Held: 2 * g, Free: 2 * g, Usable: 2 * g, Left: 60 * g}, size: 4 * g},
		"filling":                    {Sizing: Sizing{Size: 4 * g, Held: 3 * g, Free: g, Usable: g, Left: 60 * g}, size: 7 * g},
		"out of inodes":              {Sizing: Sizing{Size: 4 * g, Held: g, Free: 3 * g, Left: 60 * g}, size: 8 * g},
		"near the ceiling":           {Sizing: Sizing{Size: 15 * g, Held: 15 * g, Left: 40 * g}, size: 16 * g},
		"full, and fixed":            {Sizing: Sizing{Size: g, Held: g, Left: 60 * g, Fixed: true}, size: g},
		"full, with no room left":    {Sizing: Sizing{Size: g, Held: g}, size: g},
		"empty, on a host that fell": {Sizing: Sizing{Size: 4 * g, Free: 3900 * m, Usable: 3900 * m, Left: 2 * g}, size: 4 * g, withheld: 3584 * m},
		"ext4's reserve stays free":  {Sizing: Sizing{Size: 4 * g, Free: 3900 * m, Usable: 3900 * m, Left: 300 * m}, size: 4 * g, withheld: 3876 * m},
		"no room for its inodes":     {Sizing: Sizing{Size: 4 * g, Free: 3900 * m, Usable: 3900 * m, Left: 96 * m}, size: 4 * g, withheld: 4000 * m, refused: true},
	} {
		if size, withheld, ok := c.Choose(); size != c.size || withheld != c.withheld || ok == c.refused {
			t.Errorf("%s: got %d MiB, %d MiB withheld, %v", name, size/m, withheld/m, ok)
		}
	}
}
