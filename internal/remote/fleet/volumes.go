package fleet

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"

	"github.com/cordon/cordon/internal/remote/web"
)

// listVolumes has no pages, so it is whole or it fails.
func (f *Fleet) listVolumes(w http.ResponseWriter, r *http.Request) error {
	l, err := f.gather(r)
	if err != nil {
		return err
	}
	if l.missing != nil {
		return incomplete("cannot list the volumes", l.missing)
	}
	slices.SortFunc(l.items, func(a, b *item) int { return cmp.Compare(a.fields.Name, b.fields.Name) })
	return web.Reply(w, http.StatusOK, append([]*item{}, l.items...))
}

// volumesOf lists the volumes of a request's key.
func (f *Fleet) volumesOf(r *http.Request) (*listing, error) {
	list := r.Clone(r.Context())
	list.Method, list.URL = http.MethodGet, &url.URL{Path: "/volumes"}
	list.Header.Del(idempotencyHeader)
	return f.gather(list)
}

// holderOf returns the node that has a volume. If none has, it returns this one, which will say so.
func (f *Fleet) holderOf(r *http.Request, name string) (*member, error) {
	l, err := f.volumesOf(r)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(l.items, func(i *item) bool { return i.fields.Name == name }); i >= 0 {
		return l.items[i].from, nil
	}
	if l.missing != nil {
		return nil, incomplete(fmt.Sprintf("cannot look for the volume %.64q", name), l.missing)
	}
	return f.self, nil
}

// createVolume keeps all of a key's volumes on one node, so that their names are unique and a
// sandbox can mount any of them together.
func (f *Fleet) createVolume(w http.ResponseWriter, r *http.Request) error {
	key, body, err := f.admit(w, r)
	if err != nil {
		return err
	}
	l, err := f.volumesOf(r)
	if err != nil {
		return err
	}
	candidates := f.ranked(key)
	if len(l.items) > 0 {
		candidates = []*member{l.items[0].from}
	} else if l.missing != nil {
		return incomplete("cannot tell which volumes this key has", l.missing)
	}
	return f.offer(w, r, body, slices.Values(candidates), "make a volume")
}
