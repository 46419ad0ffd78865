package sandbox

import "errors"

type imageParts struct{}
type imageStore struct{}

func (m *Manager) openImageStore(string) error { return nil }

func (b *builder) prepareImage() error {
	if b.spec.Image != nil {
		return errors.ErrUnsupported
	}
	return nil
}
