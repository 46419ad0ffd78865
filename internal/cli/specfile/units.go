package specfile

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// ParseSize reads a number of bytes with an optional unit, in any case. KB, MB,
// GB and TB are powers of 1000; KiB, Ki and K (as in Docker and systemd) and
// their like are powers of 1024. A comma is refused, since 1,500 means
// different numbers in different countries.
func ParseSize(text string) (uint64, error) {
	trimmed := strings.TrimSpace(text)
	unit := strings.TrimLeft(trimmed, "0123456789.")
	number := strings.TrimSuffix(trimmed, unit)
	if strings.HasPrefix(unit, "-") {
		return 0, fmt.Errorf("a size cannot be negative: %q", text)
	}
	scale, known := unitSize(strings.ToLower(strings.TrimSpace(unit)))
	if n, err := strconv.ParseUint(number, 10, 64); err == nil && known && n <= math.MaxInt64/scale {
		return n * scale, nil
	}
	f, err := strconv.ParseFloat(number, 64)
	switch size := f * float64(scale); {
	case err == nil && size >= math.MaxInt64:
		return 0, fmt.Errorf("the size %q is too large", text)
	case err != nil || !known || scale == 1:
		return 0, fmt.Errorf("want a size such as 512MiB, 512MB or 1.5GiB, not %q", text)
	default:
		// Rounding down could give 0, which means no limit.
		return uint64(math.Ceil(size)), nil
	}
}

func unitSize(unit string) (size uint64, known bool) {
	if unit == "" || unit == "b" {
		return 1, true
	}
	power := strings.IndexByte("kmgt", unit[0]) + 1
	switch rest := unit[1:]; {
	case power > 0 && rest == "b":
		return uint64(math.Pow10(3 * power)), true
	case power > 0 && (rest == "" || rest == "i" || rest == "ib"):
		return 1 << (10 * power), true
	default:
		return 0, false
	}
}

// FormatSize writes a size for people, to one decimal, as ParseSize reads it.
func FormatSize(size uint64) string {
	value, units := float64(size), []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for value >= 1024 && len(units) > 1 {
		value, units = value/1024, units[1:]
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + units[0]
}

// ParseDuration reads a duration such as "90s" or "1h30m" that is not negative.
func ParseDuration(text string) (time.Duration, error) {
	duration, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	switch {
	case err != nil:
		return 0, fmt.Errorf("want a duration with a unit, such as 30s, 10m or 1h30m, not %q", text)
	case duration < 0:
		return 0, fmt.Errorf("a duration cannot be negative: %q", text)
	default:
		return duration, nil
	}
}

// ParseTime reads a time in RFC 3339, or a duration from now.
func ParseTime(text string) (time.Time, error) {
	if at, err := time.Parse(time.RFC3339, text); err == nil {
		return at, nil
	}
	duration, err := ParseDuration(text)
	if err != nil {
		return time.Time{}, fmt.Errorf("want a time such as 2030-01-31T18:00:00Z, or a duration from now such as 10m, not %q", text)
	}
	return time.Now().Add(duration), nil
}
