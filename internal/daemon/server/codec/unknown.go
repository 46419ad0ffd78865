package codec

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// refuseUnknown fails a request that holds a field or an enum value from a
// newer API. It might be a restriction, and running without it would fail open.
func refuseUnknown(request any) error {
	message, ok := request.(proto.Message)
	if !ok || !strings.HasPrefix(string(proto.MessageName(message)), "cordon.") {
		return nil
	}
	if path, what := findUnknown(message.ProtoReflect()); what != "" {
		return errdefs.New(errdefs.UnknownField, strings.TrimPrefix(path, "."), "this supervisor does not know %s; upgrade it, or leave that out", what)
	}
	return nil
}

func findUnknown(message protoreflect.Message) (path, what string) {
	if unknown := message.GetUnknown(); len(unknown) > 0 {
		number, _, _ := protowire.ConsumeTag(unknown)
		return "", fmt.Sprintf("field %d of %s", number, message.Descriptor().FullName())
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.IsMap():
			value.Map().Range(func(_ protoreflect.MapKey, entry protoreflect.Value) bool {
				path, what = findUnknownIn(field.MapValue(), entry)
				return what == ""
			})
		case field.IsList():
			for i := 0; i < value.List().Len() && what == ""; i++ {
				if path, what = findUnknownIn(field, value.List().Get(i)); what != "" {
					path = fmt.Sprintf("[%d]%s", i, path)
				}
			}
		default:
			path, what = findUnknownIn(field, value)
		}
		if what != "" {
			path = "." + string(field.Name()) + path
		}
		return what == ""
	})
	return path, what
}

func findUnknownIn(field protoreflect.FieldDescriptor, value protoreflect.Value) (path, what string) {
	switch {
	case field.Message() != nil:
		return findUnknown(value.Message())
	case field.Enum() != nil && field.Enum().Values().ByNumber(value.Enum()) == nil:
		return "", fmt.Sprintf("value %d of %s", value.Enum(), field.Enum().FullName())
	}
	return "", ""
}
