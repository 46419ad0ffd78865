package yamlfile

import (
	"encoding"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// Decode stores node in the struct that into points to, whose fields are named
// by yaml tags ("-" and ",inline" work). What the file leaves out or leaves
// empty keeps its value, so into may hold defaults; a list replaces its default.
// A single value is accepted for a list of one.
//
// The first unknown key, duplicate key or unfit value is returned as an *Error.
func Decode(node *yaml.Node, into any) error {
	return decode(Resolve(node), reflect.ValueOf(into).Elem(), "")
}

func decode(node *yaml.Node, v reflect.Value, key string) error {
	if IsNull(node) {
		return nil
	}
	switch v.Addr().Interface().(type) {
	case yaml.Unmarshaler, encoding.TextUnmarshaler, *yaml.Node:
		return decodeLeaf(node, v, key)
	}
	switch v.Kind() {
	case reflect.Pointer:
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		return decode(node, v.Elem(), key)
	case reflect.Struct:
		return decodeStruct(node, v)
	case reflect.Map:
		return decodeMap(node, v, key)
	case reflect.Slice:
		return decodeSlice(node, v, key)
	default:
		return decodeLeaf(node, v, key)
	}
}

func decodeStruct(node *yaml.Node, v reflect.Value) error {
	entries, err := Pairs(node)
	if err != nil {
		return err
	}
	fields := fieldsOf(v)
	for _, entry := range entries {
		field, ok := fields[entry.Key.Value]
		if !ok {
			return UnknownKey(entry.Key, slices.Sorted(maps.Keys(fields)))
		}
		if err := decode(entry.Value, field, entry.Key.Value); err != nil {
			return err
		}
	}
	return nil
}

func fieldsOf(v reflect.Value) map[string]reflect.Value {
	fields := map[string]reflect.Value{}
	for field, value := range v.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		switch {
		case strings.Contains(options, "inline"):
			maps.Copy(fields, fieldsOf(value))
		case !field.IsExported() || name == "-":
		case name == "":
			fields[strings.ToLower(field.Name)] = value
		default:
			fields[name] = value
		}
	}
	return fields
}

func decodeMap(node *yaml.Node, v reflect.Value, key string) error {
	entries, err := Pairs(node)
	if err != nil {
		return err
	}
	if v.IsNil() {
		v.Set(reflect.MakeMap(v.Type()))
	}
	for _, entry := range entries {
		name, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		if err := decodeLeaf(entry.Key, name, key); err != nil {
			return err
		}
		if err := decode(entry.Value, value, entry.Key.Value); err != nil {
			return err
		}
		v.SetMapIndex(name, value)
	}
	return nil
}

func decodeSlice(node *yaml.Node, v reflect.Value, key string) error {
	items := Items(node)
	list := reflect.MakeSlice(v.Type(), len(items), len(items))
	for i, item := range items {
		if IsNull(item) {
			return Errorf(item, "%s: an entry is empty", key)
		}
		if err := decode(item, list.Index(i), key); err != nil {
			return err
		}
	}
	v.Set(list)
	return nil
}

func decodeLeaf(node *yaml.Node, v reflect.Value, key string) error {
	err := node.Decode(v.Addr().Interface())
	_, unfit := errors.AsType[*yaml.TypeError](err)
	_, custom := v.Addr().Interface().(yaml.Unmarshaler)
	// The library would round 1.5 down to fit an integer.
	rounded := err == nil && !custom && node.ShortTag() == "!!float" && (v.CanInt() || v.CanUint())
	if unfit || rounded {
		return Errorf(node, "%s: want %s, not %s", key, want(v), DescribeValue(key, node))
	}
	if _, located := errors.AsType[*Error](err); err == nil || located {
		return err
	}
	return Errorf(node, "%s: %v", key, err)
}

// want describes, for an error message, the values that fit v.
func want(v reflect.Value) string {
	switch {
	case v.Type() == reflect.TypeFor[time.Duration]():
		return "a duration such as 30s or 10m"
	case v.Kind() == reflect.Bool:
		return "true or false"
	case v.CanInt():
		return "a whole number"
	case v.CanUint():
		return "a whole number that is neither negative nor too large"
	case v.CanFloat():
		return "a number"
	default:
		return "a single value"
	}
}
