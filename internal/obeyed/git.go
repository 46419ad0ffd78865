package obeyed

import (
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/gitconfig"
)

// HookNames returns the names of git's hooks.
func HookNames() []string {
	return strings.Fields(`applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
		post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
		reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate fsmonitor-watchman post-index-change
		p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit`)
}

// general returns a key with * for its subsection.
func general(key string) string {
	if first, last := strings.IndexByte(key, '.'), strings.LastIndexByte(key, '.'); first != last {
		return key[:first] + ".*" + key[last:]
	}
	return key
}

// isHarmless reports whether a setting can make git run no program, obey no other
// file, and reach no host unasked.
func isHarmless(s gitconfig.Setting) bool {
	switch key := general(s.Key); key {
	case "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase", "core.precomposeunicode",
		"core.symlinks", "core.autocrlf", "core.eol", "core.safecrlf", "core.sparsecheckout", "core.sparsecheckoutcone", "core.quotepath",
		"core.untrackedcache", "core.longpaths", "core.abbrev", "core.checkstat", "core.trustctime", "core.whitespace", "core.compression",
		"extensions.objectformat", "extensions.refstorage", "extensions.worktreeconfig", "extensions.relativeworktrees",
		"remote.*.fetch", "remote.*.tagopt", "remote.*.mirror", "remote.*.prune", "remote.*.gh-resolved",
		"branch.*.merge", "branch.*.rebase", "branch.*.description", "branch.*.vscode-merge-base", "branch.*.gh-merge-base", "branch.autosetuprebase",
		"submodule.active", "submodule.*.active", "submodule.*.branch", "submodule.*.ignore", "submodule.*.shallow",
		"user.name", "user.email", "init.defaultbranch", "pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "fetch.prune",
		"merge.conflictstyle", "merge.ff", "rebase.autostash", "rebase.autosquash", "rerere.enabled", "diff.algorithm", "diff.renames",
		"gc.auto", "maintenance.auto", "index.sparse", "index.version", "feature.manyfiles", "color.ui", "lfs.repositoryformatversion", "lfs.*.access":
		return true
	case "remote.*.url", "remote.*.pushurl", "submodule.*.url", "branch.*.remote", "branch.*.pushremote", "remote.pushdefault":
		return isPlainURL(s.Value)
	case "commit.gpgsign", "tag.gpgsign", "core.fsmonitor":
		return s.Value == "false"
	default:
		return strings.HasPrefix(key, "advice.")
	}
}

// isPlainURL is false for an address that git would hand to a remote helper, or ssh take for an option.
func isPlainURL(url string) bool {
	scheme, rest, hasScheme := strings.Cut(url, "://")
	if !hasScheme {
		scheme, rest = "file", url
	}
	before, _, _ := strings.Cut(url, "/")
	return slices.Contains([]string{"https", "http", "ssh", "git", "file"}, scheme) && !strings.HasPrefix(rest, "-") &&
		!strings.Contains(rest, "@-") && !strings.Contains(before, "::") && !strings.ContainsFunc(url, func(r rune) bool { return r < ' ' })
}

// HarmlessChange reports whether two versions of a git config differ in harmless settings alone.
func HarmlessChange(before, after string) bool {
	// These are where two parsers are most likely to differ.
	if strings.ContainsFunc(after, func(r rune) bool { return r < ' ' && r != '\n' && r != '\t' }) || strings.Contains(after+"\n", "\\\n") {
		return false
	}
	var rest [2][]gitconfig.Setting
	for i, text := range []string{before, after} {
		settings, err := gitconfig.Parse(text)
		if err != nil {
			return false
		}
		rest[i] = slices.DeleteFunc(settings, isHarmless)
	}
	return slices.Equal(rest[0], rest[1])
}

// IsInclude reports whether a key names a further config file.
func IsInclude(key string) bool { return key == "include.path" || general(key) == "includeif.*.path" }

// GitTargets returns the paths that a setting has git run: a directory of hooks, or
// the words of a command that name files. Each is absolute, or relative to the worktree.
func GitTargets(s gitconfig.Setting) (hooks string, programs []string) {
	switch general(s.Key) {
	case "core.hookspath":
		return s.Value, nil
	case "core.fsmonitor", "core.sshcommand", "core.pager", "core.editor", "core.askpass", "core.gitproxy", "core.alternaterefscommand",
		"sequence.editor", "diff.external", "diff.*.command", "diff.*.textconv", "merge.*.driver", "filter.*.clean", "filter.*.smudge",
		"filter.*.process", "credential.helper", "credential.*.helper", "gpg.program", "gpg.*.program", "hook.*.command", "interactive.difffilter":
		for _, word := range strings.FieldsFunc(s.Value, func(r rune) bool { return strings.ContainsRune(" \t\n\"'!;|&()", r) }) {
			if word[0] != '-' && (strings.Contains(word, "/") || path.Ext(word) != "") {
				programs = append(programs, word)
			}
		}
	}
	return "", programs
}

// GitPatterns returns the patterns for a setting's relative paths. They match at any
// depth, since the setting applies in each of a repository's worktrees.
func GitPatterns(s gitconfig.Setting) (patterns []string) {
	hooks, programs := GitTargets(s)
	if hooks != "" {
		for _, name := range HookNames() {
			programs = append(programs, hooks+"/"+name)
		}
	}
	for _, program := range programs {
		if pattern := Literal(path.Clean(program)); !path.IsAbs(program) && program[0] != '~' && Check(pattern) == nil {
			patterns = append(patterns, pattern)
		}
	}
	return patterns
}
