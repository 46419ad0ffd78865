package layer

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/cordon/cordon/internal/child/imagefs"
)

// lower shows finished layers together, as overlayfs would. Its paths must be free of links.
//
// No layer has an opaque directory, since only the host's root can mark one. A directory that
// replaces another has a whiteout for each entry of the old one instead.
type lower struct {
	// layers are topmost first.
	layers []*os.Root
	// merged caches layersOf.
	merged map[string][]*os.Root
}

// isWhiteout reports whether an entry of a layer is a whiteout, the only device that a layer has.
func isWhiteout(info fs.FileInfo) bool { return info.Mode()&fs.ModeCharDevice != 0 }

// layersOf returns the layers whose entries show in dir. There are none unless it is a directory.
func (l *lower) layersOf(dir string) (found []*os.Root, err error) {
	const maxCached = 4096
	if dir == "." || len(l.layers) == 0 {
		return l.layers, nil
	}
	if found, ok := l.merged[dir]; ok {
		return found, nil
	}
	candidates, err := l.layersOf(path.Dir(dir))
	if err != nil {
		return nil, err
	}
	for _, layer := range candidates {
		if info, err := layer.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		} else if !info.IsDir() {
			break
		}
		found = append(found, layer)
	}
	if l.merged == nil || len(l.merged) == maxCached {
		l.merged = map[string][]*os.Root{}
	}
	l.merged[dir] = found
	return found, nil
}

// lstat returns the entry that shows at name, and its layer.
func (l *lower) lstat(name string) (fs.FileInfo, *os.Root, error) {
	layers, err := l.layersOf(path.Dir(name))
	if err != nil {
		return nil, nil, err
	}
	for _, layer := range layers {
		if info, err := layer.Lstat(name); err == nil && isWhiteout(info) {
			break
		} else if !errors.Is(err, fs.ErrNotExist) {
			return info, layer, err
		}
	}
	return nil, nil, errNoEntry(name)
}

// names returns the names that any layer has in dir, whiteouts included.
func (l *lower) names(dir string) (all []string, err error) {
	layers, err := l.layersOf(dir)
	for _, layer := range layers {
		names, listErr := imagefs.Names(layer, dir)
		all, err = append(all, names...), errors.Join(err, listErr)
	}
	slices.Sort(all)
	return slices.Compact(all), err
}
