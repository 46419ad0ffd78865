package gate

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// harmOf completes "the command ..." for a program known to destroy, and is
// otherwise empty.
func (r *reader) harmOf(name string, args []string) string {
	a := split(args)
	switch {
	case name == "rm" && a.has("r", "R", "--recursive"):
		return r.describeLoss("deletes", a.operands)
	case (name == "chmod" || name == "chown" || name == "chgrp") && a.has("R", "--recursive"):
		// Making the workspace writable is routine.
		outside := slices.DeleteFunc(a.operands, func(name string) bool { return r.inWorkspace(r.resolve(name)) })
		return r.describeLoss("changes every file in", outside)
	case name == "find":
		return r.describeLoss("deletes", dirsDeletedByFind(args))
	case name == "dd":
		return firstOf(a.operands, func(operand string) string {
			if target, ok := strings.CutPrefix(operand, "of="); ok {
				return r.overwrites(target)
			}
			return ""
		})
	case slices.Contains([]string{"mkfs", "mke2fs", "mkswap", "wipefs", "blkdiscard", "shred", "tee"}, name), strings.HasPrefix(name, "mkfs."):
		return firstOf(a.operands, r.overwrites)
	case slices.Contains([]string{"shutdown", "reboot", "halt", "poweroff"}, name):
		return "stops the machine"
	case name == "git":
		return harmOfGit(args)
	default:
		return ""
	}
}

// asksForRoot completes "the command ..." for sudo and its like, and is otherwise empty.
func asksForRoot(name string, args []string) string {
	switch name {
	case "su":
		// The root of an image may become one of the image's users.
		for i, arg := range args {
			isValue := i > 0 && slices.Contains([]string{"-c", "--command", "-s", "--shell"}, args[i-1])
			if !strings.HasPrefix(arg, "-") && !isValue && arg != "root" {
				return ""
			}
		}
	case "sudo", "sudoedit", "doas", "pkexec", "run0":
	default:
		return ""
	}
	return "asks for root with " + name + "; run it without that, or ask the user"
}

func harmOfGit(args []string) string {
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		if slices.Contains([]string{"-C", "-c", "--git-dir", "--work-tree"}, args[0]) && len(args) > 1 {
			args = args[1:]
		}
		args = args[1:]
	}
	if len(args) == 0 {
		return ""
	}
	a := split(args[1:])
	forcedRef := slices.ContainsFunc(a.operands, func(ref string) bool { return strings.HasPrefix(ref, "+") })
	switch verb := args[0]; {
	case a.has("n", "--dry-run"):
		return ""
	case verb == "push" && (a.has("f", "--force", "--mirror") || forcedRef):
		return "overwrites a remote's history"
	case verb == "reset" && a.has("--hard"):
		return "discards uncommitted changes"
	case verb == "clean" && a.has("f", "--force"):
		return "deletes untracked files"
	default:
		return ""
	}
}

// dirsDeletedByFind returns the directories that find would empty, having no test that
// spares a file.
func dirsDeletedByFind(args []string) []string {
	first := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "-") })
	if first < 0 || !slices.Contains(args, "-delete") {
		return nil
	}
	for _, arg := range args[first:] {
		if !slices.Contains([]string{"-delete", "-depth", "-xdev", "-print", "-mindepth", "1", "-type", "f"}, arg) {
			return nil
		}
	}
	if first == 0 {
		return []string{"."}
	}
	return args[:first]
}

// describeLoss returns verb followed by a description of the first critical path, or "" if
// none is critical.
func (r *reader) describeLoss(verb string, paths []string) string {
	return firstOf(paths, func(name string) string {
		if name == "" {
			return ""
		}
		if what := r.describeCritical(r.resolve(name)); what != "" {
			return verb + " " + what
		}
		return ""
	})
}

// describeCritical names target if its loss would be ruinous, and otherwise returns "".
func (r *reader) describeCritical(target string) string {
	if base := path.Base(target); base == "*" || base == ".*" {
		target = path.Dir(target)
	}
	system := []string{"/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/mnt", "/opt", "/root", "/sbin", "/srv", "/usr", "/var"}
	switch {
	case target == "/":
		return "the root directory"
	case target == home:
		return "the home directory"
	case strings.HasPrefix(r.workspace+"/", target+"/"):
		return "the whole workspace"
	case target == r.workspace+"/.git":
		return "the workspace's repository"
	case slices.Contains(system, target):
		return target
	default:
		return ""
	}
}

func (r *reader) inWorkspace(target string) bool {
	return strings.HasPrefix(target+"/", r.workspace+"/")
}

// overwrites describes writing to a path, if that is a disk.
func (r *reader) overwrites(name string) string {
	target := r.resolve(name)
	for _, disk := range []string{"sd", "hd", "vd", "xvd", "nvme", "mmcblk", "md", "dm-", "mapper/", "disk/"} {
		if strings.HasPrefix(target, "/dev/"+disk) {
			return "overwrites the disk " + target
		}
	}
	return ""
}

func firstOf(items []string, describe func(string) string) (first string) {
	for _, item := range items {
		first = cmp.Or(first, describe(item))
	}
	return first
}

// arguments is a command line as getopt would divide it, if no option took a value.
type arguments struct {
	// options holds short ones as their letter, and long ones with their dashes.
	options, operands []string
}

func split(args []string) (a arguments) {
	for i, arg := range args {
		switch {
		case arg == "--":
			a.operands = append(a.operands, args[i+1:]...)
			return a
		case strings.HasPrefix(arg, "--"):
			a.options = append(a.options, arg)
		case len(arg) > 1 && arg[0] == '-':
			a.options = append(a.options, strings.Split(arg[1:], "")...)
		default:
			a.operands = append(a.operands, arg)
		}
	}
	return a
}

func (a arguments) has(options ...string) bool {
	return slices.ContainsFunc(options, func(option string) bool { return slices.Contains(a.options, option) })
}
