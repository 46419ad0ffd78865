// Package output formats what supctl prints: tables, JSON, and the words for sizes, times
// and hosts. Some of that text comes from workloads, so control characters are escaped. It
// runs with the user's rights, and only writes to the writer that it is given.
package output

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/internal/cli/specfile"
)

// Escape makes text safe for a terminal: control characters, marks that reorder
// text, and bytes that are not UTF-8 are spelt out.
func Escape(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, n := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(text[:n])
		} else {
			quoted := strconv.Quote(text[:n])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[n:]
	}
	return b.String()
}

// ShellQuote makes word safe to paste into a shell.
func ShellQuote(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// EnumName returns a value's short name, or its number if it is newer than supctl.
func EnumName(e protoreflect.Enum) string {
	if value := e.Descriptor().Values().ByNumber(e.Number()); value != nil {
		return specfile.ShortName(value)
	}
	return strconv.Itoa(int(e.Number()))
}

// SignalName returns a name such as SIGTERM, or the number of a signal that has none.
func SignalName(signal syscall.Signal) string {
	if name := unix.SignalName(signal); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", int(signal))
}

// Destination formats a host, port and protocol in the syntax of a network rule.
func Destination(host string, port uint32, protocol string) string {
	if port != 0 {
		if strings.Contains(host, ":") {
			host = "[" + host + "]"
		}
		host += fmt.Sprintf(":%d", port)
	}
	if protocol == "udp" {
		host += "/udp"
	}
	return host
}

// Age says how long ago t was, in its largest whole unit.
func Age(t *timestamppb.Timestamp) string {
	switch d := max(time.Since(t.AsTime()), 0); {
	case d < 2*time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	default:
		return fmt.Sprintf("%dd", d/(24*time.Hour))
	}
}

// LocalTime formats t in the user's time zone, or returns "" for nil.
func LocalTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Local().Format(time.RFC3339)
}

// LabelList formats labels as K=V pairs, sorted and separated by commas.
func LabelList(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, ",")
}

// Plural returns a count and its noun, as in "1 file" or "2 files".
func Plural(n uint64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Choose returns yes if cond is true, and otherwise no.
func Choose(cond bool, yes, no string) string {
	if cond {
		return yes
	}
	return no
}

// AppendNew appends the items that are neither empty nor in the list already.
func AppendNew(list []string, items ...string) []string {
	for _, item := range items {
		if item != "" && !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// Map returns what describe makes of each item.
func Map[T any](items []T, describe func(T) string) []string {
	lines := make([]string, len(items))
	for i, item := range items {
		lines[i] = describe(item)
	}
	return lines
}

// Durationf formats a limit on time, or returns "" if the limit is not set.
func Durationf(format string, d *durationpb.Duration) string {
	return Choose(d.AsDuration() == 0, "", fmt.Sprintf(format, d.AsDuration()))
}

// Sizef formats a limit on bytes, or returns "" if the limit is not set.
func Sizef(format string, size uint64) string {
	return Choose(size == 0, "", fmt.Sprintf(format, specfile.FormatSize(size)))
}
