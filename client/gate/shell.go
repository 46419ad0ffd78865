package gate

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"
	"runtime"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

const (
	// Linux takes no longer argument for sh -c.
	maxScript = 128 << 10
	// maxFrames bounds the parser's recursion: maxScript parentheses would take 1 GiB of stack.
	maxFrames = 10_000
	// maxDepth bounds scripts within scripts, and wrappers around wrappers.
	maxDepth = 16
	// maxText bounds all the text that is parsed or built for one call. Each
	// cd $PWD$PWD doubles a path, and each eval $PWD can multiply a script.
	maxText = 4 << 20
	// opaque stands for a part of a word that is known only when the script runs.
	opaque = "\x00"
	// home stands for the home directory, wherever that is.
	home             = "/home/~"
	defaultWorkspace = "/workspace"
)

var errTooDeep = errors.New("it is nested too deeply")

// reader follows a script far enough to see which programs it runs, and where.
type reader struct {
	workspace string
	dir       string
	depth     int
	spent     int
	// stdin is what is known of the current command's input. stdout collects its output, or is nil if no program reads that.
	stdin  string
	stdout *strings.Builder
	// substitutions and variables say whether each holds a download.
	substitutions map[syntax.Node]bool
	variables     map[string]bool
	// harm is the first that was found, and unreadable the first failure to look.
	harm       string
	unreadable error
}

// inspect says what known harm a call's command does, if any.
func inspect(call Call) (harm string, unreadable error) {
	r := &reader{
		workspace: path.Clean(cmp.Or(call.Workspace, defaultWorkspace)), stdin: call.Stdin,
		substitutions: map[syntax.Node]bool{}, variables: map[string]bool{downloadVariable: true},
	}
	r.dir = r.workspace
	r.dir = r.resolve(call.Dir)
	r.command(call.Argv)
	r.script(call.Script)
	return r.harm, r.unreadable
}

func (r *reader) found(harm string) { r.harm = cmp.Or(r.harm, harm) }

func (r *reader) failed(err error) { r.unreadable = cmp.Or(r.unreadable, err) }

// charge counts text towards maxText and returns it. Once the bound is passed, it returns
// opaque.
func (r *reader) charge(text string) string {
	if r.spent+len(text) > maxText {
		r.failed(errors.New("it expands to too much text"))
		return opaque
	}
	r.spent += len(text)
	return text
}

// resolve makes a path absolute. It is opaque if any part of it is.
func (r *reader) resolve(name string) string {
	if !path.IsAbs(name) {
		name = r.charge(r.dir) + "/" + name
	}
	if strings.Contains(name, opaque) {
		return opaque
	}
	return r.throughAliases(path.Clean(name))
}

// throughAliases rewrites a path so that it can be compared with the workspace's. A
// workspace at its host path is also reached through /workspace, and may lie in the home
// directory.
func (r *reader) throughAliases(name string) string {
	if rest, ok := strings.CutPrefix(name+"/", defaultWorkspace+"/"); ok && !strings.HasPrefix(r.workspace, defaultWorkspace+"/") {
		return path.Join(r.workspace, rest)
	}
	if rest, ok := strings.CutPrefix(name, home+"/"); ok && strings.HasPrefix(r.workspace, "/home/") {
		return path.Join("/home", strings.Split(r.workspace, "/")[2], rest)
	}
	return name
}

func (r *reader) script(text string) {
	if len(text) > maxScript {
		r.failed(fmt.Errorf("it is longer than %d KiB", maxScript>>10))
		return
	}
	// A shell runs the statements before a syntax error, so they count. The
	// parser drops NUL bytes, which would turn "$X/" in a nested script into "/".
	text = strings.ReplaceAll(r.charge(text), download, "${"+downloadVariable+"}")
	source := shallowReader{strings.NewReader(strings.ReplaceAll(text, opaque, "${_}"))}
	for statement, err := range syntax.NewParser().StmtsSeq(source) {
		if err != nil {
			r.failed(err)
			continue
		}
		r.walk(statement)
	}
}

// shallowReader fails once its caller has recursed too far. The parser has no
// limit of its own, but comes back here for each kilobyte.
type shallowReader struct{ source io.Reader }

func (s shallowReader) Read(p []byte) (int, error) {
	if runtime.Callers(maxFrames, make([]uintptr, 1)) > 0 {
		return 0, errTooDeep
	}
	return s.source.Read(p)
}

