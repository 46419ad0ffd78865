package spec_test

import (
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/spec"
)

// jsonPaths lists the stored name of every field in a type, at any depth.
func jsonPaths(t *testing.T, prefix string, kind reflect.Type) (paths []string) {
	for slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, kind.Kind()) {
		kind = kind.Elem()
	}
	if kind.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range reflect.VisibleFields(kind) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous || !field.IsExported() || name == "-":
		case name == "":
			t.Errorf("%s.%s has no JSON name", kind, field.Name)
		default:
			paths = append(append(paths, prefix+name), jsonPaths(t, prefix+name+".", field.Type)...)
		}
	}
	return paths
}

// Keepers hold the names in the file, so none may leave it.
func TestEveryFieldHasAJSONNameAndStoredNamesStay(t *testing.T) {
	paths := jsonPaths(t, "", reflect.TypeFor[spec.Spec]())
	stored, err := os.ReadFile("testdata/stored-names.txt")
	if err != nil {
		t.Fatal(err)
	}
	for path := range strings.FieldsSeq(string(stored)) {
		if !slices.Contains(paths, path) {
			t.Errorf("no field has the stored name %s", path)
		}
	}
}
