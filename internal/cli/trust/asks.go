// Package trust decides whether a spec file may be used. One that lies in a repository
// may be a stranger's, so what it asks for beyond that repository needs the user's consent,
// which is recorded for the file's content. It runs in the client, with the user's rights.
package trust

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
)

// A rule says how the value of a key is judged. A key with no rule always needs consent.
type rule int

const (
	// harmless keys bear only on the sandbox, or on public hosts.
	harmless rule = iota + 1
	// group keys are judged by the keys in them.
	group
	// hostPath keys are harmless if they name a part of the repository's worktree.
	hostPath
	// byValue keys are judged by isHarmless.
	byValue
)

// rules returns the rule for each field of a spec that has one, by its dotted path.
func rules() map[string]rule {
	all := map[string]rule{
		"workspace": group, "workspace.source": hostPath, "workspace.git": byValue,
		"network": group, "network.allow": byValue, "filesystem": byValue, "isolation": byValue,
		"image": group, "image.source": hostPath,
		"limits": group, "lifetime": group, "tmpfs": group, "layout": group, "broker": group,
	}
	for _, key := range []string{
		"name", "labels", "env", "hide", "protect", "hold", "tmpfs.target", "tmpfs.size_bytes", "image.root",
		"workspace.target", "workspace.read_only", "workspace.copy_on_write", "workspace.hide_optional",
		"network.mode", "network.deny", "network.ask", "network.ask_timeout", "network.real_addresses", "network.max_send_bytes", "network.max_send_bytes_per_host",
		"network.explain", "network.public_only", "network.quiet",
		"limits.memory_bytes", "limits.pids", "limits.cpus", "lifetime.ends_with_client", "lifetime.max_age", "lifetime.idle_timeout",
		"lifetime.end_time", "annotations",
	} {
		all[key] = harmless
	}
	for _, role := range []string{"outputs", "uploads", "tool_results", "transcripts", "skills", "scratch"} {
		all["layout."+role], all["layout."+role+".source"], all["layout."+role+".target"] = group, hostPath, harmless
	}
	return all
}

// asks lists what a spec file wants from beyond the repository at root, each as "key: value".
func asks(file specfile.File, root string, rules map[string]rule) []string {
	c := checker{root: root, rules: rules}
	c.message("", file.Spec.ProtoReflect())
	for _, name := range file.Profiles {
		c.asks = append(c.asks, fmt.Sprintf("profiles: %q, which may use your keys, variables and programs", name))
	}
	return c.asks
}

// checker walks a spec, and collects the values that reach beyond the repository at root.
type checker struct {
	root  string
	rules map[string]rule
	asks  []string
}

func (c *checker) message(prefix string, message protoreflect.Message) {
	eachValue(message, func(field protoreflect.FieldDescriptor, value protoreflect.Value) {
		key := prefix + string(field.Name())
		switch rule := c.rules[key]; {
		case rule == group:
			c.message(key+".", value.Message())
		case rule == harmless, rule == byValue && isHarmless(key, value), rule == hostPath && c.isInWorktree(key, value.String()):
		default:
			c.asks = append(c.asks, key+": "+describe(field, value))
		}
	})
}

// isInWorktree reports whether a path resolves to somewhere in the repository that exposes no .git.
// Only workspace.source may be a repository's top, since only the workspace has its .git protected.
func (c *checker) isInWorktree(key, name string) bool {
	name = resolve(name)
	return spec.Within(c.root, name) && (name != c.root || key == "workspace.source") &&
		!slices.Contains(strings.Split(strings.ToLower(name[len(c.root):]), "/"), ".git") &&
		(key == "workspace.source" || !isRepository(name))
}

func isHarmless(key string, value protoreflect.Value) bool {
	switch key {
	case "filesystem":
		return cordonv1.FilesystemMode(value.Enum()) == cordonv1.FilesystemMode_FILESYSTEM_MODE_SCOPED
	case "isolation":
		return cordonv1.IsolationMode(value.Enum()) == cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	case "workspace.git":
		return slices.Contains([]cordonv1.GitMode{
			cordonv1.GitMode_GIT_MODE_READONLY, cordonv1.GitMode_GIT_MODE_HIDDEN, cordonv1.GitMode_GIT_MODE_PRIVATE,
		}, cordonv1.GitMode(value.Enum()))
	case "network.allow":
		// The address guard stops a name from leading to the host or its network. It does
		// not stop a literal address.
		rule, _, err := policy.Parse(value.String())
		return err == nil && (rule.Kind() == policy.KindName || rule.Kind() == policy.KindWildcard)
	}
	return false
}

// eachValue visits the values that are set, those of a list or a map one by one, in a fixed order.
func eachValue(message protoreflect.Message, visit func(protoreflect.FieldDescriptor, protoreflect.Value)) {
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch value := message.Get(field); {
		case !message.Has(field):
		case field.IsList():
			for i := range value.List().Len() {
				visit(field, value.List().Get(i))
			}
		case field.IsMap():
			var keys []protoreflect.MapKey
			for key := range value.Map().Range {
				keys = append(keys, key)
			}
			slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return strings.Compare(a.String(), b.String()) })
			for _, key := range keys {
				visit(field, value.Map().Get(key))
			}
		default:
			visit(field, value)
		}
	}
}

// describe formats a value much as a spec file would. It omits secrets, and adds the target of a
// host path that goes through a link.
func describe(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	if options, ok := field.Options().(*descriptorpb.FieldOptions); ok && options.GetDebugRedact() {
		return "(not shown)"
	}
	switch v := value.Interface().(type) {
	case protoreflect.Message:
		var parts []string
		eachValue(v, func(field protoreflect.FieldDescriptor, value protoreflect.Value) {
			parts = append(parts, string(field.Name())+": "+describe(field, value))
		})
		return "{" + strings.Join(parts, ", ") + "}"
	case protoreflect.EnumNumber:
		if known := field.Enum().Values().ByNumber(v); known != nil {
			return specfile.ShortName(known)
		}
	case string:
		if name := strings.TrimPrefix(v, "unix:"); specfile.HoldsHostPath(field) && filepath.IsAbs(name) && resolve(name) != name {
			return fmt.Sprintf("%q (which leads to %q)", v, resolve(name))
		}
		return strconv.Quote(v)
	}
	return value.String()
}