func (r *reader) walk(node syntax.Node) {
	syntax.Walk(node, func(node syntax.Node) bool {
		switch n := node.(type) {
		case *syntax.Subshell:
			r.subshell(n.Stmts)
			return false
		case *syntax.CmdSubst:
			r.substitution(n)
			return false
		case *syntax.ProcSubst:
			r.processSubstitution(n)
			return false
		case *syntax.BinaryCmd:
			if n.Op == syntax.Pipe || n.Op == syntax.PipeAll {
				r.withInput(r.capture(func() { r.walk(n.X) }), func() { r.walk(n.Y) })
				return false
			}
		case *syntax.Assign:
			if n.Name != nil {
				r.variables[n.Name.Value] = r.word(n.Value) == download
			}
		case *syntax.CallExpr:
			argv := make([]string, len(n.Args))
			for i, word := range n.Args {
				argv[i] = r.word(word)
			}
			r.command(argv)
		case *syntax.FuncDecl:
			if n.Name != nil && pipesIntoItself(n) {
				r.found("is a fork bomb")
			}
		case *syntax.Stmt:
			r.statement(n)
			return false
		}
		return r.harm == ""
	})
}

func (r *reader) subshell(statements []*syntax.Stmt) {
	defer func(dir string) { r.dir = dir }(r.dir)
	for _, statement := range statements {
		r.walk(statement)
	}
}

// statement reads a command with its redirections.
func (r *reader) statement(statement *syntax.Stmt) {
	input := r.stdin
	// consumer is the >(...) that the output goes to, if there is one.
	var consumer *syntax.ProcSubst
	for _, redirect := range statement.Redirs {
		switch redirect.Op {
		case syntax.Hdoc, syntax.DashHdoc:
			input = r.word(redirect.Hdoc)
		case syntax.WordHdoc:
			input = r.word(redirect.Word)
		case syntax.RdrIn:
			if input = ""; r.word(redirect.Word) == downloadFile {
				input = download
			}
		case syntax.RdrOut, syntax.AppOut, syntax.RdrClob, syntax.RdrAll, syntax.AppAll:
			if p, ok := redirect.Word.Parts[0].(*syntax.ProcSubst); ok && consumer == nil {
				consumer = p
				continue
			}
			r.found(r.overwrites(r.word(redirect.Word)))
		default:
		}
		r.walk(redirect)
	}
	run := func() {
		if statement.Cmd != nil {
			r.withInput(input, func() { r.walk(statement.Cmd) })
		}
	}
	if consumer == nil {
		run()
	} else {
		r.substitute(consumer, consumer.Stmts, r.capture(run))
	}
}

// command looks at one program with its arguments.
func (r *reader) command(argv []string) {
	if len(argv) == 0 {
		return
	}
	if r.depth == maxDepth {
		r.failed(errTooDeep)
		return
	}
	r.depth++
	defer func() { r.depth-- }()

	name, args := path.Base(argv[0]), argv[1:]
	switch name {
	case "cd", "pushd":
		r.dir = r.resolve(destination(split(args).operands))
	case "popd":
		r.dir = opaque
	case "eval":
		r.script(strings.Join(args, " "))
	case "sh", "bash", "dash", "ash", "ksh", "mksh", "zsh":
		defer func(dir string) { r.dir = dir }(r.dir)
		r.shell(args)
	case "source", ".":
		r.shell(args)
	default:
		if inner, ok := unwrap(name, args); !ok {
			r.program(name, args)
		} else if name == "xargs" {
			// Its input becomes arguments.
			r.withInput("", func() { r.command(inner) })
		} else {
			r.command(inner)
		}
	}
	// This comes last, so that a worse harm of the inner command is the one reported.
	r.found(asksForRoot(name, args))
}

// program looks at a program that is neither a shell nor a wrapper.
func (r *reader) program(name string, args []string) {
	if name == download || r.interpretsDownload(name, args) {
		r.found(runsDownload)
	}
	r.found(r.harmOf(name, args))
	r.emit(name, args)
	if name == "find" {
		// With -execdir, each command runs beside a file that was found.
		defer func(dir string) { r.dir = dir }(r.dir)
		r.dir = opaque
		for _, inner := range commandsOfFind(args) {
			r.command(inner)
		}
	}
}

// commandsOfFind returns the commands that find would run.
func commandsOfFind(args []string) (commands [][]string) {
	start := -1
	for i, arg := range args {
		switch {
		case start < 0 && slices.Contains([]string{"-exec", "-execdir", "-ok", "-okdir"}, arg):
			start = i + 1
		case start >= 0 && (arg == ";" || arg == "+"):
			commands, start = append(commands, args[start:i]), -1
		}
	}
	return commands
}

// destination is where cd goes with these operands.
func destination(operands []string) string {
	switch {
	case len(operands) == 0:
		return home
	case operands[0] == "-":
		return opaque
	default:
		return operands[0]
	}
}

