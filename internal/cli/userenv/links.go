package userenv

import (
	"os"
	"path/filepath"
	"strings"
)

// FollowLinks resolves a path from dir, which has no links in it, and also returns
// each link that it goes through. What does not exist is left as it is.
func FollowLinks(dir, path string) (target string, links []string) {
	return followLinks(dir, path, nil)
}

func followLinks(dir, path string, links []string) (string, []string) {
	if filepath.IsAbs(path) {
		dir = "/"
	}
	for name := range strings.SplitSeq(path, "/") {
		next := filepath.Join(dir, name)
		if text, err := os.Readlink(next); err == nil && len(links) < maxLinks {
			next, links = followLinks(dir, text, append(links, next))
		}
		dir = next
	}
	return dir, links
}
