// Package copier copies between the API's messages and the supervisor's structs, by their fields' names. It is pure.
package copier

import (
	"reflect"
	"strings"
)

// A copier sets dst, which is zero, from src. Lists and maps of the same type are shared.
type copier func(dst, src reflect.Value)

// A Conversion says how one type becomes another, where a copier cannot work that out.
type Conversion struct {
	from, to reflect.Type
	apply    copier
}

// Via returns the Conversion that calls convert.
func Via[From, To any](convert func(From) To) Conversion {
	return Conversion{reflect.TypeFor[From](), reflect.TypeFor[To](), func(dst, src reflect.Value) {
		dst.Set(reflect.ValueOf(convert(src.Interface().(From))))
	}}
}

// ByFieldName returns a function that copies each field of a From to the field of a To
// with the same JSON name, at every depth. Case and underscores do not count, so the
// API's read_only is the spec's ReadOnly. A field with no partner is left out.
func ByFieldName[From, To any](conversions ...Conversion) func(From) To {
	apply := newCopier(reflect.TypeFor[From](), reflect.TypeFor[To](), conversions)
	return func(from From) (to To) {
		apply(reflect.ValueOf(&to).Elem(), reflect.ValueOf(from))
		return to
	}
}

func newCopier(from, to reflect.Type, conversions []Conversion) copier {
	for _, c := range conversions {
		if c.from == from && c.to == to {
			return c.apply
		}
	}
	switch {
	case from == to:
		return reflect.Value.Set
	case from.Kind() == reflect.Pointer:
		apply := newCopier(from.Elem(), to, conversions)
		return func(dst, src reflect.Value) {
			if !src.IsNil() {
				apply(dst, src.Elem())
			}
		}
	case to.Kind() == reflect.Pointer:
		apply := newCopier(from, to.Elem(), conversions)
		return func(dst, src reflect.Value) {
			dst.Set(reflect.New(to.Elem()))
			apply(dst.Elem(), src)
		}
	case to.Kind() == reflect.Slice:
		apply := newCopier(from.Elem(), to.Elem(), conversions)
		return func(dst, src reflect.Value) {
			dst.Set(reflect.MakeSlice(to, src.Len(), src.Len()))
			for i := range src.Len() {
				apply(dst.Index(i), src.Index(i))
			}
		}
	case to.Kind() == reflect.Map:
		apply := newCopier(from.Elem(), to.Elem(), conversions)
		return func(dst, src reflect.Value) {
			dst.Set(reflect.MakeMap(to))
			for key, value := range src.Seq2() {
				copied := reflect.New(to.Elem()).Elem()
				apply(copied, value)
				dst.SetMapIndex(key, copied)
			}
		}
	case to.Kind() == reflect.Struct:
		return structCopier(from, to, conversions)
	}
	// An enum that is numbered as in the API.
	return func(dst, src reflect.Value) { dst.SetInt(src.Int()) }
}

func structCopier(from, to reflect.Type, conversions []Conversion) copier {
	var fields []copier
	targets := fieldsByName(to)
	for name, source := range fieldsByName(from) {
		if target, ok := targets[name]; ok {
			apply := newCopier(source.Type, target.Type, conversions)
			fields = append(fields, func(dst, src reflect.Value) { apply(dst.FieldByIndex(target.Index), src.FieldByIndex(source.Index)) })
		}
	}
	return func(dst, src reflect.Value) {
		for _, apply := range fields {
			apply(dst, src)
		}
	}
}

// fieldsByName returns a struct's fields by their JSON names, in lower case and without underscores.
func fieldsByName(t reflect.Type) map[string]reflect.StructField {
	fields := map[string]reflect.StructField{}
	for _, field := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
			fields[strings.ToLower(strings.ReplaceAll(name, "_", ""))] = field
		}
	}
	return fields
}
