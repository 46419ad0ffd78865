// Package carried decides which of git's settings and state files pass between the host and a sandbox.
// A setting goes in only if it holds no credential. Anything comes out only if it can neither run a
// program nor send a credential anywhere new. The package is pure, and is used by the git helper.
package carried

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// split returns a key with * in place of its subsection, as in remote.*.url, and that subsection.
func split(key string) (general, subsection string) {
	first, last := strings.IndexByte(key, '.'), strings.LastIndexByte(key, '.')
	if first == last {
		return key, ""
	}
	return key[:first] + ".*" + key[last:], key[first+1 : last]
}

// IsSparse reports whether a key belongs to a sparse checkout.
func IsSparse(key string) bool {
	return key == "core.sparsecheckout" || key == "core.sparsecheckoutcone" || key == "index.sparse"
}

// IsIdentity reports whether a key has the user's name or address.
func IsIdentity(key string) bool {
	return slices.Contains([]string{"user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email"}, key)
}

// isHabit reports whether a key, in its general form, is one of the user's identity and habits.
func isHabit(general string) bool {
	switch general {
	case "init.defaultbranch", "core.autocrlf", "core.eol", "core.safecrlf", "core.filemode", "core.quotepath", "core.whitespace", "core.abbrev",
		"pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "push.followtags", "fetch.prune",
		"merge.ff", "merge.conflictstyle", "merge.log", "merge.autostash", "merge.renames", "rerere.enabled", "rerere.autoupdate",
		"rebase.autostash", "rebase.autosquash", "rebase.updaterefs", "commit.verbose", "commit.cleanup", "format.signoff",
		"diff.algorithm", "diff.renames", "diff.colormoved", "color.ui", "log.date", "log.decorate", "log.follow", "tag.sort",
		"branch.sort", "branch.autosetupmerge", "branch.autosetuprebase", "checkout.defaultremote",
		"branch.*.description", "branch.*.vscode-merge-base", "branch.*.gh-merge-base":
		return true
	}
	return IsIdentity(general) || IsSparse(general) || strings.HasPrefix(general, "advice.")
}

// isTracking reports whether a key, in its general form, says what to fetch or follow, and names no address.
func isTracking(general string) bool {
	switch general {
	case "remote.*.fetch", "remote.*.tagopt", "remote.*.prune", "remote.*.gh-resolved", "branch.*.merge", "branch.*.rebase":
		return true
	}
	return false
}

// namesRemote reports whether the value of a key, in its general form, is a remote's name or a URL.
func namesRemote(general string) bool {
	return general == "branch.*.remote" || general == "branch.*.pushremote" || general == "remote.pushdefault"
}

// Effective returns settings without those habits that a later value overrides, as one in config.worktree
// does. Git refuses to change a habit that has two values in one file.
func Effective(settings []gitconfig.Setting) (effective []gitconfig.Setting) {
	seen := map[string]bool{}
	for _, s := range slices.Backward(settings) {
		if general, _ := split(s.Key); !seen[s.Key] || !isHabit(general) {
			seen[s.Key], effective = true, append(effective, s)
		}
	}
	slices.Reverse(effective)
	return effective
}

// Inward returns those of the host's settings that a sandbox is shown: the remotes without their
// credentials, and with habits also the user's identity, habits and aliases.
func Inward(settings []gitconfig.Setting, habits bool) (shown []gitconfig.Setting) {
	for _, s := range Effective(settings) {
		general, subsection := split(s.Key)
		// A remote may be named by its URL.
		name, ok := WithoutLogin(subsection)
		if ok = ok && name == subsection; general == "url.*.insteadof" || general == "url.*.pushinsteadof" {
			s.Key, ok = "url."+name+strings.TrimPrefix(general, "url.*"), name != ""
		}
		switch {
		case !ok:
		case general == "remote.*.url", general == "remote.*.pushurl", namesRemote(general), strings.HasPrefix(general, "url.*."), habits && general == "submodule.*.url":
			s.Value, ok = WithoutLogin(s.Value)
		case isTracking(general), general == "remote.*.push":
		case strings.HasPrefix(general, "alias."):
			ok = habits && !strings.HasPrefix(s.Value, "!") && !MayHoldSecret(s.Value)
		default:
			// On the host, an active submodule would be fetched from the URL in .gitmodules, so these only go in.
			ok = habits && (isHabit(general) || slices.Contains([]string{"submodule.active", "submodule.*.active", "submodule.recurse", "core.commentchar"}, general))
		}
		if ok {
			shown = append(shown, s)
		}
	}
	return shown
}