// unwrap returns the command that a program such as sudo or env would run.
func unwrap(name string, args []string) (inner []string, ok bool) {
	// valued are the short options that take the next argument.
	var valued string
	switch name {
	case "command":
		if len(args) > 0 && strings.EqualFold(args[0], "-v") {
			return nil, true
		}
	case "builtin", "busybox", "nohup", "setsid", "time":
	case "sudo", "doas":
		valued = "CDghpRTUu"
	case "env":
		valued = "Cu"
	case "exec":
		valued = "a"
	case "nice", "ionice":
		valued = "cn"
	case "stdbuf":
		valued = "eio"
	case "timeout":
		valued = "ks"
	case "xargs":
		valued = "adEILnPs"
	default:
		return nil, false
	}
	for len(args) > 0 && (strings.HasPrefix(args[0], "-") || strings.Contains(args[0], "=")) {
		if len(args[0]) == 2 && strings.Contains(valued, args[0][1:]) && len(args) > 1 {
			args = args[1:]
		}
		args = args[1:]
	}
	if name == "timeout" && len(args) > 0 {
		args = args[1:]
	}
	return args, true
}

// word returns a word without its quotes. Patterns stay as they are.
func (r *reader) word(word *syntax.Word) string {
	if word == nil {
		return ""
	}
	text := r.parts(word.Parts, false)
	if len(word.Parts) > 0 {
		if first, ok := word.Parts[0].(*syntax.Lit); ok && (first.Value == "~" || strings.HasPrefix(first.Value, "~/")) {
			return home + text[1:]
		}
	}
	return text
}

func (r *reader) parts(parts []syntax.WordPart, quoted bool) string {
	var text strings.Builder
	for _, part := range parts {
		switch p := part.(type) {
		case *syntax.Lit:
			text.WriteString(unescape(p.Value, quoted))
		case *syntax.SglQuoted:
			text.WriteString(p.Value)
		case *syntax.DblQuoted:
			text.WriteString(r.parts(p.Parts, true))
		case *syntax.ParamExp:
			text.WriteString(r.variable(p))
		case *syntax.CmdSubst:
			text.WriteString(r.substitution(p))
		case *syntax.ProcSubst:
			text.WriteString(r.processSubstitution(p))
		default:
			text.WriteString(opaque)
		}
	}
	return text.String()
}

// unescape drops the backslashes that a shell would.
func unescape(text string, quoted bool) string {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' && i+1 < len(text) && (!quoted || strings.IndexByte("\"\\$`", text[i+1]) >= 0) {
			i++
		}
		plain.WriteByte(text[i])
	}
	return plain.String()
}

func (r *reader) variable(p *syntax.ParamExp) string {
	switch {
	case p.Param == nil || p.Length || p.Excl || !keepsValue(p.Exp) || p.Repl != nil || p.Slice != nil:
		return opaque
	case r.variables[p.Param.Value]:
		return download
	case p.Param.Value == "SHELL":
		return "/bin/sh"
	case p.Param.Value == "HOME":
		return home
	case p.Param.Value == "PWD":
		return r.charge(r.dir)
	default:
		return opaque
	}
}

// keepsValue reports whether an expansion leaves a variable that is set as it is, as ${HOME:?} does.
func keepsValue(e *syntax.Expansion) bool {
	return e == nil || slices.Contains([]syntax.ParExpOperator{
		syntax.ErrorUnset, syntax.ErrorUnsetOrNull, syntax.DefaultUnset, syntax.DefaultUnsetOrNull,
	}, e.Op)
}

// substitution returns the output of $(pwd), download for a download, and opaque for any other command.
func (r *reader) substitution(s *syntax.CmdSubst) string {
	if r.substitute(s, s.Stmts, "") {
		return download
	}
	if len(s.Stmts) == 1 {
		if call, ok := s.Stmts[0].Cmd.(*syntax.CallExpr); ok && len(call.Args) > 0 && call.Args[0].Lit() == "pwd" {
			return r.charge(r.dir)
		}
	}
	return opaque
}

func pipesIntoItself(function *syntax.FuncDecl) (found bool) {
	recurses := func(statement *syntax.Stmt) bool {
		call, ok := statement.Cmd.(*syntax.CallExpr)
		return ok && len(call.Args) > 0 && call.Args[0].Lit() == function.Name.Value
	}
	syntax.Walk(function.Body, func(node syntax.Node) bool {
		if pipe, ok := node.(*syntax.BinaryCmd); ok && pipe.Op == syntax.Pipe && recurses(pipe.X) && recurses(pipe.Y) {
			found = true
		}
		// A nested function is checked when the walk reaches its own declaration.
		_, nested := node.(*syntax.FuncDecl)
		return !found && !nested
	})
	return found
}
