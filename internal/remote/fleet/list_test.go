package fleet

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cordon/cordon/internal/remote/fleet/kube"
	"github.com/cordon/cordon/internal/remote/web"
	"github.com/cordon/cordon/test/testenv"
)

type listed struct {
	ID      string    `json:"sandboxID"`
	Started time.Time `json:"startedAt"`
}

// lists makes the node list an item for each number, the largest first.
func (n *testNode) lists(numbers ...int) {
	n.handle(func(w http.ResponseWriter, r *http.Request) {
		var items []listed
		for _, number := range numbers {
			items = append(items, listed{fmt.Sprintf("%03d", number), time.Unix(int64(number/2), 1)})
		}
		if page, err := web.Page(w, r, items, func(l listed) string { return web.Position(l.Started, l.ID) }); err != nil {
			web.Fail(w, r, err)
		} else {
			_ = web.Reply(w, http.StatusOK, page)
		}
	})
}

// readAll follows a list as the SDK does, and returns the ids and the last answer.
func (n *testNode) readAll(query string, afterPage func()) (ids []string, last result) {
	for token := ""; ; afterPage() {
		last = n.do("GET /v2/sandboxes?"+query+"&nextToken="+url.QueryEscape(token), "")
		var page []listed
		if last.status != http.StatusOK {
			return ids, last
		}
		check(n.t, json.Unmarshal([]byte(last.body), &page))
		for _, item := range page {
			ids = append(ids, item.ID)
		}
		if token = last.header.Get(web.NextToken); token == "" {
			return ids, last
		}
	}
}

func TestPagesHaveEveryNodesItemsOnceAndInOrder(t *testing.T) {
	f, a, _, _ := startFleet(t, testenv.Patience)
	rapid.Check(t, func(t *rapid.T) {
		var want []string
		for _, n := range f.nodes {
			numbers := rapid.SliceOfNDistinct(rapid.IntRange(0, 20), 0, 8, rapid.ID).Draw(t, n.name)
			n.lists(numbers...)
			for _, number := range numbers {
				want = append(want, fmt.Sprintf("%03d", number))
			}
		}
		want = slices.Compact(slices.Sorted(slices.Values(want)))
		order := rapid.SampledFrom([]string{"asc", "desc"}).Draw(t, "order")
		if order == "desc" {
			slices.Reverse(want)
		}
		got, last := a.readAll(fmt.Sprint("order=", order, "&limit=", rapid.IntRange(1, 9).Draw(t, "limit")), func() {})
		if last.status != http.StatusOK || !slices.Equal(got, want) {
			t.Fatalf("got %v and %d, want %v", got, last.status, want)
		}
	})
}

func TestAListThatLacksANodeEndsInAnErrorAfterTheOthersItems(t *testing.T) {
	f, a, b, c := startFleet(t, testenv.Patience)
	a.lists(1, 4)
	b.lists(2, 9)
	c.lists(3)
	// b has a supervisor, and no API server.
	without := []kube.Endpoint{c.endpoint(), {Node: "b", Ready: true}}
	for _, c := range []struct {
		limit     string
		afterPage func()
		want      []string
	}{
		{"100", func() {}, []string{"004", "003", "001"}},
		{"1", func() {}, []string{"004", "003", "001"}},
		{"1", func() { a.SetEndpoints(f.endpoints()) }, []string{"004", "003", "002", "001"}},
	} {
		a.SetEndpoints(without)
		got, last := a.readAll("limit="+c.limit, c.afterPage)
		if last.want(503, "the list is incomplete: no answer from the node b"); !slices.Equal(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
	a.SetEndpoints(without)
	a.lists()
	c.lists()
	a.do("GET /v2/sandboxes", "").want(503, "node b")
}

func TestAListThatThisNodeRefusesCostsTheOthersNothing(t *testing.T) {
	_, a, b, _ := startFleet(t, testenv.Patience)
	a.answers(401)
	if a.do("GET /v2/sandboxes", "").want(401, "from a"); b.calls.Load() != 0 {
		t.Error("b was asked")
	}
}
