package project

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/process/flock"
)

// OwnFile returns the path of the user's own spec file for the project, which need not exist. It
// fails if the project's workload could write there.
func (p Project) OwnFile() (string, error) {
	env := userenv.New(os.Environ(), p.Root)
	config := env.Dir("XDG_CONFIG_HOME", ".config")
	if config == "" {
		return "", errors.New("there is no place for a project's settings; set HOME or XDG_CONFIG_HOME to an absolute path")
	}
	file := filepath.Join(config, "cordon/projects", p.Key()+".yaml")
	if !env.Trusted(file) {
		return "", fmt.Errorf("%s %w; set XDG_CONFIG_HOME to a directory outside it", file, userenv.ErrUntrusted)
	}
	return file, nil
}

// Allow adds an allow rule to the user's own settings for the project. What else the file has,
// comments included, stays.
func (p Project) Allow(rule string) error {
	if _, _, err := policy.Parse(rule); err != nil {
		return err
	}
	file, err := p.OwnFile()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	// Parallel agents take turns, so that neither's rule is lost.
	lock, err := flock.Dir(filepath.Dir(file))
	if err != nil {
		return err
	}
	defer lock.Close()
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		text = fmt.Appendf(nil, "# Your settings for agents in %q. This is a spec file.\n", p.Root)
	} else if err != nil {
		return err
	} else if _, err := specfile.LoadFile(file); err != nil && !errors.Is(err, specfile.ErrEmpty) {
		return err
	}
	if text, err = withRule(text, rule); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	target, _ := userenv.FollowLinks("/", file)
	return atomicfile.Write(target, text)
}

// withRule returns the text of a valid spec file with a rule added to network.allow.
func withRule(text []byte, rule string) ([]byte, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return nil, err
	}
	var out bytes.Buffer
	if len(document.Content) == 0 {
		// The parser drops the comments of a file that has nothing else.
		out.Write(append(bytes.TrimSpace(text), '\n'))
		document = yaml.Node{Kind: yaml.DocumentNode, Content: []*yaml.Node{{}}}
	}
	rules := member(member(document.Content[0], "network"), "allow")
	if rules.Kind != yaml.SequenceNode {
		// A spec file may give a single value for a list.
		single := *rules
		if *rules = (yaml.Node{Kind: yaml.SequenceNode}); single.Kind != 0 && single.ShortTag() != "!!null" {
			rules.Content = []*yaml.Node{&single}
		}
	}
	if !slices.ContainsFunc(rules.Content, func(n *yaml.Node) bool { return n.Value == rule }) {
		rules.Content = append(rules.Content, stringNode(rule))
	}
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(&document), encoder.Close())
	return out.Bytes(), err
}

// member returns the value of a key in a mapping, and adds the key if it is missing.
func member(mapping *yaml.Node, key string) *yaml.Node {
	if mapping.Kind != yaml.MappingNode {
		*mapping = yaml.Node{Kind: yaml.MappingNode}
	}
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			return mapping.Content[i+1]
		}
	}
	value := &yaml.Node{}
	mapping.Content = append(mapping.Content, stringNode(key), value)
	return value
}

func stringNode(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
}
