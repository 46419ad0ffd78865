package idmap

import (
	"math"
	"os"
	"syscall"

	"github.com/cordon/cordon/internal/model/account"
)

// ForLayers returns a user namespace that shows the stored id 0 as user, and the stored id N as
// first + N. With a first of 0, those others stay as they are stored.
func ForLayers(user IDs, first int) (*os.File, error) {
	if first == 0 {
		first = account.StoredID
	}
	rest := syscall.SysProcIDMap{ContainerID: account.StoredID + 1, HostID: first + 1, Size: account.BlockSize - 1}
	return create(table{{ContainerID: account.StoredID, HostID: user.UID, Size: 1}, rest}, table{{ContainerID: account.StoredID, HostID: user.GID, Size: 1}, rest})
}

// StoredOnly returns the map of a helper's user namespace that has the stored ids, from 0 on, and no others.
func StoredOnly() []syscall.SysProcIDMap {
	return table{{HostID: account.StoredID, Size: account.BlockSize}}
}

// StoredFirst returns the map of a helper's user namespace that has every id, with the stored
// ones and the first block exchanged.
func StoredFirst() []syscall.SysProcIDMap {
	return append(StoredOnly(), same(account.BlockSize, account.StoredID),
		syscall.SysProcIDMap{ContainerID: account.StoredID, Size: account.BlockSize}, same(account.StoredID+account.BlockSize, math.MaxUint32))
}

// Probe returns a user namespace with the map StoredFirst, to find out whether the host can have one.
func Probe() (*os.File, error) { return create(StoredFirst(), StoredFirst()) }
