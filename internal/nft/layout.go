package nft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Layout is every table, chain, rule, set and object in a namespace, as the
// kernel lists them: all that decides a packet's fate, but for set elements.
//
// It is read without the nftables library, which drops the expressions that it
// does not know, and so would not see them change.
type Layout map[Part]Form

// A Part identifies one thing in a Layout.
type Part struct {
	Kind   string // "table", "chain", "rule", "set" or "object"
	Family uint8
	Table  string
	Name   string // for a rule, that of its chain
	Handle uint64 // of a rule; one that is moved gets a new handle
}

// A Form is the content of a Part: its policy, and a digest of its other attributes.
type Form struct {
	Policy string // of a base chain
	digest uint64
}

func (p Part) String() string {
	switch p.Kind {
	case "table":
		return fmt.Sprintf("table %q of family %d", p.Table, p.Family)
	case "rule":
		return fmt.Sprintf("rule %d of chain %q in table %q", p.Handle, p.Name, p.Table)
	}
	return fmt.Sprintf("%s %q in table %q", p.Kind, p.Name, p.Table)
}

// A listing says how to dump one kind of part, and which netlink attributes to read. form
// leaves out attributes that traffic changes, such as counters and sizes.
type listing struct {
	kind                        string
	request                     netlink.HeaderType
	table, name, handle, policy uint16
	form                        []uint16
}

func listings() []listing {
	return []listing{
		{kind: "table", request: unix.NFT_MSG_GETTABLE, table: unix.NFTA_TABLE_NAME, form: []uint16{unix.NFTA_TABLE_FLAGS}},
		{
			kind: "chain", request: unix.NFT_MSG_GETCHAIN, table: unix.NFTA_CHAIN_TABLE, name: unix.NFTA_CHAIN_NAME,
			policy: unix.NFTA_CHAIN_POLICY, form: []uint16{unix.NFTA_CHAIN_HOOK, unix.NFTA_CHAIN_TYPE},
		},
		{
			kind: "rule", request: unix.NFT_MSG_GETRULE, table: unix.NFTA_RULE_TABLE, name: unix.NFTA_RULE_CHAIN,
			handle: unix.NFTA_RULE_HANDLE, form: []uint16{unix.NFTA_RULE_EXPRESSIONS},
		},
		{
			kind: "set", request: unix.NFT_MSG_GETSET, table: unix.NFTA_SET_TABLE, name: unix.NFTA_SET_NAME,
			form: []uint16{unix.NFTA_SET_FLAGS, unix.NFTA_SET_KEY_LEN, unix.NFTA_SET_TIMEOUT},
		},
		{kind: "object", request: unix.NFT_MSG_GETOBJ, table: unix.NFTA_OBJ_TABLE, name: unix.NFTA_OBJ_NAME, form: []uint16{unix.NFTA_OBJ_TYPE}},
	}
}

// Layout reads the layout of the table's whole namespace, and says how it differs
// from what was installed.
func (t *Table) Layout() (now Layout, differences []string, err error) {
	err = t.do(func(c *conn) error {
		if now, err = c.layout(); err == nil {
			differences = t.expected.diff(now)
		}
		return err
	})
	if err != nil {
		return nil, nil, fmt.Errorf("read firewall: %w", err)
	}
	return now, differences, nil
}

func (c *conn) layout() (Layout, error) {
	layout := Layout{}
	for _, l := range listings() {
		messages, err := c.socket.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | l.request, Flags: netlink.Request | netlink.Dump},
			Data:   []byte{unix.NFPROTO_UNSPEC, unix.NFNETLINK_V0, 0, 0},
		})
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			if err := l.decode(m.Data, layout); err != nil {
				return nil, err
			}
		}
	}
	return layout, nil
}

// trackLayout runs an operation that replaces rules or sets, and applies the
// operation's changes to the expected layout. Earlier tampering does not become
// expected.
func (t *Table) trackLayout(c *conn, operation func() error) error {
	before, err := c.layout()
	if err != nil {
		return err
	}
	if err = operation(); err != nil {
		// The operation may be partly applied, and c is unusable after an error, so dial again.
		if c, _ = dial(t.ns); c == nil {
			return err
		}
		defer c.close()
	}
	// If this fails the operation stands, and Layout will report what it changed.
	if after, err := c.layout(); err == nil {
		t.expected.follow(before, after)
	}
	return err
}

func (l listing) decode(data []byte, into Layout) error {
	if len(data) < headerSize {
		return errors.New("the kernel returned a short message")
	}
	attrs, err := netlink.NewAttributeDecoder(data[headerSize:])
	if err != nil {
		return err
	}
	attrs.ByteOrder = binary.BigEndian
	part, form, digest := Part{Kind: l.kind, Family: data[0]}, Form{}, fnv.New64a()
	for attrs.Next() {
		switch kind := attrs.Type(); {
		case kind == l.table:
			part.Table = string(bytes.TrimRight(attrs.Bytes(), "\x00"))
		case kind == l.name:
			part.Name = string(bytes.TrimRight(attrs.Bytes(), "\x00"))
		case kind == l.handle:
			part.Handle = attrs.Uint64()
		case kind == l.policy:
			if form.Policy = "accept"; attrs.Uint32() == 0 {
				form.Policy = "drop"
			}
		case slices.Contains(l.form, kind):
			digest.Write(attrs.Bytes())
		}
	}
	form.digest = digest.Sum64()
	into[part] = form
	return attrs.Err()
}

// diff returns a sorted description of each difference between l and now.
func (l Layout) diff(now Layout) (differences []string) {
	for part, was := range l {
		switch is, ok := now[part]; {
		case !ok:
			differences = append(differences, fmt.Sprintf("%s is missing", part))
		case is.Policy != was.Policy:
			differences = append(differences, fmt.Sprintf("%s has the policy %q, not %q", part, is.Policy, was.Policy))
		case is != was:
			differences = append(differences, fmt.Sprintf("%s was altered", part))
		}
	}
	for part := range now {
		if _, ok := l[part]; !ok {
			differences = append(differences, fmt.Sprintf("%s was added", part))
		}
	}
	slices.Sort(differences)
	return differences
}

// follow applies to l the changes between before and after. Parts that did not change are
// left alone, even where l differs from both.
func (l Layout) follow(before, after Layout) {
	maps.DeleteFunc(l, func(part Part, _ Form) bool {
		_, was := before[part]
		_, is := after[part]
		return was && !is
	})
	for part, form := range after {
		if was, ok := before[part]; !ok || was != form {
			l[part] = form
		}
	}
}

// Chains describes each chain, with its policy and its number of rules, in order.
func (l Layout) Chains() (chains []string) {
	rules := map[Part]int{}
	for part := range l {
		if part.Kind == "rule" {
			rules[Part{Kind: "chain", Family: part.Family, Table: part.Table, Name: part.Name}]++
		}
	}
	for part, form := range l {
		if part.Kind != "chain" {
			continue
		}
		facts := []string{fmt.Sprint(rules[part], " rules")}
		if form.Policy != "" {
			facts = slices.Insert(facts, 0, "policy "+form.Policy)
		}
		chains = append(chains, part.Name+": "+strings.Join(facts, ", "))
	}
	slices.Sort(chains)
	return chains
}
