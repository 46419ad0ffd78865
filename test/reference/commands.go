package reference

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// A group of at least this many flags that several commands share gets one table.
const minSharedFlags = 5

// Commands returns the page for a program: each command with its help, and each flag.
func Commands(program *cobra.Command) string {
	var p page
	commands := commandsOf(program)
	users := flagUsers(commands)

	var index [][]string
	for _, cmd := range commands[1:] {
		index = append(index, []string{link(code(cmd.CommandPath()), cmd.CommandPath()), prose(cmd.Short)})
	}
	p.block("# The %s command", program.Name())
	p.table([]string{"Command", "What it does"}, index)

	var sharedHeadings []string
	sharedRows := map[string][][]string{}
	for _, cmd := range commands {
		describe(&p, cmd)
		var own [][]string
		var headings []string
		for _, row := range flagRows(cmd) {
			heading := users.sharedHeading(row)
			if heading == "" {
				own = append(own, row[:])
				continue
			}
			if !slices.Contains(headings, heading) {
				headings = append(headings, heading)
			}
			if !slices.Contains(sharedHeadings, heading) {
				sharedRows[heading] = append(sharedRows[heading], row[:])
			}
		}
		p.table([]string{"Flag", "Meaning"}, own)
		for _, heading := range headings {
			p.block("It takes the %s.", link(strings.ToLower(heading), heading))
			if !slices.Contains(sharedHeadings, heading) {
				sharedHeadings = append(sharedHeadings, heading)
			}
		}
	}
	for _, heading := range sharedHeadings {
		p.block("## %s", heading)
		p.table([]string{"Flag", "Meaning"}, sharedRows[heading])
	}
	return p.String()
}

// commandsOf returns cmd, and then every command beneath it that its help shows.
func commandsOf(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			all = append(all, commandsOf(sub)...)
		}
	}
	return all
}

func describe(p *page, cmd *cobra.Command) {
	p.block("## %s", cmd.CommandPath())
	p.block("`%s`", cmd.UseLine())
	if cmd.Long == "" {
		p.block("%s.", prose(cmd.Short))
	}
	p.block("%s", prose(cmd.Long))
	if cmd.Example != "" {
		p.block("```sh\n%s\n```", strings.ReplaceAll(strings.TrimSpace(cmd.Example), "\n  ", "\n"))
	}
}

// flagRow is a flag's spelling and its meaning.
type flagRow [2]string

func flagRows(cmd *cobra.Command) (rows []flagRow) {
	flags := cmd.LocalFlags()
	flags.SortFlags = cmd.Flags().SortFlags
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden || flag.Name == "help" {
			return
		}
		value, usage := pflag.UnquoteUsage(flag)
		spelling := strings.TrimSpace("--" + flag.Name + " " + value)
		if flag.Shorthand != "" {
			spelling = "-" + flag.Shorthand + ", " + spelling
		}
		if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, flag.DefValue) {
			usage += " (default: " + flag.DefValue + ")"
		}
		rows = append(rows, flagRow{code(spelling), prose(usage)})
	})
	return rows
}

// usersByFlag lists, for each flag, the commands that have it.
type usersByFlag map[flagRow][]string

func flagUsers(commands []*cobra.Command) usersByFlag {
	users := usersByFlag{}
	for _, cmd := range commands {
		for _, row := range flagRows(cmd) {
			users[row] = append(users[row], strings.TrimPrefix(cmd.CommandPath(), cmd.Root().Name()+" "))
		}
	}
	return users
}

// sharedHeading returns the heading of the shared table that a flag belongs in, or
// "" if the flag is listed with each command that has it.
func (u usersByFlag) sharedHeading(row flagRow) string {
	alike := 0
	for _, commands := range u {
		if slices.Equal(commands, u[row]) {
			alike++
		}
	}
	if len(u[row]) < 2 || alike < minSharedFlags {
		return ""
	}
	return "Flags of " + strings.Join(u[row], ", ")
}
