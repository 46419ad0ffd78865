// Package objects asks git which objects a repository has. It runs in the git helper, without root.
package objects

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// Object is one of git's objects. Kind is its type, or "" for any.
type Object struct{ ID, Kind string }

// LookUp returns the host's object for each name, or a zero value if it has none.
func LookUp(link *handback.Link, names []string) ([]Object, error) {
	answers, err := link.Git(strings.Join(names, "\n")+"\n", nil, arguments()...)
	return parse(answers, len(names)), err
}

// LookUpWithSandbox is LookUp, but also finds the sandbox's objects.
func LookUpWithSandbox(link *handback.Link, names []string) ([]Object, error) {
	answers, err := link.GitWithSandbox(strings.Join(names, "\n")+"\n", arguments()...)
	return parse(answers, len(names)), err
}

func arguments() []string {
	return []string{"cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype)"}
}

func parse(answers string, count int) []Object {
	found := make([]Object, count)
	for i, line := range strings.SplitN(answers, "\n", count) {
		if id, kind, _ := strings.Cut(line, " "); gitmsg.IsID(id) && kind != "missing" {
			found[i] = Object{id, kind}
		}
	}
	return found
}

// SortedIDs returns those of words that are object ids, sorted and without repeats. It overwrites words.
func SortedIDs(words []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.DeleteFunc(words, func(word string) bool { return !gitmsg.IsID(word) }))))
}
