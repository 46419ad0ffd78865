package remotes

import (
	"slices"
	"strings"
)

// A setting is one line of a git config.
type setting struct {
	key, value string
	// local is set if it comes from the repository, and so perhaps from a stranger.
	local bool
}

// A config is git's settings, in the order in which git reads them.
type config []setting

// parseConfig reads the output of git config --list --show-scope --null.
func parseConfig(text string) (c config) {
	for pair := range slices.Chunk(strings.Split(text, "\x00"), 2) {
		if len(pair) == 2 {
			key, value, _ := strings.Cut(pair[1], "\n")
			c = append(c, setting{key, value, !slices.Contains([]string{"system", "global", "command"}, pair[0])})
		}
	}
	return c
}

// in returns the subsection of a key that has this section and name.
func (s setting) in(section, name string) (subsection string, ok bool) {
	rest, hasSection := strings.CutPrefix(s.key, section+".")
	subsection, hasName := strings.CutSuffix("."+rest, "."+name)
	return strings.TrimPrefix(subsection, "."), hasSection && hasName
}

// forURL returns the settings with this section and name that apply to every URL, or to the start of url.
func (c config) forURL(section, name, url string) config {
	return slices.DeleteFunc(slices.Clone(c), func(s setting) bool {
		prefix, ok := s.in(section, name)
		return !ok || prefix != "" && !strings.HasPrefix(url+"/", strings.TrimSuffix(prefix, "/")+"/")
	})
}

// usersOwn returns the last value that does not come from the repository.
func (c config) usersOwn() (value string) {
	for _, s := range c {
		if !s.local {
			value = s.value
		}
	}
	return value
}

// A remote is one URL that git would fetch from or push to.
type remote struct{ name, url string }

// remotes returns the URLs of the remotes, and then of the submodules, as git rewrites them.
func (c config) remotes() (all []remote) {
	for _, section := range []string{"remote", "submodule"} {
		for _, s := range c {
			if name, ok := s.in(section, "url"); ok {
				all = append(all, remote{name, c.rewrite(s.value, "insteadof")})
				if forPush := c.rewrite(s.value, "pushinsteadof"); forPush != s.value {
					all = append(all, remote{name + "-push", forPush})
				}
			} else if name, ok := s.in(section, "pushurl"); ok {
				all = append(all, remote{name + "-push", c.rewrite(s.value, "insteadof")})
			}
		}
	}
	return all
}

// rewrite applies the longest of the url.BASE.insteadOf settings of one kind that matches.
func (c config) rewrite(url, kind string) string {
	longest, rewritten := 0, url
	for _, s := range c {
		if base, ok := s.in("url", kind); ok && len(s.value) > longest && strings.HasPrefix(url, s.value) {
			longest, rewritten = len(s.value), base+url[len(s.value):]
		}
	}
	return rewritten
}
