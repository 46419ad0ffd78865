package memory

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/process/atomicfile"
)

// Store has what all checkpoints share: the guests' executables, and the key that seals their authorities' keys.
type Store struct {
	top string
	// mu is held while either is made.
	mu sync.Mutex
}

// Open returns the store in a directory, which need not exist yet. It removes the executables that no checkpoint has.
func Open(top string) *Store {
	s := &Store{top: top}
	entries, _ := os.ReadDir(s.programs()) // Usually there are none.
	for _, entry := range entries {
		name, stat := filepath.Join(s.programs(), entry.Name()), syscall.Stat_t{}
		if syscall.Lstat(name, &stat) == nil && stat.Nlink == 1 {
			_ = os.Remove(name) // The next start tries again.
		}
	}
	return s
}

func (s *Store) programs() string { return filepath.Join(s.top, "programs") }

// linkProgram keeps a checkpoint's executable at name. Its memory maps that very file, which an upgrade replaces.
func (s *Store) linkProgram(checkpoint backend.Checkpoint, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	stored := filepath.Join(s.programs(), checkpoint.Digest)
	// A filesystem allows only so many links, and then the next copy takes this one's name.
	if err := os.Link(stored, name); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.EMLINK) {
		return err
	}
	copied, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(copied, checkpoint.Program)
	if err := errors.Join(err, copied.Chmod(0o555), copied.Sync(), copied.Close(), os.MkdirAll(s.programs(), 0o700), os.RemoveAll(stored)); err != nil {
		return err
	}
	return os.Link(name, stored)
}

// cipher returns the store's cipher. With create, it makes the key if there is none.
func (s *Store) cipher(create bool) (cipher.AEAD, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := filepath.Join(s.top, "memory.key")
	key, err := os.ReadFile(name)
	if create && errors.Is(err, fs.ErrNotExist) {
		key = make([]byte, 32)
		_, _ = rand.Read(key) // It never fails.
		err = atomicfile.Write(name, key)
	}
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func (s *Store) seal(key []byte) ([]byte, error) {
	aead, err := s.cipher(true)
	if err != nil {
		return nil, err
	}
	return aead.Seal(nil, nil, key, nil), nil
}

func (s *Store) unseal(sealed []byte) (key []byte, err error) {
	aead, err := s.cipher(false)
	if err == nil {
		key, err = aead.Open(nil, nil, sealed, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("the key of its certificate authority cannot be unsealed: %w", err)
	}
	return key, nil
}
