package obeyed

import (
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitconfig"
)

const letters = "abcdefghijklmnopqrstuvwxyz"

// HookNames returns the names of git's hooks.
func HookNames() []string {
	return strings.Fields(`applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
		post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update receive-report
		reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate fsmonitor-watchman post-index-change
		p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit`)
}

// general returns a key with * in place of its subsection, as in remote.*.url.
func general(key string) string {
	if first, last := strings.IndexByte(key, '.'), strings.LastIndexByte(key, '.'); first != last {
		return key[:first] + ".*" + key[last:]
	}
	return key
}

// subsection returns the middle of a key, such as a remote's name.
func subsection(key string) string {
	if first, last := strings.IndexByte(key, '.'), strings.LastIndexByte(key, '.'); first != last {
		return key[first+1 : last]
	}
	return ""
}

// isHarmless reports whether a setting can make git run no program, obey no other
// file, and reach no host unasked.
func isHarmless(s gitconfig.Setting) bool {
	key := general(s.Key)
	// Git passes a subsection's name to its own commands, and uses the name of a remote
	// that has no URL as its URL.
	if name := subsection(s.Key); strings.HasPrefix(name, "-") || strings.HasPrefix(key, "remote.*.") && !isPlainURL(name) {
		return false
	}
	switch key {
	case "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase", "core.precomposeunicode",
		"core.symlinks", "core.autocrlf", "core.eol", "core.safecrlf", "core.sparsecheckout", "core.sparsecheckoutcone", "core.quotepath",
		"core.untrackedcache", "core.longpaths", "core.abbrev", "core.checkstat", "core.trustctime", "core.whitespace", "core.compression",
		"extensions.objectformat", "extensions.worktreeconfig", "extensions.relativeworktrees", "worktree.userelativepaths",
		"remote.*.fetch", "remote.*.tagopt", "remote.*.mirror", "remote.*.prune", "remote.*.followremotehead", "remote.*.gh-resolved",
		"branch.*.merge", "branch.*.rebase", "branch.*.description", "branch.*.vscode-merge-base", "branch.*.gh-merge-base", "branch.autosetuprebase",
		"submodule.active", "submodule.*.active", "submodule.*.branch", "submodule.*.ignore", "submodule.*.shallow",
		"user.name", "user.email", "init.defaultbranch", "pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "fetch.prune",
		"merge.conflictstyle", "merge.ff", "rebase.autostash", "rebase.autosquash", "rerere.enabled", "diff.algorithm", "diff.renames",
		"gc.auto", "maintenance.auto", "index.sparse", "index.version", "feature.manyfiles", "color.ui", "lfs.repositoryformatversion", "lfs.*.access",
		"lfs.*.locksverify":
		return true
	case "remote.*.url", "remote.*.pushurl", "submodule.*.url", "branch.*.remote", "branch.*.pushremote", "remote.pushdefault":
		return isPlainURL(s.Value)
	case "extensions.refstorage":
		// After a format's name may come a directory, in which git would write the refs.
		return s.Value == "files" || s.Value == "reftable"
	case "submodule.*.update":
		return slices.Contains([]string{"checkout", "rebase", "merge", "none"}, s.Value)
	case "commit.gpgsign", "tag.gpgsign", "core.fsmonitor":
		return s.Value == "false"
	default:
		return strings.HasPrefix(key, "advice.")
	}
}

// isPlainURL is false for an address that git would hand to a remote helper, or ssh take for
// an option or pass to a shell. It is false for the empty one too, which cancels those before it.
func isPlainURL(url string) bool {
	if url == "" || url[0] == '-' || strings.ContainsFunc(url, func(r rune) bool { return r < ' ' }) {
		return false
	}
	scheme, rest, hasScheme := strings.Cut(url, "://")
	if !hasScheme {
		// It is a path, or host:path.
		first, _, _ := strings.Cut(url, "/")
		colon := strings.LastIndexByte(first, ':')
		return colon < 0 || !strings.Contains(first, "::") && isPlainHost(first[:colon])
	}
	host, _, _ := strings.Cut(rest, "/")
	switch scheme {
	case "https", "http", "file":
		return true
	case "ssh", "git":
		return isPlainHost(host)
	}
	return false
}

