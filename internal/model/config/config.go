// Package config reads the operator's config file. It runs in the supervisor.
// A loaded Config is immutable, so a reload replaces it whole or not at all.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// Config is the operator's policy. docs/supervisor.md describes each key.
type Config struct {
	Admins []UID `yaml:"admins"`
	// SharedRoots is nil if callers may name any path.
	SharedRoots []string  `yaml:"shared_roots"`
	AuditLog    string    `yaml:"audit_log"`
	Spares      int       `yaml:"spares"`
	AllowNested bool      `yaml:"allow_nested"`
	Defaults    Defaults  `yaml:"defaults"`
	PerCaller   Quotas    `yaml:"per_caller"`
	Network     Network   `yaml:"network"`
	Images      Images    `yaml:"images"`
	Disks       Disks     `yaml:"disks"`
	GVisor      GVisor    `yaml:"gvisor"`
	Guard       Guard     `yaml:"guard"`
	Metrics     Metrics   `yaml:"metrics"`
	Routes      Routes    `yaml:"routes"`
	Schedules   Schedules `yaml:"schedules"`
}

const (
	// DefaultSpares is how many spares of each kind are kept: with a network, and
	// without.
	DefaultSpares = 2
	// maxSpares bounds the spares, so that their descriptors fit in what the callers'
	// quotas leave over.
	maxSpares = 32
)

// Guard is the operator's configuration of the workspace guard.
type Guard struct {
	// Hold lists more files whose writes the guard holds.
	Hold []string `yaml:"hold"`
}

// Defaults are the limits of a sandbox whose spec sets none.
type Defaults struct {
	Memory Size    `yaml:"memory"`
	Pids   uint32  `yaml:"pids"`
	CPUs   float64 `yaml:"cpus"`
}

// Limits returns the defaults as a spec has them.
func (d Defaults) Limits() spec.Limits {
	return spec.Limits{MemoryBytes: uint64(d.Memory), Pids: d.Pids, CPUs: d.CPUs}
}

// Network is the operator's part of every sandbox's egress.
type Network struct {
	StandInRange  netip.Prefix    `yaml:"stand_in_range"`
	Floor         []policy.Rule   `yaml:"floor"`
	Deny          policy.DenyList `yaml:"deny"`
	Ceiling       Ceiling         `yaml:"ceiling"`
	UserCeilings  map[UID]Ceiling `yaml:"user_ceilings"`
	GroupCeilings map[GID]Ceiling `yaml:"group_ceilings"`
	ProxyURL      string          `yaml:"proxy"`
	NoProxy       []string        `yaml:"no_proxy"`

	// Proxy is ProxyURL and NoProxy, parsed; nil if there is none.
	Proxy *httpproxy.Proxy `yaml:"-"`
}

// Size is a number of bytes, written like 512MiB or 2GB.
type Size uint64

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	if err != nil || slices.Contains(text, ',') {
		return fmt.Errorf("%q is not a size such as 512MiB or 2GB", text)
	}
	*s = Size(n)
	return nil
}

// Load reads the file at path. The empty path gives the defaults.
func Load(path string) (*Config, error) {
	if path == "" {
		return Parse(nil)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	// What a failed write leaves must not read as a policy that permits everything.
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, fmt.Errorf("%s is empty; write {} in it for the defaults", path)
	}
	c, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// Parse reads the text of a config file.
func Parse(data []byte) (*Config, error) {
	var host unix.Sysinfo_t
	if err := unix.Sysinfo(&host); err != nil {
		return nil, os.NewSyscallError("sysinfo", err)
	}
	ram := host.Totalram * uint64(host.Unit)
	c := &Config{
		Admins:      []UID{0},
		Spares:      DefaultSpares,
		AllowNested: true,
		Defaults:    Defaults{Memory: Size(ram / 2 / mebibyte * mebibyte), Pids: 4096},
		PerCaller:   defaultQuotas(ram),
		Network:     Network{StandInRange: policy.DefaultStandIns()},
		Images:      defaultImages(),
		Disks:       Disks{Enabled: true},
		Schedules:   defaultSchedules(),
	}
	node, err := yamlfile.Parse(data)
	if err != nil {
		return nil, err
	}
	if err := yamlfile.Decode(node, c); err != nil {
		return nil, err
	}
	if err := refuseEmptyRoots(node); err != nil {
		return nil, err
	}
	if err := c.complete(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Config) complete() error {
	var problems errdefs.Problems
	for i, root := range c.SharedRoots {
		if !filepath.IsAbs(root) {
			problems.Addf("shared_roots", "%q is not an absolute path", root)
		}
		c.SharedRoots[i] = filepath.Clean(root)
	}
	if c.AuditLog != "" && !filepath.IsAbs(c.AuditLog) {
		problems.Addf("audit_log", "%q is not an absolute path", c.AuditLog)
	}
	if c.Spares < 0 || c.Spares > maxSpares {
		problems.Addf("spares", "%d is not between 0 and %d", c.Spares, maxSpares)
	}
	c.Defaults.Limits().Check(&problems, "defaults")
	if c.Defaults.Memory == 0 || c.Defaults.Pids == 0 {
		problems.Addf("defaults", "memory and pids cannot be 0: every sandbox is bounded")
	}
	c.PerCaller.check(&problems)
	c.Images.check(&problems)
	c.Disks.check(&problems)
	c.GVisor.check(&problems)
	spec.CheckHold(&problems, "guard.hold", c.Guard.Hold)
	c.Schedules.check(&problems)
	c.Routes.complete(&problems)
	if err := c.Network.complete(); err != nil {
		problems.Addf("network", "%w", err)
	}
	return problems.Err()
}

func (n *Network) complete() (err error) {
	if _, err := policy.Divide(n.StandInRange); err != nil {
		return fmt.Errorf("stand_in_range: %w", err)
	}
	switch {
	case n.ProxyURL != "":
		if n.Proxy, err = httpproxy.Parse(n.ProxyURL, n.NoProxy); err != nil {
			return fmt.Errorf("proxy: %w", err)
		}
	case len(n.NoProxy) > 0:
		return errors.New("no_proxy has no effect without proxy")
	}
	return n.checkCeilings()
}

// IsAdmin reports whether uid sees and controls every sandbox.
func (c *Config) IsAdmin(uid uint32) bool { return slices.Contains(c.Admins, UID(uid)) }

// Files returns the paths that the config names for the supervisor to read or write. Some may be empty.
func (c *Config) Files() []string {
	files := []string{c.AuditLog}
	for _, route := range c.Routes {
		files = append(files, route.SecretFile, route.CAFile)
	}
	return files
}
