package settings

import (
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
)

// Remotes compares the host's remotes with a sandbox's. A remote that the sandbox has renamed or removed
// stays on the host, since its URL may hold a credential. So do its branches and the settings that name it.
type Remotes struct {
	host gitdir.Config
	// names are the host's remotes, and added those that only the sandbox has.
	names, added []string
	// Dropped are the host's remotes that the sandbox has renamed or removed.
	Dropped []string
}

// CompareRemotes compares two configs. agreed has the keys of the sandbox's config as it was last in step.
func CompareRemotes(host, sandbox gitdir.Config, agreed map[string]string) Remotes {
	r := Remotes{host: host, names: slices.Sorted(maps.Keys(host.Subsections("remote", "url")))}
	mine := sandbox.Subsections("remote", "url")
	for _, name := range r.names {
		if _, stays := mine[name]; !stays && agreed["remote."+name+".url"] != "" {
			r.Dropped = append(r.Dropped, name)
		}
		delete(mine, name)
	}
	r.added = slices.Collect(maps.Keys(mine))
	return r
}

// Withholds reports whether a ref is a branch of a dropped remote, under its old name or a new one.
func (r Remotes) Withholds(ref string) bool {
	has := func(remote string) bool { return strings.HasPrefix(ref, "refs/remotes/"+remote+"/") }
	return len(r.Dropped) > 0 && (slices.ContainsFunc(r.Dropped, has) || slices.ContainsFunc(r.added, has))
}

// Outward returns those of a sandbox's changed settings that the host may be given. identity allows the user's name and address.
func (r Remotes) Outward(changed map[string]string, identity bool) map[string]string {
	mayLeave := func(key string) bool {
		values := Split(changed[key])
		isDropped := func(remote string) bool {
			return strings.HasPrefix(key, "remote."+remote+".") || len(values) == 0 && strings.HasSuffix(key, "remote") && r.host[key] == remote
		}
		return carried.MayLeave(key, values, r.names) && (identity || !carried.IsIdentity(key)) && !slices.ContainsFunc(r.Dropped, isDropped)
	}
	out := maps.Clone(changed)
	maps.DeleteFunc(out, func(key, _ string) bool {
		// An upstream is two settings, which come out together or not at all.
		if branch, ok := strings.CutSuffix(key, ".merge"); ok {
			if _, moves := changed[branch+".remote"]; moves && !mayLeave(branch+".remote") {
				return true
			}
		}
		return !mayLeave(key)
	})
	return out
}
