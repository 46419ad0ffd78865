package config

import (
	"math"
	"time"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// Images bounds images, and sandboxes whose commands are root. docs/images.md describes each key.
type Images struct {
	MaxSize          Size          `yaml:"max_size"`
	MaxEntries       uint64        `yaml:"max_entries"`
	MaxSizePerCaller Size          `yaml:"max_size_per_caller"`
	PullTimeout      time.Duration `yaml:"pull_timeout"`
	// Each of RootSandboxes takes a block of ids, from FirstID on.
	RootSandboxes uint32 `yaml:"root_sandboxes"`
	FirstID       uint32 `yaml:"first_id"`
}

// defaultImages returns the defaults, whose ids lie above those that systemd, shadow
// and SSSD hand out.
func defaultImages() Images {
	return Images{MaxSize: 16 << 30, MaxEntries: 1 << 20, MaxSizePerCaller: 64 << 30, PullTimeout: time.Hour, RootSandboxes: 2048, FirstID: 0x78000000}
}

func (i Images) lastID() int { return int(i.FirstID) + int(i.RootSandboxes)*account.BlockSize - 1 }

// Reserves reports whether id is in one of the blocks.
func (i Images) Reserves(id int) bool { return int(i.FirstID) <= id && id <= i.lastID() }

func (i Images) check(problems *errdefs.Problems) {
	if i.MaxSize == 0 || i.MaxEntries == 0 || i.MaxSizePerCaller == 0 || i.PullTimeout <= 0 {
		problems.Addf("images", "max_size, max_entries, max_size_per_caller and pull_timeout must be more than 0")
	}
	// Aligned blocks cannot overlap those handed out before a reload.
	if i.FirstID == 0 || i.FirstID%account.BlockSize != 0 || i.lastID() > math.MaxInt32 {
		problems.Addf("images", "first_id must be a positive multiple of %d, with that many ids for each of root_sandboxes below 2^31", account.BlockSize)
	}
}
