package changes

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// A running sandbox can change a file between the user's diff and their apply. So
// each diff stores a sum for each flagged change (see flagsOf) that it shows, and apply checks the sums.

func (d *difference) fingerprint() [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q %o %s", d.path, d.new.Mode, d.new.Sum))
}

func (h *helper) needsReview(d *difference) bool {
	return d.skipped == "" && !d.new.isDir() && len(h.flagsOf(d.path, d.new)) > 0
}

// noteShown stores the sums of the flagged changes, in place of the last diff's. If that
// fails, an apply asks for another diff.
func (h *helper) noteShown(shown []*difference) {
	if h.base.ended || h.shown.Truncate(0) != nil {
		return
	}
	out := bufio.NewWriter(h.shown)
	for _, d := range shown {
		if h.needsReview(d) {
			sum := d.fingerprint()
			_, _ = out.Write(sum[:])
		}
	}
	_ = out.Flush()
}

// checkShown fails if a flagged change is not as the last diff showed it.
func (h *helper) checkShown(todo []*difference) error {
	stored, err := io.ReadAll(h.shown)
	if err != nil {
		return err
	}
	shown := map[string]bool{}
	for sum := range slices.Chunk(stored, sha256.Size) {
		shown[string(sum)] = true
	}
	var unseen []string
	for _, d := range todo {
		if sum := d.fingerprint(); h.needsReview(d) && !shown[string(sum[:])] {
			unseen = append(unseen, fmt.Sprintf("%q", d.path))
		}
	}
	if len(unseen) == 0 {
		return nil
	}
	if more := len(unseen) - maxNamed; more > 0 {
		unseen = append(unseen[:maxNamed], fmt.Sprintf("and %d more", more))
	}
	return errdefs.New(errdefs.Conflict, "", "nothing was written, since the sandbox is running, and the last diff did not show these flagged files as they are now: %s; "+
		"review them with `supctl diff`, and apply again", strings.Join(unseen, ", "))
}
