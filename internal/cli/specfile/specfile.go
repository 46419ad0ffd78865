// Package specfile reads a sandbox's spec from a YAML or JSON file, and the
// sizes, durations and host paths that people write in files and flags.
//
// The keys are the fields of the API's Spec, found by reflection, so a new
// field needs no code here. Three conventions give a field its notation: an
// integer with "bytes" in its name is a size, a string named "source" or ending
// in "file" is a host path, and one named "upstream" may be "unix:" and a host path.
//
// The package runs in the client, with the user's rights. It judges only
// notation: what a spec may ask for is for the supervisor to say.
package specfile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// maxFileSize is far above any spec that fits in a request.
const maxFileSize = 16 << 20

// profilesKey is the one key that is no field of Spec.
const profilesKey = "profiles"

// File is what a spec file says.
type File struct {
	Spec *cordonv1.Spec
	// Profiles are the names of those that the client is to add to Spec.
	Profiles []string
	// SHA256 is the sum of the bytes that LoadFile read.
	SHA256 [sha256.Size]byte
}

// Add puts another file's settings on top: its lists and maps add to f's, and its other values replace f's.
func (f *File) Add(other File) {
	proto.Merge(f.Spec, other.Spec)
	f.Profiles = slices.Concat(other.Profiles, f.Profiles)
}

// ErrEmpty is the error for a spec file that has nothing but comments and space.
var ErrEmpty = errors.New("it is empty; give it a key such as workspace, or write {} for the defaults")

// LoadFile reads the spec file at path. Relative host paths in it start at its
// directory; for a pipe, which has none, at the working directory.
func LoadFile(path string) (File, error) {
	file, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return File{}, err
	}
	if len(data) > maxFileSize {
		return File{}, fmt.Errorf("%s: larger than %s, so not a spec file", path, FormatSize(maxFileSize))
	}
	dir := "."
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && path != "/dev/stdin" {
		dir = filepath.Dir(path)
	}
	if dir, err = HostPath(dir, "."); err != nil {
		return File{}, err
	}
	parsed, err := parseFile(data, dir)
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", path, err)
	}
	parsed.SHA256 = sha256.Sum256(data)
	return parsed, nil
}

// Parse reads a spec that names no profiles. Its relative host paths start at dir.
func Parse(data []byte, dir string) (*cordonv1.Spec, error) {
	file, err := parseFile(data, dir)
	if err == nil && len(file.Profiles) > 0 {
		return nil, fmt.Errorf("the key %q cannot be used here", profilesKey)
	}
	return file.Spec, err
}

func parseFile(data []byte, dir string) (File, error) {
	root, err := yamlfile.Parse(data)
	if err != nil {
		return File{}, err
	}
	entries, err := yamlfile.Pairs(root)
	if err != nil {
		return File{}, err
	}
	// A failed download or redirection leaves an empty file. An explicit "{}" has a style,
	// and is accepted.
	if len(entries) == 0 && root.Style == 0 {
		return File{}, ErrEmpty
	}
	file, rest := File{Spec: &cordonv1.Spec{}}, &yaml.Node{Kind: yaml.MappingNode}
	for _, entry := range entries {
		switch entry.Key.Value {
		case profilesKey:
			if err := yamlfile.Decode(entry.Value, &file.Profiles); err != nil {
				return File{}, yamlfile.Errorf(entry.Key, "%s: want a list of names; a spec file chooses profiles, and cannot define one", profilesKey)
			}
		case "profile":
			return File{}, yamlfile.UnknownKey(entry.Key, []string{profilesKey})
		default:
			rest.Content = append(rest.Content, entry.Key, entry.Value)
		}
	}
	if err := (decoder{dir}).message(rest, file.Spec.ProtoReflect()); err != nil {
		return File{}, err
	}
	return file, nil
}

type decoder struct {
	dir string
}

