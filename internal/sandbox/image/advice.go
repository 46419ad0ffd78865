package image

import (
	"fmt"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// This file has every message of the package that advises on supctl's commands.

func errTooMany(field string, images uint64) error {
	return errdefs.New(errdefs.QuotaExceeded, field, "you have %d images, and may have no more; run `supctl images prune`", images)
}

func noRoom(quota uint64) string {
	return fmt.Sprintf("your images would take more than %d bytes; run `supctl images prune`, or ask the operator to raise images.max_size_per_caller", quota)
}
