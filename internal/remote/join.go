package remote

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/envd"
	"github.com/cordon/cordon/internal/remote/fleet"
	"github.com/cordon/cordon/internal/remote/fleet/kube"
	"github.com/cordon/cordon/internal/remote/fleet/store"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/web"
)

// fleetOptions is the flags that make a server one node of a fleet.
type fleetOptions struct {
	node, service, listen, certs, account, registry string
	timeout                                         time.Duration
}

func (o *fleetOptions) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&o.node, "fleet-node", "", "join a fleet, as the Kubernetes node of this `NAME`")
	flags.StringVar(&o.service, "fleet-service", "", "`NAME` of the Service whose endpoints are the fleet's nodes; its port is named peer")
	flags.StringVar(&o.listen, "fleet-listen", ":3001", "the `ADDR:PORT` for the other nodes")
	flags.StringVar(&o.certs, "fleet-certs", "", "`DIR` with the tls.crt, tls.key and ca.crt by which nodes know each other")
	flags.StringVar(&o.registry, "fleet-registry", "", "keep templates and snapshots beneath `REGISTRY/PATH`, with the login in Docker's config")
	flags.StringVar(&o.account, "fleet-account", kube.DefaultAccount, "`DIR` with the token, ca.crt and namespace of a Kubernetes service account")
	flags.DurationVar(&o.timeout, "fleet-timeout", 4*time.Second, "fail the requests for a node that does not answer a ping for this `DURATION`")
	cmd.MarkFlagsRequiredTogether("fleet-node", "fleet-service", "fleet-certs", "fleet-registry")
}

// tag returns what this node's ids end with.
func (o *fleetOptions) tag() string {
	if o.node == "" {
		return ""
	}
	return fleet.Tag(o.node)
}

// join starts, in group, the node's part in its fleet. It returns the handler for clients, which is own outside a fleet.
func join(ctx context.Context, group *errgroup.Group, n *node.Node, o serveOptions, own http.Handler, observe func(http.Handler) http.Handler) (_ http.Handler, leave func(), _ error) {
	if o.fleet.node == "" {
		return own, func() {}, nil
	}
	if o.fleet.timeout <= 0 {
		return nil, nil, errors.New("--fleet-timeout must be above zero")
	}
	credentials, err := fleet.LoadCredentials(o.fleet.certs, n.Log)
	if err != nil {
		return nil, nil, fmt.Errorf("--fleet-certs: %w", err)
	}
	cluster, err := kube.New(o.fleet.account, n.Log)
	if err != nil {
		return nil, nil, fmt.Errorf("--fleet-account: %w", err)
	}
	f := fleet.New(o.fleet.node, local(n, own), credentials, o.fleet.timeout, n.Log)
	// A node that served before it knew the others would give short lists.
	watchEndpoints, err := cluster.FollowEndpoints(ctx, o.fleet.service, f.SetEndpoints)
	if err != nil {
		return nil, nil, fmt.Errorf("--fleet-service: %w", err)
	}
	watchCordon, err := cluster.FollowCordon(ctx, o.fleet.node, func(cordoned bool) {
		if n.Draining.Swap(cordoned) != cordoned {
			n.Log.Info("the node's cordon has changed", "draining", cordoned)
		}
	})
	if err != nil {
		return nil, nil, fmt.Errorf("--fleet-node: %w", err)
	}
	listener, err := net.Listen("tcp", o.fleet.listen)
	if err != nil {
		return nil, nil, fmt.Errorf("--fleet-listen: %w", err)
	}
	peers := newServer(n.Log)
	peers.Handler, peers.TLSConfig = f.Peers(observe), f.PeerTLS()
	// What a client may send, and the little that a node adds.
	peers.MaxHeaderBytes *= 2
	group.Go(func() error { watchEndpoints(ctx); return nil })
	group.Go(func() error { watchCordon(ctx); return nil })
	group.Go(func() error {
		return serveUntil(ctx, peers, web.LimitConnections(peers, listener, o.connections), o.stopGrace)
	})
	return f, f.Close, nil
}

// share has the catalog keep its builds in the fleet's registry, if there is one.
func share(ctx context.Context, catalog *template.Catalog, registry string) (stop func(), _ error) {
	if registry == "" {
		return func() {}, nil
	}
	shared, err := store.New(catalog.Node, registry, catalog.ReleaseImage)
	if err != nil {
		return nil, fmt.Errorf("--fleet-registry: %w", err)
	}
	catalog.Shared = shared
	// A node that cannot get base never becomes ready, so an upgrade stops there.
	if image := catalog.BaseImage; image != "" && !path.IsAbs(image) {
		if err := shared.Prefetch(ctx, image); err != nil {
			return nil, fmt.Errorf("--base-image: %w", err)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	var sweeper sync.WaitGroup
	sweeper.Go(func() { shared.Run(ctx) })
	return func() {
		cancel()
		sweeper.Wait()
	}, nil
}

func local(n *node.Node, own http.Handler) fleet.Local {
	return fleet.Local{
		Handler: own, Draining: n.Draining.Load, IsSigned: envd.IsSigned,
		Admit: func(r *http.Request) (string, error) {
			key, err := n.Keys.Authenticate(r)
			if err != nil {
				return "", err
			}
			return key.ID, nil
		},
		SandboxOf: func(r *http.Request) (string, bool) {
			target, ok := access.TargetOf(r, n.Domain)
			return target.ID, ok
		},
		Made: func(r *http.Request) (bool, error) {
			key, err := n.Keys.Authenticate(r)
			if err != nil {
				return false, err
			}
			sandbox, err := n.Made(r.Context(), key, r.Header.Get("Idempotency-Key"))
			return sandbox != nil, err
		},
		Signed: func(r *http.Request) (bool, error) {
			sandbox, err := envd.Signer(r, n, "")
			if err != nil && web.AsError(err).Status >= http.StatusInternalServerError {
				return false, err
			}
			return sandbox != nil, nil
		},
	}
}
