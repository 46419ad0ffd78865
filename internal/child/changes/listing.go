package changes

import "strings"

// listing is a host directory as the sandbox first saw it, or as apply made it.
type listing struct {
	Inode uint64 `json:"inode"`
	// Mode is 0 if Late is set.
	Mode uint32 `json:"mode"`
	// Names are separated by slashes.
	Names []byte `json:"names,omitempty"`
	// Subdirs has the inodes of the subdirectories, which come first in Names, in the same order.
	Subdirs []uint64 `json:"subdirs,omitempty"`
	// Late is set if the directory had changed between the launch and this listing, so
	// the sandbox may have seen other names.
	Late bool `json:"late,omitempty"`
}

// history is what is known of one of the host's directories.
type history struct {
	// names are the directory's entries when it was listed, or nil if it never was.
	names map[string]bool
	// subdirs has the inodes of the directories among them, where those are known.
	subdirs map[string]uint64
	// complete is set if the sandbox cannot have seen any other name at the launch.
	complete bool
	// changed is set if the directory has changed since the launch. swapped is set if it may be
	// another directory that was moved here, in which case the ctimes of its files prove nothing.
	changed, swapped bool
}

// lacked reports whether there was certainly nothing at name.
func (h history) lacked(name string) bool { return h.complete && !h.names[name] }

func (l *listing) history() history {
	h := history{names: map[string]bool{}, subdirs: map[string]uint64{}, complete: !l.Late}
	for i, name := range strings.FieldsFunc(string(l.Names), func(r rune) bool { return r == '/' }) {
		if h.names[name] = true; i < len(l.Subdirs) {
			h.subdirs[name] = l.Subdirs[i]
		}
	}
	return h
}

// historyOf returns the history of the directory at path, and lists it if that has
// not been done. n is what the host has there, and dir is nil unless n is a directory.
// upper is the sandbox's directory there, or nil.
func (b *base) historyOf(parent history, path string, n node, dir, upper *handle) (history, error) {
	_, name := split(path)
	changed := b.touched(n)
	empty := history{names: map[string]bool{}, complete: true, changed: true, swapped: true}
	if shared, ok := b.agreedAt(path); ok && !shared.isDir() {
		return empty, nil
	}
	if inode, ok := b.made[path]; ok {
		empty.swapped = inode != n.inode
		return empty, nil
	}
	if l := b.listings[path]; l != nil {
		h := l.history()
		h.changed, h.swapped = changed, l.Inode != n.inode
		return h, nil
	}
	switch {
	case parent.lacked(name), b.originals[path].exists():
		// At the launch there was nothing here, or a file.
		return empty, nil
	case b.other != nil:
		return history{}, nil
	case dir == nil && n.exists() && !changed && !parent.swapped:
		return empty, nil
	case dir == nil || !b.early && parent.mayHaveSwapped(name, n, changed) && !upper.isCopyOf(dir):
		return history{changed: true, swapped: parent.swapped || parent.changed || dir != nil}, nil
	}
	l, err := b.list(dir)
	if err != nil {
		return history{}, err
	}
	h := l.history()
	h.changed = changed || l.Late
	return h, b.add(baseLine{Path: []byte(path), Listing: l})
}

// mayHaveSwapped reports whether n, the directory now at name, may have replaced the one
// that the sandbox saw there. changed says that n has changed since the launch.
func (h history) mayHaveSwapped(name string, n node, changed bool) bool {
	if inode, known := h.subdirs[name]; known && !h.swapped {
		return inode != n.inode
	}
	// A rename changes the ctimes of both the directory and its new parent.
	return h.swapped || changed && h.changed
}

// list describes dir as it is now.
func (b *base) list(dir *handle) (*listing, error) {
	entries, err := dir.entries()
	if err != nil {
		return nil, err
	}
	l := &listing{}
	var subdirs, others []string
	for _, entry := range entries {
		var n node
		if entry.IsDir() {
			n, _ = dir.stat(entry.Name()) // Without its inode, a swap is detected by ctimes.
		}
		if n.isDir() {
			subdirs, l.Subdirs = append(subdirs, entry.Name()), append(l.Subdirs, n.inode)
		} else {
			others = append(others, entry.Name())
		}
	}
	// Stat the directory last, so that its ctime shows any change made during the listing.
	n, err := dir.stat("")
	l.Inode, l.Mode, l.Names = n.inode, n.Mode, []byte(strings.Join(append(subdirs, others...), "/"))
	if b.touched(n) && !b.early {
		l.Late, l.Mode, l.Subdirs = true, 0, nil
	}
	return l, err
}
