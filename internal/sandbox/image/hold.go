package image

// Hold leases an image that a running sandbox already uses. It returns nil if
// the owner has none with that digest.
func (s *Store) Hold(owner uint32, digest string) *Lease {
	own := s.shelf(owner)
	own.mu.Lock()
	defer own.mu.Unlock()
	if image := own.images[digest]; image != nil {
		return s.lease(image)
	}
	return nil
}
