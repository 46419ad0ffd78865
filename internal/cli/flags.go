package cli

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/specfile"
)

// flagFunc is a flag that hands each of its values, whole, to a function. An
// empty value is refused: it is nearly always an unset shell variable.
type flagFunc func(string) error

func (f flagFunc) Set(value string) error {
	if value == "" {
		return errors.New("the value is empty")
	}
	return f(value)
}

func (flagFunc) String() string { return "" }
func (flagFunc) Type() string   { return "value" }

func setString(into *string) flagFunc {
	return func(value string) error {
		*into = value
		return nil
	}
}

func appendString(into *[]string) flagFunc {
	return func(value string) error {
		*into = append(*into, value)
		return nil
	}
}

func setDuration(into *time.Duration) flagFunc {
	return func(value string) (err error) {
		*into, err = parseDuration(value)
		return err
	}
}

// parseDuration refuses zero, which the API would take for no limit.
func parseDuration(text string) (time.Duration, error) {
	duration, err := specfile.ParseDuration(text)
	if err == nil && duration == 0 {
		err = errors.New("must be more than 0; leave the flag out for the default")
	}
	return duration, err
}

// parseSize refuses zero, and a bare number below leastBare, which is more
// likely to have lost its unit than to be meant.
func parseSize(text string, leastBare uint64) (uint64, error) {
	size, err := specfile.ParseSize(text)
	_, notBare := strconv.ParseUint(text, 10, 64)
	switch {
	case err != nil:
		return 0, err
	case size == 0:
		return 0, errors.New("must be more than 0; leave the flag out for the default")
	case notBare == nil && size < leastBare:
		return 0, fmt.Errorf("that is only %d bytes; add a unit, as in %dMiB", size, size)
	default:
		return size, nil
	}
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("want a port from 1 to 65535, not %q", text)
	}
	return uint16(port), nil
}

// parseEnv reads K=V, or K for the value that supctl itself was given.
func parseEnv(text string) (key, value string, err error) {
	key, value, ok := strings.Cut(text, "=")
	if key == "" {
		return "", "", errors.New("want K=V or K")
	}
	if !ok {
		if value, ok = os.LookupEnv(key); !ok {
			return "", "", fmt.Errorf("%s is not set here; export it, or give a value as %[1]s=V", key)
		}
	}
	if !utf8.ValidString(key) || !utf8.ValidString(value) {
		return "", "", errors.New("the variable is not UTF-8")
	}
	return key, value, nil
}

func parseLabel(text string) (key, value string, err error) {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return "", "", errors.New("want K=V")
	}
	return key, value, nil
}

// parseSignal reads a number, or a name with or without SIG in any case.
func parseSignal(text string) (syscall.Signal, error) {
	if n, err := strconv.ParseUint(text, 10, 8); err == nil && n >= 1 && n <= 64 {
		return syscall.Signal(n), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("want a signal such as TERM, KILL or a number from 1 to 64, not %q", text)
}

// outputFlag adds -o, and returns whether JSON was chosen.
func outputFlag(cmd *cobra.Command) *bool {
	asJSON := new(bool)
	cmd.Flags().VarP(flagFunc(func(value string) error {
		if *asJSON = value == "json"; !*asJSON && value != "text" {
			return errors.New("want text or json")
		}
		return nil
	}), "output", "o", "the `FORMAT`: text or json (default: text)")
	return asJSON
}
