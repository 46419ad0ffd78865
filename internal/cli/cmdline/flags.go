package cmdline

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/cordon/cordon/internal/cli/specfile"
)

// Func is a flag value that passes each occurrence, unsplit, to a function. An empty value
// is refused: it is nearly always an unset shell variable.
type Func func(string) error

// Set implements pflag.Value.
func (f Func) Set(value string) error {
	if value == "" {
		return errors.New("the value is empty")
	}
	return f(value)
}

func (Func) String() string { return "" }

// Type implements pflag.Value.
func (Func) Type() string { return "value" }

// SetString returns a flag value that stores its text.
func SetString(into *string) Func {
	return func(value string) error {
		*into = value
		return nil
	}
}

// AppendString returns a flag value that appends each occurrence to a list.
func AppendString(into *[]string) Func {
	return func(value string) error {
		*into = append(*into, value)
		return nil
	}
}

// SetDuration returns a flag value that stores a duration above zero.
func SetDuration(into *time.Duration) Func {
	return func(value string) (err error) {
		*into, err = ParseDuration(value)
		return err
	}
}

// ParseDuration reads a duration. It refuses zero, which the API would take for no limit.
func ParseDuration(text string) (time.Duration, error) {
	duration, err := specfile.ParseDuration(text)
	if err == nil && duration == 0 {
		err = errors.New("must be more than 0; leave the flag out for the default")
	}
	return duration, err
}

// ParsePort reads a port from 1 to 65535.
func ParsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("want a port from 1 to 65535, not %q", text)
	}
	return uint16(port), nil
}

// ParseEnv reads K=V, or K for the value that supctl itself was given.
func ParseEnv(text string) (key, value string, err error) {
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

// ParseLabel reads K=V.
func ParseLabel(text string) (key, value string, err error) {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return "", "", errors.New("want K=V")
	}
	return key, value, nil
}

// OutputFlag adds -o, and returns whether JSON was chosen.
func OutputFlag(cmd *cobra.Command) *bool {
	asJSON := new(bool)
	cmd.Flags().VarP(Func(func(value string) error {
		if *asJSON = value == "json"; !*asJSON && value != "text" {
			return errors.New("want text or json")
		}
		return nil
	}), "output", "o", "the `FORMAT`: text or json (default: text)")
	return asJSON
}

// SetProtoDuration reads a duration above zero into a field of a message.
func SetProtoDuration(field **durationpb.Duration, value string) error {
	duration, err := ParseDuration(value)
	*field = durationpb.New(duration)
	return err
}

// AddEntry parses text into a key and a value, and stores them in a map that it creates if
// need be.
func AddEntry(into *map[string]string, parse func(string) (string, string, error), text string) error {
	key, value, err := parse(text)
	if err != nil {
		return err
	}
	if *into == nil {
		*into = map[string]string{}
	}
	(*into)[key] = value
	return nil
}

// SetUID returns a flag's value that points *to at a numeric uid.
func SetUID(to **uint32) Func {
	return func(value string) error {
		uid, err := strconv.ParseUint(value, 10, 32)
		if *to = new(uint32(uid)); err != nil {
			return errors.New("want a numeric uid")
		}
		return nil
	}
}
