package nft

import (
	"fmt"
	"maps"
	"sync"
)

// A Template makes tables that share one config and start out allowing nothing. They are
// all alike, so it encodes the transaction, and reads the layout back, only for the first.
// It is safe for concurrent use.
type Template struct {
	config Config
	batch  func() (batch, error)

	mu     sync.Mutex
	layout Layout
}

// NewTemplate returns a template, which does no work until the first table is made.
func NewTemplate(config Config) *Template {
	return &Template{config: config, batch: sync.OnceValues(func() (batch, error) {
		t, _, err := newTable(nil, config, nil)
		if err != nil {
			return nil, err
		}
		d := newEncoder()
		if err := t.addTo(d); err != nil {
			return nil, err
		}
		return d.finish()
	})}
}

// Create installs a table in ns, in one transaction. The caller keeps ns open
// until Close.
func (b *Template) Create(ns Namespace) (*Table, error) {
	t, _, err := newTable(ns, b.config, nil)
	if err == nil {
		err = t.do(func(c *conn) (err error) {
			t.expected, err = b.install(c)
			return err
		})
	}
	if err != nil {
		return nil, fmt.Errorf("create firewall: %w", err)
	}
	return t, nil
}

func (b *Template) install(c *conn) (Layout, error) {
	transaction, err := b.batch()
	if err == nil {
		err = c.commit(transaction)
	}
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.layout == nil {
		b.layout, err = c.layout()
	}
	return maps.Clone(b.layout), err
}
