package files

import (
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/passwd"
)

const (
	// maxAccountFile bounds the sandbox's /etc/passwd and /etc/group.
	maxAccountFile = 4 << 20
	maxGroups      = 1024
)

// accounts are the sandbox's users and groups.
type accounts struct {
	passwd, group string
	users, groups map[uint32]string
}

func (w *worker) readAccounts() *accounts {
	if w.accounts != nil {
		return w.accounts
	}
	a := &accounts{passwd: w.readText("/etc/passwd"), group: w.readText("/etc/group"), users: map[uint32]string{}, groups: map[uint32]string{}}
	add := func(names map[uint32]string, id uint32, name string) {
		if names[id] == "" && len(name) <= filesmsg.MaxName && utf8.ValidString(name) {
			names[id] = name
		}
	}
	for user := range passwd.Users(a.passwd) {
		add(a.users, user.UID, user.Name)
	}
	for group := range passwd.Groups(a.group) {
		add(a.groups, group.GID, group.Name)
	}
	w.accounts = a
	return a
}

// readText reads a file that the workload may have replaced by anything. One that is not a
// readable, regular file of a sane size counts as empty.
func (w *worker) readText(path string) string {
	p, err := w.resolve([]byte(path), lookup{follow: true})
	if err != nil {
		return ""
	}
	defer p.close()
	if p.file.kind() != filesmsg.Regular || p.file.stat.Size > maxAccountFile {
		return ""
	}
	fd, err := w.reopen(p.file, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return ""
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	text := make([]byte, p.file.stat.Size)
	n, _ := io.ReadFull(file, text)
	return string(text[:n])
}

func (w *worker) lookUp(req filesmsg.Request) error {
	a := w.readAccounts()
	id, err := passwd.Resolve(req.User, a.passwd, a.group)
	if err != nil || len(id.Groups) > maxGroups || len(id.Home) > filesmsg.MaxPath {
		return filesmsg.ErrNoUser
	}
	return w.conn.Send(filesmsg.Reply{Identity: &filesmsg.Identity{UID: id.UID, Groups: id.Groups, Home: []byte(id.Home)}})
}

// resolveOwner returns the helper's ids for USER, USER:GROUP or :GROUP, where the uid is -1. It
// returns nil for no name.
func (w *worker) resolveOwner(name string) (*filesmsg.Owner, error) {
	if name == "" {
		return nil, nil //nolint:nilnil // The owner stays.
	}
	groupOnly := strings.HasPrefix(name, ":")
	if groupOnly {
		name = "0" + name
	}
	a := w.readAccounts()
	id, err := passwd.Resolve(name, a.passwd, a.group)
	uid, hasUID := w.uids.ToHost(id.UID)
	gid, hasGID := w.gids.ToHost(id.GID)
	if err != nil || !hasUID || !hasGID {
		return nil, filesmsg.ErrNoOwner
	}
	if groupOnly {
		uid = -1
	}
	return &filesmsg.Owner{UID: uid, GID: gid}, nil
}
