package cli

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
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/internal/cli/specfile"
)

// escape makes text safe for a terminal: control characters, marks that reorder
// text, and bytes that are not UTF-8 are spelt out.
func escape(text string) string {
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

// shellQuote makes word safe to paste into a shell.
func shellQuote(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// enumName returns a value's short name, or its number if it is newer than supctl.
func enumName(e protoreflect.Enum) string {
	if value := e.Descriptor().Values().ByNumber(e.Number()); value != nil {
		return specfile.ShortName(value)
	}
	return strconv.Itoa(int(e.Number()))
}

func signalName(signal syscall.Signal) string {
	if name := unix.SignalName(signal); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", int(signal))
}

// destination writes a host, port and protocol as a rule would.
func destination(host string, port uint32, protocol string) string {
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

// age says how long ago t was, in its largest whole unit.
func age(t *timestamppb.Timestamp) string {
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

func localTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Local().Format(time.RFC3339)
}

func labelList(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, ",")
}

func plural(n uint64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// choose is a conditional expression for two words.
func choose(cond bool, yes, no string) string {
	if cond {
		return yes
	}
	return no
}