func (d decoder) message(node *yaml.Node, into protoreflect.Message) error {
	entries, err := yamlfile.Pairs(node)
	if err != nil {
		return err
	}
	fields := into.Descriptor().Fields()
	// Two spellings of a field are duplicates too, as are two members of a oneof.
	seen := map[protoreflect.Descriptor]*yaml.Node{}
	for _, entry := range entries {
		field := fields.ByName(protoreflect.Name(entry.Key.Value))
		if field == nil {
			field = fields.ByJSONName(entry.Key.Value)
		}
		if field == nil {
			return unknownKey(entry.Key, into.Descriptor())
		}
		var slot protoreflect.Descriptor = field
		if oneof := field.ContainingOneof(); oneof != nil {
			slot = oneof
		}
		if first := seen[slot]; first != nil {
			return yamlfile.DuplicateKey(entry.Key, first)
		}
		seen[slot] = entry.Key
		if err := d.field(entry.Value, into, field); err != nil {
			return err
		}
	}
	return nil
}

// unknownKey returns the error for a key that message lacks. It also suggests keys one
// level down, since people write allow, like the flag, without network above it.
func unknownKey(key *yaml.Node, message protoreflect.MessageDescriptor) error {
	for i := range message.Fields().Len() {
		outer := message.Fields().Get(i)
		if outer.Message() == nil || outer.IsMap() {
			continue
		}
		for _, inner := range keys(outer.Message()) {
			if inner == key.Value || inner == key.Value+"_bytes" {
				return yamlfile.Errorf(key, "unknown key %q; did you mean %q, indented under %q?", key.Value, inner, outer.Name())
			}
		}
	}
	return yamlfile.UnknownKey(key, keys(message))
}

func keys(message protoreflect.MessageDescriptor) []string {
	names := make([]string, message.Fields().Len())
	for i := range names {
		names[i] = string(message.Fields().Get(i).Name())
	}
	return names
}

func (d decoder) field(node *yaml.Node, into protoreflect.Message, field protoreflect.FieldDescriptor) error {
	switch {
	case yamlfile.IsNull(node) && node.Value == "~" && field.Name() == hostPathField:
		return yamlfile.Errorf(node, `%s: a bare ~ means "no value" in YAML; for the home directory write "~" in quotes`, field.Name())
	case yamlfile.IsNull(node):
		return nil
	case field.IsMap():
		return d.mapField(node, into.Mutable(field).Map(), field)
	case field.IsList():
		list := into.Mutable(field).List()
		for _, item := range yamlfile.Items(node) {
			value, err := d.value(item, field, string(field.Name()), list.NewElement())
			if err != nil {
				return err
			}
			list.Append(value)
		}
		return nil
	default:
		value, err := d.value(node, field, string(field.Name()), into.NewField(field))
		if err == nil {
			into.Set(field, value)
		}
		return err
	}
}

func (d decoder) mapField(node *yaml.Node, into protoreflect.Map, field protoreflect.FieldDescriptor) error {
	entries, err := yamlfile.Pairs(node)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		key, err := d.value(entry.Key, field.MapKey(), string(field.Name()), protoreflect.Value{})
		if err != nil {
			return err
		}
		value, err := d.value(entry.Value, field.MapValue(), string(field.Name())+"."+entry.Key.Value, into.NewValue())
		if err != nil {
			return err
		}
		into.Set(key.MapKey(), value)
	}
	return nil
}

// value reads one value of a field. A message is read into empty.
func (d decoder) value(node *yaml.Node, field protoreflect.FieldDescriptor, name string, empty protoreflect.Value) (protoreflect.Value, error) {
	if message := field.Message(); message != nil && !IsDuration(field) && !IsTime(field) {
		if node.Kind != yaml.MappingNode {
			return empty, yamlfile.Errorf(node, "%s: want a mapping with the keys %s, not %s",
				name, strings.Join(keys(message), ", "), yamlfile.DescribeValue(name, node))
		}
		return empty, d.message(node, empty.Message())
	}
	if node.Kind != yaml.ScalarNode || yamlfile.IsNull(node) {
		return empty, yamlfile.Errorf(node, "%s: want a single value, not %s", name, yamlfile.Describe(node))
	}
	value, err := ParseValue(field, node.Value, d.dir)
	if err != nil {
		return empty, yamlfile.Errorf(node, "%s: %v", name, err)
	}
	return value, nil
}
