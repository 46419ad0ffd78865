package carried

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// Operation takes the files that git keeps during a merge, a rebase or the like, by their names in the git
// directory. It returns them without whatever could make git run a program or write elsewhere when
// the user goes on, unless the host's files have that already. It names the files that it has cut.
func Operation(files, host map[string]string) (safe map[string]string, cut []string) {
	safe = map[string]string{}
	for name, text := range files {
		accepts, known := lineRule(name)
		if old, ok := host[name]; ok && old == text || known && accepts == nil {
			safe[name] = text
			continue
		}
		if !known {
			if name == "rebase-merge/gpg_sign_opt" {
				cut = append(cut, name)
			}
			continue
		}
		var kept strings.Builder
		hostsLines := strings.Split(host[name], "\n")
		for line := range strings.Lines(text) {
			if bare := strings.TrimSuffix(line, "\n"); accepts(bare) || slices.Contains(hostsLines, bare) {
				kept.WriteString(line)
			}
		}
		if kept.Len() < len(text) && !strings.HasSuffix(name, ".backup") && !strings.HasSuffix(name, "/done") {
			cut = append(cut, name)
		}
		if kept.Len() > 0 || text == "" || path.Base(name) != "strategy" {
			safe[name] = kept.String()
		}
	}
	for name, text := range safe {
		if dir, base := path.Split(name); base == "update-refs" {
			if safe[name] = withoutDeletions(text, safe[dir+"git-rebase-todo"]); safe[name] != text && !slices.Contains(cut, name) {
				cut = append(cut, name)
			}
		}
	}
	return safe, cut
}

// withoutDeletions filters the file update-refs, which has three lines for a branch: its name, its old
// commit and its new one. That is zero until the rebase reaches the branch's line in todo. Without
// such a line it stays zero, and git deletes the branch with its reflog.
func withoutDeletions(records, todo string) string {
	var kept strings.Builder
	steps := map[string]bool{}
	for step := range strings.SplitSeq(todo, "\n") {
		steps[step] = true
	}
	for record := range slices.Chunk(slices.Collect(strings.Lines(records)), 3) {
		branch := strings.TrimSuffix(record[0], "\n")
		// Git reads only as many digits as an id has.
		if len(record) == 3 && (!strings.HasPrefix(record[2], strings.Repeat("0", 40)) || steps["update-ref "+branch] || steps["u "+branch]) {
			kept.WriteString(strings.Join(record, ""))
		}
	}
	return kept.String()
}

// NamesCommits reports whether a file of an operation may name commits that git needs to go on.
func NamesCommits(name string) bool {
	accepts, _ := lineRule(name)
	return accepts != nil
}

// lineRule returns the test for each line of one of an operation's files, or nil for a file that
// is only data. known is false for a file that is left out, which a later git might obey.
func lineRule(name string) (accepts func(line string) bool, known bool) {
	const strategies = `(ort|recursive|resolve|octopus|ours|subtree)`
	matching := func(pattern string) (func(string) bool, bool) {
		return regexp.MustCompile(`^(` + pattern + `)?$`).MatchString, true
	}
	dir, base := path.Split(name)
	switch base {
	case "git-rebase-todo", "git-rebase-todo.backup", "done", "todo":
		return matching(`[ \t]*(#.*|(pick|p|revert|reword|r|edit|e|squash|s|fixup|f|drop|d|label|l|reset|t|merge|m)[ \t].*|(update-ref|u) refs/heads/.*|break|b|noop)?`)
	case "strategy":
		return matching(strategies)
	case "strategy_opts", "apply-opt":
		return matching(`( *["']?(--)?(ours|theirs|patience|histogram|(no-)?renormalize|no-renames|find-renames(=\d+%?)?|diff-algorithm=\w+|ignore-[a-z-]+|whitespace=[a-z-]+|-[Cp]\d+)["']?)* *`)
	case "opts":
		return matching(`\[options\]|\t(no-commit|edit|allow-empty|allow-empty-message|drop-redundant-commits|keep-redundant-commits|signoff|record-origin|allow-ff|` +
			`mainline|allow-rerere-auto|default-msg-cleanup|strategy-option) = [\w=-]+|\tstrategy = ` + strategies)
	case "author-script":
		return matching(`GIT_AUTHOR_(NAME|EMAIL|DATE)='([^']|'\\[!']')*'`)
	case "head-name":
		return matching(`refs/heads/\S+|detached HEAD`)
	case "update-refs":
		return matching(`refs/heads/\S+|[0-9a-f]+`)
	case "refs-to-delete":
		return matching(`refs/rewritten/\S+`)
	case "BISECT_START", "BISECT_TERMS":
		return matching(`[^-\s]\S*`)
	case "BISECT_NAMES":
		return matching(`( '(--|\w[\w./-]*)')*`)
	case "MERGE_HEAD", "onto", "orig-head", "head", "amend", "stopped-sha", "squash-onto", "autostash", "abort-safety", "original-commit",
		"rewritten", "rewritten-list", "rewritten-pending":
		return matching(`[0-9a-f ]+`)
	case "interactive", "msgnum", "end", "message", "message-squash", "message-fixup", "current-fixups", "patch", "quiet", "verbose", "signoff",
		"reschedule-failed-exec", "no-reschedule-failed-exec", "drop_redundant_commits", "keep_redundant_commits", "cdate_is_adate", "ignore_date",
		"allow_rerere_autoupdate", "dropped", "next", "last", "keep", "messageid", "scissors", "sign", "threeway", "utf8", "applying", "rebasing",
		"final-commit", "info", "msg", "quoted-cr", "rerere-autoupdate", "dirtyindex":
		return nil, true
	}
	// git am numbers its patches.
	return nil, dir == "" || dir == "rebase-apply/" && strings.Trim(base, "0123456789") == ""
}
