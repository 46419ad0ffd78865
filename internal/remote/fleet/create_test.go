package fleet

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/cordon/cordon/internal/remote/web"
	"github.com/cordon/cordon/test/testenv"
)

const create = "POST /v2/sandboxes"

func TestOnlyAFullNodePassesACreateOn(t *testing.T) {
	_, a, b, c := startFleet(t, testenv.Patience)
	for _, status := range []int{201, 400, 429, 500} {
		a.answers(status)
		a.do(create, "{}").want(status, "from a")
	}
	if calls := b.calls.Load() + c.calls.Load(); calls != 0 {
		t.Fatalf("the others got %d calls", calls)
	}
	a.answers(503)
	b.peers.Close()
	for range 10 {
		a.do(create, "{}").want(200, "from c")
	}
	c.answers(503)
	a.do(create, "{}").want(503, "none of 3 nodes", "a says: from a")
}

func TestARepeatedCreateGoesWhereTheFirstDid(t *testing.T) {
	f, a, _, _ := startFleet(t, testenv.Patience)
	for i := range 10 {
		first := a.do(create, "{}", idempotencyHeader, fmt.Sprint(i)).want(200).body
		for _, n := range f.nodes {
			n.do(create, "{}", idempotencyHeader, fmt.Sprint(i)).want(200, first)
		}
	}
	// The first went to each node in turn, as when the others were full.
	for _, maker := range f.nodes {
		maker.made.Store(true)
		a.do(create, "{}", idempotencyHeader, "x").want(200, "from "+maker.name)
		maker.answers(503)
		a.do(create, "{}", idempotencyHeader, "x").want(503, "from "+maker.name)
		maker.made.Store(false)
	}
	for _, maker := range f.nodes {
		begun, finish := make(chan struct{}, 2), make(chan struct{})
		maker.handle(func(http.ResponseWriter, *http.Request) {
			begun <- struct{}{}
			<-finish
		})
		results := make(chan result)
		try := func() { results <- a.do(create, "{}", idempotencyHeader, "x") }
		go try()
		<-begun
		for _, n := range f.nodes {
			if n != maker {
				n.answers(201)
			}
		}
		go try()
		select {
		case <-begun:
		case r := <-results:
			t.Fatalf("while %s was making the first, the repeat got %s", maker.name, r.body)
		}
		close(finish)
		(<-results).want(200)
		(<-results).want(200)
		for _, n := range f.nodes {
			n.answers(503)
		}
	}
}

func TestAKeysVolumesAndTheirSandboxesAreOnOneNode(t *testing.T) {
	f, a, _, _ := startFleet(t, testenv.Patience)
	hold := func(holder *testNode) {
		for _, n := range f.nodes {
			n.handle(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					fmt.Fprint(w, "from ", n.name)
				} else if n == holder {
					fmt.Fprint(w, `[{"name":"data"}]`)
				} else {
					_ = web.Reply(w, http.StatusOK, []string{})
				}
			})
		}
	}
	const mounting = `{"volumeMounts": [{"name": "data", "path": "/data"}]}`
	for _, holder := range f.nodes {
		hold(holder)
		a.do(create, mounting).want(200, "from "+holder.name)
		a.do("POST /volumes", `{"name": "more"}`).want(200, "from "+holder.name)
		a.do("GET /volumes", "").want(200, `[{"name":"data"}]`)
	}
	hold(nil)
	first := a.do("POST /volumes", "{}").want(200).body
	for _, n := range f.nodes {
		n.do("POST /volumes", "{}").want(200, first)
	}

	f.nodes[2].peers.Close()
	for _, call := range []string{create, "POST /volumes", "GET /volumes"} {
		a.do(call, mounting).want(503, "no answer from the node c")
	}
	hold(f.nodes[1])
	a.do(create, mounting).want(200, "from b")
}
