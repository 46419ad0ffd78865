package userenv

import (
	"os"
	"path/filepath"
	"strings"
)

// FollowLinks resolves path relative to dir, and also returns each link that it goes through. dir
// must have no links in it. Elements that do not exist are kept as they are.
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
