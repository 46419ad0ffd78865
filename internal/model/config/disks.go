package config

import (
	"github.com/cordon/cordon/internal/model/errdefs"
)

// Disks bounds private git directories, change sets and volumes. docs/disks.md describes each key.
type Disks struct {
	Enabled bool `yaml:"enabled"`
	// A size of 0 follows from the state directory's free room.
	Size             Size `yaml:"size"`
	MaxSizePerCaller Size `yaml:"max_size_per_caller"`
}

// The bounds of a disk's size.
const (
	minDiskSize = 8 << 20
	maxDiskSize = 1 << 40
)

func (d Disks) check(problems *errdefs.Problems) {
	if d.Size != 0 && (d.Size < minDiskSize || d.Size > maxDiskSize) {
		problems.Addf("disks.size", "it must be from 8MiB to 1TiB")
	}
	if total := d.MaxSizePerCaller; total != 0 && (total < max(d.Size, minDiskSize) || total > 1<<50) {
		problems.Addf("disks.max_size_per_caller", "it must be from 8MiB to 1PiB, and at least disks.size")
	}
	if !d.Enabled && d.Size|d.MaxSizePerCaller != 0 {
		problems.Addf("disks", "the sizes have no effect with enabled: false")
	}
}
