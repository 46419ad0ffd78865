// Package settings edits git's config files for package twoway, and decides which of a sandbox's
// changes to its config reach the host together. It runs in the git helper, without root.
package settings

import (
	"errors"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/model/gitconfig"
)

// Join maps each key to a text of all its values.
func Join(settings []gitconfig.Setting) map[string]string {
	joined := map[string]string{}
	for key, values := range carried.ByKey(settings) {
		joined[key] = strings.Join(values, "\x00") + "\x00"
	}
	return joined
}

// Split returns the values in a text that Join has made.
func Split(joined string) []string {
	values := strings.Split(joined, "\x00")
	return values[:len(values)-1]
}

// Edit returns the text of a config with new values, which are as Join makes them. "" removes a key.
// Git makes the edits, and keeps the comments and the layout.
func Edit(link *handback.Link, before string, values map[string]string) (string, error) {
	settings, err := gitconfig.Parse(before)
	scratch, present := link.Scratch("edited-config"), Join(settings)
	err = errors.Join(err, os.WriteFile(scratch, []byte(before), 0o600))
	edit := func(args ...string) {
		if err == nil {
			_, err = link.Git("", nil, append([]string{"config", "--file", scratch}, args...)...)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if present[key] == values[key] {
			continue
		}
		if values[key] == "" {
			edit("--unset-all", key)
		}
		action := "--replace-all"
		for _, value := range Split(values[key]) {
			edit(action, key, value)
			action = "--add"
		}
	}
	after, readErr := os.ReadFile(scratch)
	if err = errors.Join(err, readErr); err != nil || string(after) == before {
		return before, err
	}
	maps.Copy(present, values)
	maps.DeleteFunc(present, func(_, value string) bool { return value == "" })
	if edited, err := gitconfig.Parse(string(after)); err != nil || !maps.Equal(Join(edited), present) {
		return before, errors.New("an edit did not come out as meant")
	}
	return string(after), nil
}
