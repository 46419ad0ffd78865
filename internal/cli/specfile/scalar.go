package specfile

import (
	"encoding/base64"
	"fmt"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	durationMessage = "google.protobuf.Duration"
	timeMessage     = "google.protobuf.Timestamp"
	hostPathField   = "source"
	upstreamField   = "upstream"
)

// ParseValue reads one value of a field, with relative host paths starting at dir. The
// field's type decides, and not YAML's guess at one, so that a variable of 1.10 or no
// stays as written and a uid of 0100 is not octal.
func ParseValue(field protoreflect.FieldDescriptor, text, dir string) (protoreflect.Value, error) {
	switch field.Kind() {
	case protoreflect.StringKind:
		s, err := parseString(field, text, dir)
		return protoreflect.ValueOfString(s), err
	case protoreflect.BytesKind:
		b, err := base64.StdEncoding.DecodeString(text)
		return protoreflect.ValueOfBytes(b), err
	case protoreflect.BoolKind:
		b, err := parseBool(text)
		return protoreflect.ValueOfBool(b), err
	case protoreflect.EnumKind:
		n, err := ParseEnum(field.Enum(), text)
		return protoreflect.ValueOfEnum(n), err
	case protoreflect.MessageKind:
		if IsTime(field) {
			at, err := ParseTime(text)
			return protoreflect.ValueOfMessage(timestamppb.New(at).ProtoReflect()), err
		}
		duration, err := ParseDuration(text)
		return protoreflect.ValueOfMessage(durationpb.New(duration).ProtoReflect()), err
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		f, err := strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
			return protoreflect.Value{}, fmt.Errorf("want a number such as 2 or 0.5, not %q", text)
		}
		if field.Kind() == protoreflect.FloatKind {
			return protoreflect.ValueOfFloat32(float32(f)), nil
		}
		return protoreflect.ValueOfFloat64(f), nil
	default:
		return integer(text, field)
	}
}

func parseString(field protoreflect.FieldDescriptor, text, dir string) (string, error) {
	switch {
	case isHostPath(field) && text != "":
		return HostPath(text, dir)
	case field.Name() == upstreamField:
		return Upstream(text, dir)
	default:
		return text, nil
	}
}

func integer(text string, field protoreflect.FieldDescriptor) (value protoreflect.Value, err error) {
	var signed int64
	var unsigned uint64
	switch field.Kind() {
	case protoreflect.Uint64Kind, protoreflect.Fixed64Kind:
		if IsSize(field) {
			unsigned, err = ParseSize(text)
			return protoreflect.ValueOfUint64(unsigned), err
		}
		unsigned, err = strconv.ParseUint(text, 10, 64)
		value = protoreflect.ValueOfUint64(unsigned)
	case protoreflect.Uint32Kind, protoreflect.Fixed32Kind:
		unsigned, err = strconv.ParseUint(text, 10, 32)
		value = protoreflect.ValueOfUint32(uint32(unsigned))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind, protoreflect.Sfixed32Kind:
		signed, err = strconv.ParseInt(text, 10, 32)
		value = protoreflect.ValueOfInt32(int32(signed))
	default:
		signed, err = strconv.ParseInt(text, 10, 64)
		value = protoreflect.ValueOfInt64(signed)
	}
	if err != nil {
		return value, fmt.Errorf("want a whole number within the range of %v, not %q", field.Kind(), text)
	}
	return value, nil
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	default:
		return false, fmt.Errorf("want true or false, not %q", text)
	}
}

// ParseEnum reads an enum value by its short name, such as "allowlist", or by
// its full one, in any case.
func ParseEnum(enum protoreflect.EnumDescriptor, text string) (protoreflect.EnumNumber, error) {
	var names []string
	for i := range enum.Values().Len() {
		value := enum.Values().Get(i)
		short := ShortName(value)
		if strings.EqualFold(text, string(value.Name())) || value.Number() != 0 && strings.EqualFold(text, short) {
			return value.Number(), nil
		}
		if value.Number() != 0 {
			names = append(names, short)
		}
	}
	return 0, fmt.Errorf("want one of %s, not %q", strings.Join(names, ", "), text)
}

// ShortName returns an enum value's name in lower case, without the prefix that
// it shares with its enum's zero value.
func ShortName(value protoreflect.EnumValueDescriptor) string {
	zero := value.Parent().(protoreflect.EnumDescriptor).Values().Get(0)
	prefix := strings.TrimSuffix(string(zero.Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix))
}

// IsSize reports whether a field counts bytes, and so takes a unit.
func IsSize(field protoreflect.FieldDescriptor) bool {
	return field.Kind() == protoreflect.Uint64Kind && strings.Contains(string(field.Name()), "bytes")
}

// IsDuration reports whether a field is a duration, which is written as one value.
func IsDuration(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && field.Message().FullName() == durationMessage
}

// IsTime reports whether a field is a time, which is written as one value.
func IsTime(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && field.Message().FullName() == timeMessage
}

func isHostPath(field protoreflect.FieldDescriptor) bool {
	return field.Name() == hostPathField || strings.HasSuffix("_"+string(field.Name()), "_file")
}

// HoldsHostPath reports whether a field is a host path, or may be "unix:" and one.
func HoldsHostPath(field protoreflect.FieldDescriptor) bool {
	return isHostPath(field) || field.Name() == upstreamField
}
