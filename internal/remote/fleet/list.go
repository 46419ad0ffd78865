package fleet

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// missingHeader names the nodes that a page lacks.
	missingHeader = "Cordon-Missing-Nodes"
	// In a page token, missingMark comes between the position and the nodes that earlier pages lacked.
	missingMark = "~"
	// maxMissing keeps a token short.
	maxMissing = 5
)

// item is a sandbox, a snapshot or a volume in a list.
type item struct {
	text json.RawMessage
	from *member
	// fields are those that the fleet reads.
	fields struct {
		SandboxID, SnapshotID, Name string
		StartedAt, CreatedAt        time.Time
	}
}

func (i *item) UnmarshalJSON(text []byte) error {
	i.text = slices.Clone(text)
	return json.Unmarshal(text, &i.fields)
}

func (i *item) MarshalJSON() ([]byte, error) { return i.text, nil }

func (i *item) position() string {
	return web.Position(cmp.Or(i.fields.StartedAt, i.fields.CreatedAt), cmp.Or(i.fields.SandboxID, i.fields.SnapshotID))
}

// listing is what all the nodes have said to one request for a list.
type listing struct {
	items []*item
	// more says that some node has a further page.
	more bool
	// missing names the nodes that gave no list.
	missing []string
}

// gather asks every node for a list. This one is first, so that a request without a key, or
// beyond its key's rate, costs the others nothing.
func (f *Fleet) gather(r *http.Request) (*listing, error) {
	l := &listing{}
	if err := l.add(f.self.call(r, nil, "")); err != nil {
		return nil, err
	}
	for a := range f.callOthers(r, nil, "") {
		if err := l.add(a); err != nil {
			return nil, fmt.Errorf("the node %s says: %w", a.from.name, err)
		}
	}
	web.NoteOf(r).Error = ""
	slices.Sort(l.missing)
	return l, nil
}

func (l *listing) add(a *reply) error {
	if a.refused() {
		failure := &web.Error{Status: a.status}
		_ = json.Unmarshal(a.body.Bytes(), failure) // The status says enough.
		return failure
	}
	var items []*item
	if !a.ok() || json.Unmarshal(a.body.Bytes(), &items) != nil || slices.Contains(items, nil) {
		l.missing = append(l.missing, a.from.name)
		return nil //nolint:nilerr // What is no list counts as no answer.
	}
	for _, item := range items {
		item.from = a.from
	}
	l.items, l.more = append(l.items, items...), l.more || a.header.Get(web.NextToken) != ""
	return nil
}

// listPage merges one page from each node. A position is the same on every node, so the first
// items of them all are the fleet's page.
//
// If a node gives no answer, the others' items are still listed. But the list does not end: it has
// one more page, which is an error that names the node. The SDK shows no header to its user.
func (f *Fleet) listPage(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	position, lacked, _ := strings.Cut(query.Get("nextToken"), missingMark)
	missing := strings.FieldsFunc(lacked, func(r rune) bool { return r == ',' })
	if position == "" && len(missing) > 0 {
		w.Header().Set("Should-Retry", "false")
		return incomplete("the list is incomplete", missing)
	}
	if len(missing) > 0 {
		query.Set("nextToken", position)
		r.URL.RawQuery = query.Encode()
	}
	l, err := f.gather(r)
	if err != nil {
		return err
	}
	// A snapshot is on each node that has used it.
	slices.SortFunc(l.items, func(a, b *item) int { return cmp.Compare(a.position(), b.position()) })
	items := slices.CompactFunc(l.items, func(a, b *item) bool { return a.position() == b.position() })
	page, err := web.Page(w, r, items, (*item).position)
	if err != nil {
		return err
	}
	next := w.Header().Get(web.NextToken)
	if l.more && len(page) > 0 {
		next = page[len(page)-1].position()
	}
	if missing = slices.Compact(slices.Sorted(slices.Values(append(missing, l.missing...)))); len(missing) > 0 {
		if len(page) == 0 {
			return incomplete("the list is incomplete", missing)
		}
		names := strings.Join(missing[:min(len(missing), maxMissing)], ",")
		w.Header().Set(missingHeader, names)
		next += missingMark + names
	}
	if next != "" {
		w.Header().Set(web.NextToken, next)
	}
	return web.Reply(w, http.StatusOK, page)
}
