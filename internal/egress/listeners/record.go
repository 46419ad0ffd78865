package listeners

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
)

// record is saved with the listeners that last for the sandbox's life.
type record struct {
	// Services has the service of each saved descriptor, in order.
	Services []gatewaymsg.Service `json:"services"`
}

// networkRecord returns the record that adoption reads first. Its version also covers the
// format of the network's unversioned entries, and the names of the firewall's sets.
func networkRecord() keeper.Record[record] { return keeper.Record[record]{Name: "network", Version: 1} }

// portEntries prefixes the name of each loopback port's entry, which holds the port number
// and its sockets.
const portEntries = "port/"

// Save writes every listener to b.
func (s *Set) Save(b *keeper.Bucket) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var r record
	var files []*os.File
	var errs []error
	for _, l := range s.list {
		if l.Service == gatewaymsg.ServeLoopback {
			errs = append(errs, s.savePort(b, l.Port))
		} else {
			r.Services, files = append(r.Services, l.Service), append(files, l.File)
		}
	}
	return errors.Join(append(errs, networkRecord().Save(b, r, files...))...)
}

// savePort writes a loopback port's listeners, if it has any. The caller holds s.mu.
func (s *Set) savePort(b *keeper.Bucket, port uint16) error {
	files := s.portFiles(port)
	if len(files) == 0 {
		return nil
	}
	return b.Put(portEntries+store.Index(int(port)), port, files...)
}

// Load adds the listeners that an earlier supervisor saved. The set holds duplicates of
// the saved descriptors, and saves the duplicates in place of the originals.
func (s *Set) Load(b *keeper.Bucket) error {
	r, originals, err := networkRecord().Load(b)
	defer func() { ipc.CloseAll(originals) }()
	if err != nil {
		return err
	}
	if len(originals) != len(r.Services) {
		return fmt.Errorf("%d listeners were kept with %d descriptors", len(r.Services), len(originals))
	}
	for i, service := range r.Services {
		if err := s.Add(service, originals[i]); err != nil {
			return err
		}
	}
	for _, name := range b.Names(portEntries) {
		l := gatewaymsg.Listener{Service: gatewaymsg.ServeLoopback}
		files, err := b.Get(name, &l.Port)
		originals = append(originals, files...)
		s.mu.Lock()
		for _, file := range files {
			err = cmp.Or(err, s.add(l, file))
		}
		s.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return s.Save(b)
}
