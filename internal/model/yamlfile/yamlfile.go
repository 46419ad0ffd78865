// Package yamlfile reads YAML and JSON files. It tolerates UTF-16, byte order marks, CRLF and
// comments in JSON, but is strict about content: a key that would be ignored is an error with its
// line.
//
// It is pure. It runs as the user for specs and profiles, and as root for the operator's
// config.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Error is a problem at one line of a file. The caller adds the file's name.
type Error struct {
	Line    int
	Message string
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Message) }

// Errorf returns an *Error at the line of node.
func Errorf(node *yaml.Node, format string, args ...any) error {
	return &Error{Line: node.Line, Message: fmt.Sprintf(format, args...)}
}

// Parse returns the top-level value of the one document in data, which is YAML
// or JSON in UTF-8 or UTF-16. A file with no value gives an empty mapping.
func Parse(data []byte) (*yaml.Node, error) {
	text, err := normalize(data)
	if err != nil {
		return nil, err
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var doc yaml.Node
		switch err := decoder.Decode(&doc); {
		case errors.Is(err, io.EOF):
			if root == nil {
				root = &yaml.Node{Kind: yaml.MappingNode, Tag: "!!map", Line: 1}
			}
			return root, nil
		case err != nil:
			return nil, syntaxError(text, err)
		case IsNull(doc.Content[0]):
			// An empty document, as after a stray "---", is skipped.
		case root != nil:
			return nil, Errorf(&doc, "a second document starts here; the file may hold only one")
		default:
			root = doc.Content[0]
		}
	}
}

// syntaxError turns the parser's error into an *Error, with a remedy for the mistakes that
// the parser explains badly.
func syntaxError(text []byte, err error) error {
	message, line := strings.TrimPrefix(err.Error(), "yaml: "), 1
	if rest, ok := strings.CutPrefix(message, "line "); ok {
		number, rest, _ := strings.Cut(rest, ": ")
		if n, err := strconv.Atoi(number); err == nil {
			message, line = rest, n
		}
	}
	// The parser names the line where the enclosing value began, or the next.
	lines := strings.Split(string(text), "\n")
	for i := line - 1; i >= 0 && i < min(line+1, len(lines)); i++ {
		switch {
		case strings.HasPrefix(strings.TrimLeft(lines[i], " "), "\t"):
			return &Error{Line: i + 1, Message: message + "; indent with spaces, not tabs"}
		case strings.Contains(lines[i], " *.") || strings.Contains(lines[i], "[*."):
			return &Error{Line: i + 1, Message: message + "; put a value that starts with * in quotes"}
		}
	}
	// These mistakes come from pasting, and the parser may fail many lines after them.
	for i, l := range lines {
		switch {
		case strings.HasPrefix(l, "```"):
			return &Error{Line: i + 1, Message: "remove the Markdown fence (```)"}
		case strings.Contains(l, ":\u00a0") || strings.HasPrefix(strings.TrimLeft(l, " -"), "\u00a0"):
			return &Error{Line: i + 1, Message: "replace the no-break space (U+00A0) with a plain one"}
		}
	}
	return &Error{Line: line, Message: message}
}

// Resolve returns the node that an alias stands for, or else node itself.
func Resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// IsNull reports whether node is a missing value: nothing, null or ~.
func IsNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

// Items returns the elements of a list, with aliases resolved. Any other value
// is a list of one.
func Items(node *yaml.Node) []*yaml.Node {
	if node.Kind != yaml.SequenceNode {
		return []*yaml.Node{node}
	}
	items := make([]*yaml.Node, len(node.Content))
	for i, item := range node.Content {
		items[i] = Resolve(item)
	}
	return items
}

// Pair is one entry of a mapping.
type Pair struct {
	Key, Value *yaml.Node
}

// Pairs returns the entries of a mapping, with aliases and "<<" merges
// resolved. A key that is written twice is an error.
func Pairs(node *yaml.Node) ([]Pair, error) {
	return pairs(node, map[*yaml.Node]bool{})
}

func pairs(node *yaml.Node, visited map[*yaml.Node]bool) ([]Pair, error) {
	if node.Kind != yaml.MappingNode {
		return nil, Errorf(node, `want "key: value" entries, not %s`, Describe(node))
	}
	// A mapping merged twice adds nothing, and one merged into itself never ends.
	if visited[node] {
		return nil, nil
	}
	visited[node] = true

	var own, merged []Pair
	seen := map[string]*yaml.Node{}
	for i := 0; i < len(node.Content); i += 2 {
		key, value := Resolve(node.Content[i]), Resolve(node.Content[i+1])
		if key.Kind != yaml.ScalarNode {
			return nil, Errorf(key, "a key cannot be %s", Describe(key))
		}
		if earlier := seen[key.Value]; earlier != nil {
			return nil, DuplicateKey(key, earlier)
		}
		seen[key.Value] = key
		if key.ShortTag() != "!!merge" {
			own = append(own, Pair{key, value})
			continue
		}
		for _, base := range Items(value) {
			more, err := pairs(base, visited)
			if err != nil {
				return nil, err
			}
			merged = append(merged, more...)
		}
	}
	for _, pair := range merged {
		if seen[pair.Key.Value] == nil {
			seen[pair.Key.Value] = pair.Key
			own = append(own, pair)
		}
	}
	return own, nil
}

// DuplicateKey returns the error for a key that repeats an earlier one.
func DuplicateKey(key, earlier *yaml.Node) error {
	return Errorf(key, "duplicate key %q; line %d has already set it", key.Value, earlier.Line)
}

// Describe names a value for an error message.
func Describe(node *yaml.Node) string {
	switch {
	case node.Kind == yaml.MappingNode:
		return "a mapping"
	case node.Kind == yaml.SequenceNode:
		return "a list"
	case IsNull(node):
		return "an empty value"
	default:
		return fmt.Sprintf("%.60q", node.Value)
	}
}

// DescribeValue is Describe for the value of a key. It does not quote what may be a secret.
func DescribeValue(key string, node *yaml.Node) string {
	if node.Kind == yaml.ScalarNode && !IsNull(node) && strings.Contains(key, "secret") {
		return "a single value"
	}
	return Describe(node)
}
