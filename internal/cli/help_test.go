package cli

import (
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func eachCommand(cmd *cobra.Command, visit func(*cobra.Command)) {
	visit(cmd)
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			eachCommand(sub, visit)
		}
	}
}

func TestHelpAtEveryDepthHasASummaryAndAnExampleOfThatCommand(t *testing.T) {
	eachCommand(Commands(), func(cmd *cobra.Command) {
		code, help, _ := supctl(t, append(strings.Fields(cmd.CommandPath())[1:], "--help")...)
		if _, examples, _ := strings.Cut(help, "Examples:"); code != 0 || cmd.Short == "" || !strings.Contains(examples, cmd.CommandPath()) {
			t.Errorf("%s: exit %d, help:\n%s", cmd.CommandPath(), code, help)
		}
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if flag.Usage == "" {
				t.Errorf("%s does not say what --%s does", cmd.CommandPath(), flag.Name)
			}
		})
	})
}

func TestExamplesUseOnlyCommandsAndFlagsThatExist(t *testing.T) {
	invocation := regexp.MustCompile(`\bsupctl ([^|()>&;\n]*)`)
	root := Commands()
	eachCommand(root, func(owner *cobra.Command) {
		for _, match := range invocation.FindAllStringSubmatch(owner.Example, -1) {
			own, _, _ := strings.Cut(match[1], " -- ")
			cmd, words, err := root.Find(strings.Fields(own))
			if err != nil || cmd == root {
				t.Errorf("%s: %q names no command", owner.CommandPath(), match[0])
				continue
			}
			cmd.InheritedFlags() // merges them into Flags
			for _, word := range words {
				name, _, _ := strings.Cut(strings.TrimLeft(word, "-"), "=")
				if strings.HasPrefix(word, "--") && cmd.Flags().Lookup(name) == nil ||
					len(word) == 2 && word[0] == '-' && cmd.Flags().ShorthandLookup(name) == nil {
					t.Errorf("%s: %q has the unknown flag %s", owner.CommandPath(), match[0], word)
				}
			}
		}
	})
}
