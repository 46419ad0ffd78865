package web

import (
	"crypto/tls"
	"log/slog"
	"os"
	"sync"
	"syscall"
)

// FileVersion changes when a file is written or replaced. It is zero if there is no file.
type FileVersion struct {
	inode   uint64
	size    int64
	changed syscall.Timespec
}

// VersionOf returns the version of the file at path.
func VersionOf(path string) FileVersion {
	info, err := os.Stat(path)
	if err != nil {
		return FileVersion{}
	}
	stat := info.Sys().(*syscall.Stat_t)
	return FileVersion{stat.Ino, stat.Size, stat.Ctim}
}

// Certificate is a certificate and its key, as their files have them now.
type Certificate struct {
	certFile, keyFile string
	log               *slog.Logger

	mu       sync.Mutex
	versions [2]FileVersion
	pair     *tls.Certificate
}

// LoadCertificate reads two PEM files.
func LoadCertificate(certFile, keyFile string, log *slog.Logger) (*Certificate, error) {
	c := &Certificate{certFile: certFile, keyFile: keyFile, log: log}
	return c, c.refresh()
}

// Current returns the latest pair that was whole, since a renewal changes one file before the other.
func (c *Certificate) Current() *tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.refresh(); err != nil {
		c.log.Warn("the earlier certificate stays in use", "file", c.certFile, "error", err)
	}
	return c.pair
}

func (c *Certificate) refresh() error {
	versions := [2]FileVersion{VersionOf(c.certFile), VersionOf(c.keyFile)}
	if c.pair != nil && versions == c.versions {
		return nil
	}
	c.versions = versions
	pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err == nil {
		c.pair = &pair
	}
	return err
}
