// Package manual writes man pages and shell completions at build time. A command
// links it only under the build tag manual, so its libraries cost users nothing.
package manual

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"
)

// Main writes man/ and completions/ in the directory that the one argument names, and exits.
func Main(root *cobra.Command, section string) {
	err := errors.New("usage: go run -tags manual ./cmd/NAME DIR")
	if len(os.Args) == 2 {
		err = write(root, section, os.Args[1])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func write(root *cobra.Command, section, dir string) error {
	for _, sub := range []string{"man", "completions/bash", "completions/fish", "completions/zsh"} {
		if err := os.MkdirAll(filepath.Join(dir, sub), 0o755); err != nil {
			return err
		}
	}
	name, completions := root.Name(), filepath.Join(dir, "completions")
	root.DisableAutoGenTag = true
	prepare(root)
	return errors.Join(
		doc.GenManTree(root, &doc.GenManHeader{Section: section, Source: "Cordon", Manual: "Cordon Manual"}, filepath.Join(dir, "man")),
		root.GenBashCompletionFileV2(filepath.Join(completions, "bash", name), true),
		root.GenFishCompletionFile(filepath.Join(completions, "fish", name+".fish"), true),
		root.GenZshCompletionFile(filepath.Join(completions, "zsh", "_"+name)),
	)
}

// prepare escapes what the generator would take for markup, such as <(...) and
// *.a.test. It shows a flag's default after the name, so one that has none is
// given its placeholder.
func prepare(cmd *cobra.Command) {
	cmd.Long = strings.NewReplacer("<", `\<`, "*", `\*`).Replace(cmd.Long)
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.DefValue == "" {
			flag.DefValue, _ = pflag.UnquoteUsage(flag)
		}
		if flag.NoOptDefVal != "" {
			flag.DefValue = "false"
		}
	})
	for _, sub := range cmd.Commands() {
		prepare(sub)
	}
}