// MayLeave reports whether a sandbox may give a key these values in the host's config.
// No values remove the key. remotes are the names of the host's remotes.
func MayLeave(key string, values, remotes []string) bool {
	general, subsection := split(key)
	if strings.HasPrefix(subsection, "-") || strings.HasPrefix(general, "remote.*.") && !slices.Contains(remotes, subsection) {
		return false
	}
	// These decide what the user's next push sends, and where. Even removing one may uncover a wider global value.
	if strings.HasPrefix(general, "push.") || general == "remote.pushdefault" {
		return false
	}
	// Without this, git remote remove would leave the host a remote that fetches nothing.
	if general == "remote.*.fetch" && len(values) == 0 {
		return false
	}
	return (isHabit(general) || isTracking(general) || namesRemote(general)) && !slices.ContainsFunc(values, func(value string) bool {
		switch {
		case strings.ContainsFunc(value, func(r rune) bool { return r < ' ' && r != '\n' && r != '\t' }):
			return true
		case namesRemote(general):
			return value != "." && !slices.Contains(remotes, value)
		case general == "remote.*.fetch":
			// Any other destination would let the next fetch overwrite branches.
			_, destination, _ := strings.Cut(value, ":")
			return !strings.HasPrefix(destination, "refs/remotes/"+subsection+"/")
		case general == "branch.*.merge":
			return !strings.HasPrefix(value, "refs/")
		}
		return false
	})
}

// WithoutLogin returns a URL or a path without the credentials that it may have. It returns
// "" and false for an address that git would hand to another program, which could hold anything.
func WithoutLogin(url string) (_ string, ok bool) {
	scheme, rest, hasScheme := strings.Cut(url, "://")
	if hasScheme {
		host, _, _ := strings.Cut(rest, "/")
		at := strings.LastIndexByte(host, '@')
		// What follows a colon is a port, or else the start of a password with a slash that was not escaped.
		if _, port, _ := strings.Cut(host[strings.LastIndexByte(host, ']')+1:], ":"); at < 0 && strings.Trim(port, "0123456789") != "" {
			at = strings.LastIndexByte(rest, '@')
		}
		login, place := rest[:max(at, 0)], rest[at+1:]
		place, _, _ = strings.Cut(place, "?")
		place, _, _ = strings.Cut(place, "#")
		if user, _, _ := strings.Cut(login, ":"); scheme == "ssh" && user != "" {
			place = user + "@" + place
		}
		url = scheme + "://" + place
	} else if before, _, hasAt := strings.Cut(url, "@"); hasAt && strings.Contains(before, ":") {
		return "", false
	}
	if url != "" && !obeyed.HarmlessChange("", Render([]gitconfig.Setting{{Key: "remote.origin.url", Value: url}})) {
		return "", false
	}
	return url, true
}

// Render returns settings in git's syntax, in their order.
func Render(settings []gitconfig.Setting) string {
	var text strings.Builder
	quote, last := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`), ""
	for _, s := range settings {
		if strings.ContainsAny(s.Key, "\n\x00") {
			continue
		}
		dot := strings.LastIndexByte(s.Key, '.')
		header := s.Key[:dot]
		if section, name, ok := strings.Cut(header, "."); ok {
			header = section + ` "` + quote.Replace(name) + `"`
		}
		if header != last {
			text.WriteString("[" + header + "]\n")
		}
		if strings.ContainsAny(s.Value, " \t\r\n#;\"\\") {
			s.Value = `"` + quote.Replace(s.Value) + `"`
		}
		text.WriteString("\t" + s.Key[dot+1:] + " = " + s.Value + "\n")
		last = header
	}
	return text.String()
}

// ByKey maps each key of settings to its values, in their order.
func ByKey(settings []gitconfig.Setting) map[string][]string {
	values := map[string][]string{}
	for _, s := range settings {
		values[s.Key] = append(values[s.Key], s.Value)
	}
	return values
}
