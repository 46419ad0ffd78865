package cli

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/trust"
)

func (a *app) trustCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trust FILE [--revoke]",
		Short: "Let a repository's spec file reach beyond the repository",
		Long: `A spec file in a repository may be a stranger's. One that asks for mounts, your variables
and files, loopback ports or waivers is refused until you have trusted it. Trust lists what
the file asks for, and holds until its content changes.`,
		Example: "  supctl trust sandbox.yaml\n  supctl trust --revoke sandbox.yaml",
		Args:    operands("FILE"),
	}
	revoke := cmd.Flags().Bool("revoke", false, "stop trusting the file")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		path := args[0]
		if *revoke {
			found, err := trust.Revoke(path)
			if err == nil {
				a.sayf("%s %s", path, choose(found, "is no longer trusted", "was not trusted"))
			}
			return err
		}
		file, err := specfile.LoadFile(path)
		if err != nil {
			return err
		}
		request := trust.Examine(path, file)
		if len(request.Asks) == 0 {
			a.sayf("%s needs no trust: it %s", path, choose(request.Repository == "", "lies in no repository", "asks for nothing beyond its repository"))
			return nil
		}
		a.sayAsks(path, request)
		if err := request.Record(); err != nil {
			return err
		}
		a.sayf("%s is trusted until it changes", path)
		return nil
	}
	return cmd
}

func (a *app) sayAsks(path string, request trust.Request) {
	a.sayf("%s asks for this, beyond its repository %s:", path, request.Repository)
	for _, ask := range request.Asks {
		a.sayf("  %s", ask)
	}
}

// checkTrust refuses a file that reaches beyond its repository without the user's consent.
func (f *specFlags) checkTrust(file specfile.File) error {
	if f.trusted {
		return nil
	}
	request := trust.Examine(f.file, file)
	status, err := request.Status()
	if status == trust.Trusted {
		return nil
	}
	voice := f.voice()
	voice.sayAsks(f.file, request)
	if err != nil {
		return fmt.Errorf("%w, or add --trust for this once", err)
	}
	problem := f.file + choose(status == trust.Changed, " has changed since you trusted it", " is not trusted")
	// Not /dev/tty, which under an MCP client is that program's screen.
	if tty, ok := f.cmd.InOrStdin().(*os.File); ok && terminalFD(tty) >= 0 && terminalFD(voice.stderr) >= 0 && takeTerminal(tty) {
		_, _ = io.WriteString(voice.stderr, fmt.Sprintf("supctl: %s; allow the %s above until it changes? [y/N] ", escape(problem), plural(uint64(len(request.Asks)), "item")))
		if line, _ := readLine(tty, false); slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(line))) {
			return request.Record()
		}
	}
	word := choose(strings.HasPrefix(f.file, "-"), "./", "") + f.file
	return fmt.Errorf("%s; to allow that, run `supctl trust %s`, or add --trust for this once", problem, shellQuote(word))
}