// isPlainHost reports whether user@host:port is safe for a ProxyCommand to put in a command line.
func isPlainHost(host string) bool {
	for part := range strings.FieldsFuncSeq(host, func(r rune) bool { return strings.ContainsRune("@:[]", r) }) {
		if part[0] == '-' || strings.Trim(strings.ToLower(part), letters+"0123456789.-_+") != "" {
			return false
		}
	}
	return true
}

// mustStay returns the settings of a config that a change must leave as they are.
func mustStay(settings []gitconfig.Setting) []gitconfig.Setting {
	// A harmless value may override a harmful one, so all values of such a key must stay.
	keys := map[string]bool{}
	for _, s := range settings {
		keys[s.Key] = keys[s.Key] || !isHarmless(s)
		// Any command in a partial clone may fetch from its remote.
		switch general(s.Key) {
		case "remote.*.promisor", "remote.*.partialclonefilter":
			keys["remote."+subsection(s.Key)+".url"] = true
		case "extensions.partialclone":
			keys["remote."+s.Value+".url"] = true
		}
	}
	return slices.DeleteFunc(settings, func(s gitconfig.Setting) bool { return !keys[s.Key] })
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
		rest[i] = mustStay(settings)
	}
	return slices.Equal(rest[0], rest[1])
}

// IsInclude reports whether a key names a further config file.
func IsInclude(key string) bool { return key == "include.path" || general(key) == "includeif.*.path" }

// GitTargets returns the paths that a setting has git run: a directory of hooks, or
// the words of a command that name files. Each is absolute, or relative to the worktree.
func GitTargets(s gitconfig.Setting) (hooks string, programs []string) {
	key := general(s.Key)
	if strings.HasPrefix(key, "pager.") {
		key = "core.pager"
	}
	switch key {
	case "core.hookspath":
		return strings.TrimPrefix(s.Value, ":(optional)"), nil
	case "core.fsmonitor", "core.sshcommand", "core.pager", "core.editor", "core.askpass", "core.gitproxy", "core.alternaterefscommand",
		"sequence.editor", "diff.external", "diff.*.command", "diff.*.textconv", "merge.*.driver", "filter.*.clean", "filter.*.smudge",
		"filter.*.process", "credential.helper", "credential.*.helper", "gpg.program", "gpg.*.program", "gpg.*.defaultkeycommand",
		"hook.*.command", "interactive.difffilter", "remote.*.uploadpack", "remote.*.receivepack", "uploadpack.packobjectshook",
		"gc.recentobjectshook", "trailer.*.cmd", "trailer.*.command", "submodule.*.update",
		"difftool.*.cmd", "difftool.*.path", "mergetool.*.cmd", "mergetool.*.path":
		return "", filesIn(strings.TrimPrefix(s.Value, ":(optional)"))
	}
	return "", nil
}

// filesIn returns the words of a shell command that look like files. A version, as in python3.12, is no extension.
func filesIn(command string) (files []string) {
	command = strings.NewReplacer("$(git rev-parse --show-toplevel)", ".", "$PWD", ".", "${PWD}", ".", "$HOME", "~", "${HOME}", "~", `"`, "", "'", "").Replace(command)
	for word := range strings.FieldsFuncSeq(command, func(r rune) bool { return strings.ContainsRune(" \t\n!;|&()<`", r) }) {
		if word[0] != '-' && (strings.Contains(word, "/") || strings.ContainsAny(strings.ToLower(path.Ext(word)), letters)) {
			files = append(files, word)
		}
	}
	return files
}

// GitPatterns returns the patterns for a setting's relative paths. They match at any
// depth, since the setting applies in each of a repository's worktrees.
//
// Git goes into a submodule's place unasked, even among packages, and a .git file there can give it
// this config. Only the hooks that many packages ship, which need a commit or push in that place, are left alone there.
func GitPatterns(s gitconfig.Setting) (patterns []string) {
	hooks, programs := GitTargets(s)
	if hooks != "" {
		for _, name := range HookNames() {
			programs = append(programs, hooks+"/"+name)
		}
	}
	for _, program := range programs {
		if pattern := Literal(path.Clean(program)); !path.IsAbs(program) && program[0] != '~' && Check(pattern) == nil {
			if hooks == "" || !slices.Contains([]string{"pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-push"}, path.Base(program)) {
				pattern = inPackagesToo + pattern
			}
			patterns = append(patterns, pattern)
		}
	}
	return patterns
}
