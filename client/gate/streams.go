package gate

import (
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// The reader follows text from one program to the next, so that it knows what a shell is given to run.
const (
	// download stands for text that comes from the network, and downloadFile for the name
	// that <(...) gives to such text.
	download     = opaque + "\x01"
	downloadFile = opaque + "\x02"
	// downloadVariable stands for a download in a nested script.
	downloadVariable = "_download"

	runsDownload = "runs a download as a script; save it to a file, read that, and then run it"
)

// capture calls run, and returns what is known of the output of the commands that it reads.
func (r *reader) capture(run func()) string {
	defer func(outer *strings.Builder) { r.stdout = outer }(r.stdout)
	r.stdout = &strings.Builder{}
	run()
	return r.stdout.String()
}

// withInput calls run with input as the standard input of the commands that it reads.
func (r *reader) withInput(input string, run func()) {
	defer func(outer string) { r.stdin = outer }(r.stdin)
	r.stdin = input
	run()
}

// substitute reads the statements of $(...) or <(...), and reports whether their output holds a
// download. Both the word that has a substitution and the walk ask, so the answer is kept.
func (r *reader) substitute(node syntax.Node, statements []*syntax.Stmt, input string) bool {
	if _, known := r.substitutions[node]; !known {
		output := r.capture(func() { r.withInput(input, func() { r.subshell(statements) }) })
		r.substitutions[node] = strings.Contains(output, download)
	}
	return r.substitutions[node]
}

// processSubstitution returns the word that <(...) or >(...) stands for.
func (r *reader) processSubstitution(p *syntax.ProcSubst) string {
	input := ""
	if p.Op == syntax.CmdOut {
		input = r.stdin // As with tee.
	}
	if r.substitute(p, p.Stmts, input) {
		return downloadFile
	}
	return opaque
}

// emit records what is known of a program's output. Any filter passes a download on.
func (r *reader) emit(name string, args []string) {
	if r.stdout == nil {
		return
	}
	switch {
	case name == "echo":
		for len(args) > 0 && slices.Contains([]string{"-n", "-e", "-E"}, args[0]) {
			args = args[1:]
		}
		r.stdout.WriteString(r.charge(strings.Join(args, " ") + "\n"))
	case name == "cat" && len(args) == 0:
		r.stdout.WriteString(r.charge(r.stdin))
	case slices.Contains([]string{"curl", "wget", "wget2", "fetch", "http", "https", "xh"}, name),
		name == "printf" && slices.Contains(args, download), slices.Contains(args, downloadFile), strings.Contains(r.stdin, download):
		r.stdout.WriteString(download + "\n")
	}
}

// shell reads the script that sh and its like, or the builtin source, would run.
func (r *reader) shell(args []string) {
	var options []string
	for len(args) > 0 && (strings.HasPrefix(args[0], "-") || strings.HasPrefix(args[0], "+")) {
		option := args[0]
		if args = args[1:]; option == "-" || option == "--" {
			break
		}
		options = append(options, option)
		valued := option == "--rcfile" || option == "--init-file" || !strings.HasPrefix(option, "--") && strings.ContainsAny(option, "oO")
		if valued && len(args) > 0 {
			args = args[1:]
		}
	}
	switch given := split(options); {
	case given.has("n", "--version", "--help"):
	case given.has("c"):
		if len(args) > 0 {
			r.script(args[0])
		}
	case given.has("s"), len(args) == 0, isStdin(args[0]):
		script := r.stdin
		r.withInput("", func() { r.script(script) })
	case args[0] == downloadFile:
		r.found(runsDownload)
	}
}

func isStdin(name string) bool {
	return slices.Contains([]string{"-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"}, name)
}

// interpretsDownload reports whether a program is the interpreter of a language that the reader
// cannot parse, and its script is a download.
func (r *reader) interpretsDownload(name string, args []string) bool {
	if !slices.Contains([]string{"fish", "csh", "tcsh", "pwsh", "python", "perl", "ruby", "node", "php"}, strings.TrimRight(name, "0123456789.")) {
		return false
	}
	for i, arg := range args {
		if isStdin(arg) || arg == "--" && strings.HasPrefix(name, "php") {
			break
		}
		if !strings.HasPrefix(arg, "-") {
			// This is the script's file, or its text after an option such as -c.
			return arg == downloadFile && i == 0 || arg == download
		}
		// The script is joined to its option, as in -mjson.tool or -pe's/a/b/'.
		if len(arg) > len("-abc") && (!strings.HasPrefix(arg, "--") || strings.HasPrefix(arg, "--eval=")) {
			return false
		}
	}
	return strings.Contains(r.stdin, download)
}
