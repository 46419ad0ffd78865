package home

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/tidwall/jsonc"

	"github.com/cordon/cordon/internal/model/login"
)

// Settings are the content of a JSON or TOML file.
type Settings = map[string]any

// IsSettings reports whether a file's name says that it is JSON or TOML.
func IsSettings(name string) bool {
	return slices.Contains([]string{".json", ".jsonc", ".toml"}, path.Ext(name))
}

// Parse reads the settings of the file name. JSON may have comments. The error quotes nothing, since
// the text may hold a secret.
func Parse(name string, text []byte) (Settings, error) {
	settings := Settings{}
	switch {
	case len(bytes.TrimSpace(text)) == 0:
	case path.Ext(name) != ".toml":
		return login.ParseObject(jsonc.ToJSON(text))
	case toml.Unmarshal(text, &settings) != nil:
		return nil, errors.New("it is not TOML")
	}
	return settings, nil
}

// encode returns settings in the format of the file name.
func encode(name string, settings Settings) ([]byte, error) {
	if path.Ext(name) == ".toml" {
		return toml.Marshal(settings)
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(settings)
	return text.Bytes(), err
}

// Join returns the text of the file name with the content of both texts. Where they disagree, or
// are no settings, first counts. Either may be "".
func Join(name, first, second string) (string, error) {
	if first == "" {
		return second, nil
	}
	if second == "" || !IsSettings(name) {
		return first, nil
	}
	over, err := Parse(name, []byte(first))
	if err != nil {
		return "", err
	}
	under, err := Parse(name, []byte(second))
	if err != nil {
		return "", err
	}
	text, err := encode(name, overlay(under, over))
	return string(text), err
}

// overlay returns under with the values of over on top. Lists are joined.
func overlay(under, over Settings) Settings {
	result := Settings{}
	maps.Copy(result, under)
	for key, value := range over {
		switch value := value.(type) {
		case Settings:
			old, _ := under[key].(Settings)
			result[key] = overlay(old, value)
		case []any:
			old, _ := under[key].([]any)
			result[key] = append(append([]any{}, old...), without(value, old)...)
		default:
			result[key] = value
		}
	}
	return result
}

// update returns current with the changes that lead from old to wanted. The rest of it stays.
func update(current, old, wanted Settings) Settings {
	result := Settings{}
	maps.Copy(result, current)
	for key := range overlay(old, wanted) {
		was, now := old[key], wanted[key]
		_, isWanted := wanted[key]
		wasObject, _ := was.(Settings)
		wasList, _ := was.([]any)
		nowObject, nowIsObject := now.(Settings)
		nowList, nowIsList := now.([]any)
		object, isObject := current[key].(Settings)
		list, isList := current[key].([]any)
		switch isEdited := !reflect.DeepEqual(current[key], was); {
		case reflect.DeepEqual(was, now):
		case isEdited && isObject && (nowIsObject || !isWanted):
			result[key] = update(object, wasObject, nowObject)
		case isEdited && isList && (nowIsList || !isWanted):
			kept := without(list, without(wasList, nowList))
			result[key] = append(kept, without(without(nowList, wasList), kept)...)
		case isWanted:
			result[key] = now
		case !isEdited:
			delete(result, key)
		}
	}
	return result
}

// without returns the items that are not among others. It never returns nil, which JSON would write as null.
func without(items, others []any) []any {
	return slices.DeleteFunc(append([]any{}, items...), func(item any) bool {
		return slices.ContainsFunc(others, func(other any) bool { return reflect.DeepEqual(item, other) })
	})
}

// A Field names a setting by its keys. Each may have stars in it.
type Field []string

// ParseField splits keys that are joined with dots.
func ParseField(text string) Field { return strings.Split(text, ".") }

// beneath returns the rest of the fields that start with key, and whether one of them ends there.
func beneath(fields []Field, key string) (rest []Field, whole bool) {
	for _, field := range fields {
		// A key may be a path or a URL, whose slashes a star must match too.
		if ok, _ := path.Match(strings.ReplaceAll(field[0], "/", "\x00"), strings.ReplaceAll(key, "/", "\x00")); ok || field[0] == key {
			if len(field) == 1 {
				return nil, true
			}
			rest = append(rest, field[1:])
		}
	}
	return rest, false
}

// filter returns only the given fields of settings if keep is set, and else all but those. In a list, a key names the items that match it.
func filter(settings Settings, fields []Field, keep bool) Settings {
	result := Settings{}
	for key, value := range settings {
		rest, whole := beneath(fields, key)
		if object, ok := value.(Settings); ok && rest != nil {
			if object = filter(object, rest, keep); len(object) > 0 {
				result[key] = object
			}
		} else if list, ok := value.([]any); ok && rest != nil {
			result[key] = slices.DeleteFunc(slices.Clone(list), func(item any) bool {
				text, _ := item.(string)
				_, matches := beneath(rest, text)
				return matches != keep
			})
		} else if whole == keep {
			result[key] = value
		}
	}
	return result
}

// Find returns the value of a field, or nil. Of several that match, it takes the first by name.
func Find(settings Settings, field Field) any {
	var value any = filter(settings, []Field{field}, true)
	for range field {
		object, _ := value.(Settings)
		if len(object) == 0 {
			return nil
		}
		value = object[slices.Min(slices.Collect(maps.Keys(object)))]
	}
	return value
}
