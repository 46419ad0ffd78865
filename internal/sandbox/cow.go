package sandbox

import (
	"errors"
	"os"
)

type cowParts struct{}
type changeStore struct{}

func (m *Manager) openChangeStore(string) error { return nil }

func (b *builder) copyOnWriteTree(openGrant) (*os.File, error) { return nil, errors.ErrUnsupported }
