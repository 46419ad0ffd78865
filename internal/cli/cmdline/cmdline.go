// Package cmdline has what supctl's commands share in reading a command line: flag values,
// checks of arguments, usage errors and exit codes. It runs with the user's rights.
package cmdline

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// HelpOrSuggest is the RunE of a command that only has subcommands. It prints the help, or
// names the subcommand nearest to an unknown one.
func HelpOrSuggest(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return cmd.Help()
	}
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		return Usagef("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
	}
	return Usagef("unknown command %q", args[0])
}

// SuggestFlag adds the nearest of cmd's flags to an error about an unknown long flag. It
// returns any other error as it is.
func SuggestFlag(cmd *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok || unknown.GetSpecifiedShortnames() != "" {
		return err
	}
	// Cobra finds near names only among commands, so each flag is listed as one.
	names := &cobra.Command{SuggestionsMinimumDistance: cmd.Root().SuggestionsMinimumDistance}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		names.AddCommand(&cobra.Command{Use: flag.Name, Hidden: flag.Hidden, RunE: HelpOrSuggest})
	})
	if near := names.SuggestionsFor(unknown.GetSpecifiedName()); len(near) > 0 {
		return Usagef("%w; did you mean --%s?", err, strings.Join(near, " or --"))
	}
	return err
}

// RefuseTilde refuses a path in a sandbox that starts at ~. No shell expands it, so it
// would name a directory called ~ in the workspace.
func RefuseTilde(name string) error {
	if name == "~" || strings.HasPrefix(name, "~/") {
		return Usagef("%q: ~ is not expanded in a sandbox's path; give the whole path, or write ./~ for a file of that name", name)
	}
	return nil
}

// usageError is a mistake on the command line.
type usageError struct{ error }

// Usagef returns an error for a mistake on the command line, after which supctl points to
// the help.
func Usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// Operands checks the arguments against their names in the usage line, such as
// "ID", "[PORT]" or "RULE...", so that the error can name what is missing.
func Operands(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
			return Usagef("missing %s", strings.TrimSuffix(names[len(args)], "..."))
		}
		for i, arg := range args {
			if i >= len(names) && (len(names) == 0 || !strings.Contains(names[len(names)-1], "...")) {
				return Usagef("unexpected argument %q", arg)
			}
			if arg == "" {
				return Usagef("%s is empty", strings.Trim(names[min(i, len(names)-1)], "[.]"))
			}
		}
		return nil
	}
}

// IsUsage reports whether err comes from Usagef.
func IsUsage(err error) bool {
	_, ok := errors.AsType[usageError](err)
	return ok
}
