package reference

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	specPage = "spec.md"
	apiPage  = "api.md"
)

const specIntroduction = `# Spec keys

These are the keys of a [spec file](../supctl.md#spec-files), and the fields of a spec in the [API](api.md) and the SDKs.
A spec file may also have ` + "`profiles`" + `, relative host paths, sizes with units, and enum values in lower case
without their prefix, as in ` + "`git: private`."

const apiIntroduction = `# The API

The supervisor serves these gRPC services on its Unix socket. [Spec keys](spec.md) has the messages that make up a spec.
The source is in [proto/cordon/v1](../../proto/cordon/v1).`

func TestTheSpecAndAPIPagesAreCurrent(t *testing.T) {
	api := compile(t)
	var spec, rest page
	spec.block("%s", specIntroduction)
	for _, declared := range api.specTypes {
		api.describeType(&spec, declared, "##")
	}
	Check(t, specPage, spec.String())

	rest.block("%s", apiIntroduction)
	for _, file := range api.files {
		for _, service := range all(file.Services()) {
			api.describeService(&rest, service)
		}
	}
	for _, file := range api.files {
		rest.block("## %s", strings.TrimPrefix(file.Path(), "cordon/v1/"))
		for _, declared := range typesIn(file) {
			for _, text := range file.SourceLocations().ByDescriptor(declared).LeadingDetachedComments {
				rest.block("%s", commentText(text))
			}
			if api.pageOf(declared) == apiPage {
				api.describeType(&rest, declared, "###")
			}
		}
	}
	Check(t, apiPage, rest.String())
}

// protos is the compiled API, with its comments.
type protos struct {
	files []protoreflect.FileDescriptor
	// specTypes is Spec, and then the messages and enums that it refers to.
	specTypes []protoreflect.Descriptor
}

func compile(t *testing.T) *protos {
	t.Helper()
	names, err := fs.Glob(os.DirFS(root+"/proto"), "cordon/v1/*.proto")
	if err != nil {
		t.Fatal(err)
	}
	compiler := protocompile.Compiler{
		Resolver:       protocompile.WithStandardImports(&protocompile.SourceResolver{ImportPaths: []string{root + "/proto"}}),
		SourceInfoMode: protocompile.SourceInfoStandard,
	}
	files, err := compiler.Compile(t.Context(), names...)
	if err != nil {
		t.Fatal(err)
	}
	api := &protos{}
	for _, file := range files {
		api.files = append(api.files, file)
	}
	api.addSpecType(files.FindFileByPath("cordon/v1/sandbox.proto").Messages().ByName("Spec"))
	return api
}

func (a *protos) addSpecType(declared protoreflect.Descriptor) {
	if declared == nil || !isOurs(declared) || a.pageOf(declared) == specPage {
		return
	}
	a.specTypes = append(a.specTypes, declared)
	if message, ok := declared.(protoreflect.MessageDescriptor); ok {
		for _, field := range all(message.Fields()) {
			a.addSpecType(typeOf(field))
		}
	}
}

func (a *protos) pageOf(declared protoreflect.Descriptor) string {
	if slices.ContainsFunc(a.specTypes, func(d protoreflect.Descriptor) bool { return d.FullName() == declared.FullName() }) {
		return specPage
	}
	return apiPage
}

func (a *protos) describeService(p *page, service protoreflect.ServiceDescriptor) {
	p.block("## %s", service.Name())
	p.block("%s", comment(service))
	stream := map[bool]string{true: "stream of "}
	var rows [][]string
	for _, method := range all(service.Methods()) {
		rows = append(rows, []string{
			code(string(method.Name())),
			stream[method.IsStreamingClient()] + a.linkTo(method.Input(), apiPage),
			stream[method.IsStreamingServer()] + a.linkTo(method.Output(), apiPage),
			comment(method),
		})
	}
	p.table([]string{"Call", "Request", "Response", "What it does"}, rows)
}

func (a *protos) describeType(p *page, declared protoreflect.Descriptor, level string) {
	p.block("%s %s", level, shortName(declared))
	p.block("%s", comment(declared))
	var rows [][]string
	switch declared := declared.(type) {
	case protoreflect.EnumDescriptor:
		for _, value := range all(declared.Values()) {
			rows = append(rows, []string{code(string(value.Name())), comment(value)})
		}
		p.table([]string{"Value", "Meaning"}, rows)
	case protoreflect.MessageDescriptor:
		for _, field := range all(declared.Fields()) {
			rows = append(rows, []string{code(string(field.Name())), a.fieldType(field, a.pageOf(declared)), comment(field)})
		}
		if len(rows) == 0 {
			p.block("No fields.")
		}
		p.table([]string{"Field", "Type", "Meaning"}, rows)
	}
}

func (a *protos) fieldType(field protoreflect.FieldDescriptor, from string) string {
	if field.IsMap() {
		return "map to " + a.fieldType(field.MapValue(), from)
	}
	name := field.Kind().String()
	if declared := typeOf(field); declared != nil {
		name = a.linkTo(declared, from)
	}
	switch oneof := field.ContainingOneof(); {
	case field.IsList():
		return "list of " + name
	case field.HasOptionalKeyword():
		return "optional " + name
	case oneof != nil:
		return fmt.Sprintf("%s, one of `%s`", name, oneof.Name())
	}
	return name
}

// linkTo returns a type's name, as a link from the page named from if the type is ours.
func (a *protos) linkTo(declared protoreflect.Descriptor, from string) string {
	if !isOurs(declared) {
		return string(declared.Name())
	}
	target := link(shortName(declared), shortName(declared))
	if to := a.pageOf(declared); to != from {
		return strings.Replace(target, "(#", "("+to+"#", 1)
	}
	return target
}

// typeOf returns the message or enum that a field holds, or nil for a scalar.
func typeOf(field protoreflect.FieldDescriptor) protoreflect.Descriptor {
	switch {
	case field.IsMap():
		return typeOf(field.MapValue())
	case field.Enum() != nil:
		return field.Enum()
	case field.Message() != nil:
		return field.Message()
	}
	return nil
}

// scope is a file or a message.
type scope interface {
	Enums() protoreflect.EnumDescriptors
	Messages() protoreflect.MessageDescriptors
}

// typesIn returns the enums and then the messages of a scope, nested ones included.
func typesIn(s scope) (types []protoreflect.Descriptor) {
	for _, enum := range all(s.Enums()) {
		types = append(types, enum)
	}
	for _, message := range all(s.Messages()) {
		if !message.IsMapEntry() {
			types = append(append(types, message), typesIn(message)...)
		}
	}
	return types
}

func all[T any](list interface {
	Len() int
	Get(int) T
},
) (items []T) {
	for i := range list.Len() {
		items = append(items, list.Get(i))
	}
	return items
}

func isOurs(d protoreflect.Descriptor) bool { return d.ParentFile().Package() == "cordon.v1" }

func shortName(d protoreflect.Descriptor) string {
	return strings.TrimPrefix(string(d.FullName()), "cordon.v1.")
}

func comment(d protoreflect.Descriptor) string {
	return commentText(d.ParentFile().SourceLocations().ByDescriptor(d).LeadingComments)
}

func commentText(text string) string { return prose(strings.ReplaceAll(text, "\n ", "\n")) }
