package specflag

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// A size that has no unit and is below one of these is refused as a likely mistake.
const (
	minBareMemory = 4 << 20
	minBareSize   = 1 << 10
)

// setField parses text into the field at a dotted path, or appends it if the field is a list.
func setField(spec *cordonv1.Spec, path, text string) error {
	message, field := findField(spec, path)
	value, err := parseValue(field, text)
	switch {
	case err != nil:
		return err
	case field.IsList():
		message.Mutable(field).List().Append(value)
	default:
		message.Set(field, value)
	}
	return nil
}

// findField returns the field at a dotted path and the message that has it. It
// creates the messages on the way.
func findField(spec *cordonv1.Spec, path string) (message protoreflect.Message, field protoreflect.FieldDescriptor) {
	message = spec.ProtoReflect()
	for name := range strings.SplitSeq(path, ".") {
		if field != nil {
			message = message.Mutable(field).Message()
		}
		field = message.Descriptor().Fields().ByName(protoreflect.Name(name))
	}
	return message, field
}

// parseValue reads a flag's value as a spec file would, except that a number or a
// duration must be above zero, which the API would take for the default.
func parseValue(field protoreflect.FieldDescriptor, text string) (protoreflect.Value, error) {
	switch {
	case field.Kind() == protoreflect.BoolKind:
		b, err := parseBool(text)
		return protoreflect.ValueOfBool(b), err
	case specfile.IsDuration(field):
		duration, err := cmdline.ParseDuration(text)
		return protoreflect.ValueOfMessage(durationpb.New(duration).ProtoReflect()), err
	case specfile.IsSize(field):
		minBare := uint64(minBareSize)
		if strings.Contains(string(field.Name()), "memory") {
			minBare = minBareMemory
		}
		size, err := parseSize(text, minBare)
		return protoreflect.ValueOfUint64(size), err
	}
	value, err := specfile.ParseValue(field, text, ".")
	switch field.Kind() {
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind:
		if err != nil || value.Uint() == 0 {
			err = errors.New("want a whole number above 0")
		}
	case protoreflect.DoubleKind:
		if err != nil || value.Float() <= 0 {
			err = errors.New("want a number above 0, such as 2 or 0.5")
		}
	default:
	}
	return value, err
}

func parseBool(text string) (bool, error) {
	b, err := strconv.ParseBool(text)
	if err != nil {
		return false, errors.New("want true or false")
	}
	return b, nil
}

// parseSize reads a size above zero. It refuses a number without a unit below minBare,
// which has more likely lost its unit than been meant.
func parseSize(text string, minBare uint64) (uint64, error) {
	size, err := specfile.ParseSize(text)
	_, notBare := strconv.ParseUint(text, 10, 64)
	switch {
	case err != nil:
		return 0, err
	case size == 0:
		return 0, errors.New("must be more than 0; leave the flag out for the default")
	case notBare == nil && size < minBare:
		return 0, fmt.Errorf("that is only %d bytes; add a unit, as in %dMiB", size, size)
	default:
		return size, nil
	}
}
