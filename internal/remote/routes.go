package remote

import (
	"cmp"
	"context"
	"net/http"

	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/control"
	"github.com/cordon/cordon/internal/remote/envd"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/ports"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/template/build"
	"github.com/cordon/cordon/internal/remote/volumes"
	"github.com/cordon/cordon/internal/remote/web"
)

// routes returns the handler of all that one node serves. The caller calls stop after its last request.
func routes(ctx context.Context, n *node.Node, o serveOptions) (_ http.Handler, stop func(), _ error) {
	dir, removeDir, err := makeTempDir()
	if err != nil {
		return nil, nil, err
	}
	catalog := &template.Catalog{Node: n, BaseImage: o.baseImage, Dir: dir, Private: []string{o.keys, cmp.Or(o.certKey, o.keys)}}
	stopSharing, err := share(ctx, catalog, o.fleet.registry)
	if err != nil {
		removeDir()
		return nil, nil, err
	}
	builds, err := build.Open(ctx, catalog)
	if err != nil {
		stopSharing()
		removeDir()
		return nil, nil, err
	}
	stop = func() {
		builds.Close()
		stopSharing()
		removeDir()
	}
	builds.Secure = o.cert != "" || o.behindProxy
	catalog.PrepareBase(ctx)
	stored := &volumes.Service{Node: n, Catalog: catalog}

	mux := http.NewServeMux()
	(&control.Service{Node: n, Template: catalog.Resolve, Volumes: stored.Mounts}).Register(mux)
	catalog.Register(mux)
	builds.Register(mux)
	stored.Register(mux)
	mux.Handle("GET /ready", ready(n))
	mux.Handle("/", web.Handler(func(_ http.ResponseWriter, r *http.Request) error {
		return web.Errorf(http.StatusNotImplemented, "%.16s %.200q is not a call that this server supports", r.Method, r.URL.Path)
	}))
	return withDataPlane(n, mux, stop)
}

// withDataPlane puts the requests for a sandbox's commands, files and ports ahead of the other
// calls. They bypass the mux, which would clean and redirect a workload's paths.
func withDataPlane(n *node.Node, others http.Handler, stopOthers func()) (_ http.Handler, stop func(), _ error) {
	daemon, proxy := envd.New(n), ports.New(n)
	return web.Handler(func(w http.ResponseWriter, r *http.Request) error {
			switch target, named := access.TargetOf(r, n.Domain); {
			case named && target.Port != access.EnvdPort:
				return proxy.Serve(w, r, target)
			case named, daemon.Serves(r.URL.Path):
				return daemon.Serve(w, r, target.ID)
			}
			others.ServeHTTP(w, r)
			return nil
		}), func() {
			daemon.Close()
			proxy.Close()
			stopOthers()
		}, nil
}

// ready answers a load balancer's probe, which has no key. It costs the supervisor nothing.
func ready(n *node.Node) web.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		web.NoteOf(r).Quiet = true
		if err := n.Ready(); err != nil {
			return err
		}
		return web.Reply(w, http.StatusNoContent, nil)
	}
}
